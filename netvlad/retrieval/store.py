"""A map's folder: its model, segments that never change, and a manifest that is replaced atomically."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from netvlad.errors import InputError
from netvlad.files import UNFINISHED, PathLike, check_version, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # lists the live segments, and keeps corrected positions by row
WAITING = ".embedding-"
NEXT_MODEL = ".model-"


class Manifest(NamedTuple):
    """The content of manifest.json: which segments make up the map. A change counts once this is written."""

    fingerprint: str
    segments: int = 0  # written so far. No number is used twice, so a reader never takes one segment for another.
    live: tuple[int, ...] = ()  # the segments that make up the map, in the order of their rows
    compressed: bool = False  # by release 0.2.0's codec
    rows: int = 0  # images added, repeated frames and removed images included
    corrections: int = 0  # times that positions were changed
    removed: int = 0  # images
    fitted_on: int = 0  # the images that the map last fitted its own model for; 0: the model is the user's
    version: int = FORMAT_VERSION


class Store:
    """The paths in a map's `folder`, its manifest and its lock."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = self.folder / "manifest.json"
        self.model = self.folder / "model.safetensors"
        self.segments = self.folder / "segments"
        self.codec = self.folder / "codec.safetensors"
        self.corrections = self.folder / "positions.safetensors"
        self.lock = self.folder / ".lock"

    def segment(self, number: int) -> Path:
        """The file of the segment with that number."""
        return self.segments / f"{number:06d}.safetensors"

    def next_model(self, fingerprint: str) -> Path:
        """Where a refitted model waits. It counts from the commit that names it, and `tidy` then moves it."""
        return self.folder / f"{NEXT_MODEL}{fingerprint}"

    def current_model(self) -> Path:
        """The file of the model that the manifest names."""
        manifest = self.read()
        if manifest and self.next_model(manifest.fingerprint).exists():
            return self.next_model(manifest.fingerprint)
        return self.model

    def waiting(self, job: str) -> Path:
        """The shard store of a job's images that are embedded but not yet committed."""
        return self.folder / f"{WAITING}{job}"

    def exists(self) -> bool:
        """Whether a map has been made here, even if it has lost its manifest."""
        return self.manifest.exists() or self.segments.exists()

    def read(self) -> Manifest | None:
        """The manifest, or None where a map has yet to be made."""
        if not self.manifest.exists():
            files = set(self.folder.glob("[!.]*"))
            if not self.manifest.exists():  # or another process has just made the map
                self._check_unused(files)
                return None
        try:
            content = json.loads(self.manifest.read_bytes())
            version, segments = int(content["version"]), int(content["segments"])
            live = content["live"] if version == 3 else range(segments)  # before that, none was ever replaced
            manifest = Manifest(
                fingerprint=content["fingerprint"],
                segments=segments,
                live=tuple(map(int, live)),
                compressed=content["compressed"],
                rows=int(content.get("rows", 0)),
                corrections=int(content.get("corrections", 0)),
                removed=int(content.get("removed", 0)),
                fitted_on=int(content.get("fitted_on", 0)),
                version=version,
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.manifest} is damaged. Copy the map again or build it anew.") from error
        check_version(self.manifest, version, FORMAT_VERSION)
        return manifest

    def _check_unused(self, files: set[Path]) -> None:
        if self.segments in files:
            raise InputError(f"The map {self.folder} is damaged: {self.manifest.name} is gone. Build it anew.")
        begun = {self.model, self.codec} if self.lock.exists() else set()  # by a writer that was killed
        if self.folder.is_file() or files - begun:
            raise InputError(f"{self.folder} exists and is not a map. Name a map, or a new folder.")

    def commit(self, manifest: Manifest) -> None:
        """Replace the manifest atomically, which makes a change visible to readers."""
        content = {"format": "netvlad.map", **manifest._asdict(), "version": FORMAT_VERSION}
        write_json(self.manifest, "map manifest", content)

    def tidy(self) -> None:
        """Delete what was replaced or never committed. Only the holder of the lock may."""
        manifest = self.read()
        if manifest is None:
            return
        for path in self.folder.glob(f"{NEXT_MODEL}*") if manifest.fitted_on else ():
            if path == self.next_model(manifest.fingerprint):
                path.replace(self.model)
            else:
                path.unlink()
        if not self.segments.exists():
            return
        live = {f"{number:06d}.safetensors" for number in manifest.live}
        for name in set(os.listdir(self.segments)) - live:  # noqa: PTH208 (a path for each would slow every frame)
            if re.fullmatch(r"\d{6,}\.safetensors", name):
                (self.segments / name).unlink()
            elif name.startswith(UNFINISHED):
                shutil.rmtree(self.segments / name, ignore_errors=True)

    def discard_waiting(self) -> None:
        """Delete all that jobs have embedded and not committed."""
        for folder in self.folder.glob(f"{WAITING}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the map's lock, waiting for it if another writer has it. Readers need none."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another process that is writing to %s", self.folder)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
