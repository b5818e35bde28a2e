"""The folder that holds an evaluation's descriptors, so that it can resume or reuse them."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netvlad import launcher
from netvlad.errors import listing
from netvlad.resources import amount, folder_bytes
from netvlad.signals import on_a_signal_say

log = logging.getLogger(__name__)

KEPT, UNFINISHED = "descriptor-cache", "eval-unfinished-"
FREE_ON_RESUME = ("output_dir", "device", "logger", "skip_damaged")  # options that a rerun may change


@contextmanager
def descriptor_folder(parent: Path, keep: bool, settings: Mapping[str, Any]) -> Iterator[Path]:
    """A folder in `parent` for shard stores. If the block fails it stays, where the same `settings` find it again.

    Otherwise it is removed, or with `keep` it stays for any later evaluation, and the log says so.
    """
    job = repr({name: value for name, value in settings.items() if name not in FREE_ON_RESUME})
    folder = parent / (KEPT if keep else UNFINISHED + hashlib.sha256(job.encode()).hexdigest()[:8])
    with on_a_signal_say(f"Run the same command again, and it goes on from what is in {folder}."):
        yield folder
    if not (launcher.is_first() and folder.exists()):
        return
    if keep:
        size = amount(folder_bytes(folder))
        log.info("%s of descriptors stay in %s for reuse. Delete it at will, or set cache.keep=false.", size, folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    if others := sorted(parent.glob(f"{UNFINISHED}*")):
        sizes = [f"{other}: {amount(folder_bytes(other))}" for other in others]
        log.info("Evaluations that were stopped, or are still running, hold descriptors in:%s", listing(sizes))
