"""A map's folder: the model written once, append-only segments, and a manifest replaced atomically."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from netvlad.errors import InputError
from netvlad.files import PathLike, check_version, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # counts rows and corrections


class Manifest(NamedTuple):
    """What has been committed."""

    fingerprint: str
    segments: int = 0  # any beyond this count were left by a writer that was killed, and are later replaced
    compressed: bool = False
    rows: int = 0  # images added, repeated frames included
    corrections: int = 0  # times that positions were changed


class Store:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = self.folder / "manifest.json"
        self.model = self.folder / "model.safetensors"
        self.codec = self.folder / "codec.safetensors"
        self.corrections = self.folder / "positions.safetensors"
        self.lock = self.folder / ".lock"

    def segment(self, number: int) -> Path:
        return self.folder / "segments" / f"{number:06d}.safetensors"

    def exists(self) -> bool:
        return self.manifest.exists() or (self.folder / "segments").exists()

    def read(self) -> Manifest | None:
        """The manifest, or None where a map has yet to be made."""
        if not self.manifest.exists():
            if self.exists():
                raise InputError(f"The map {self.folder} is damaged: {self.manifest.name} is gone. Build it anew.")
            begun = {self.model, self.codec} if self.lock.exists() else set()  # by a writer that was killed
            if self.folder.is_file() or set(self.folder.glob("[!.]*")) - begun:
                raise InputError(f"{self.folder} exists and is not a map. Name a map, or a new folder.")
            return None
        try:
            manifest = json.loads(self.manifest.read_bytes())
            version = int(manifest["version"])
            counts = {key: int(manifest.get(key, 0)) for key in ("rows", "corrections")}
            state = Manifest(manifest["fingerprint"], int(manifest["segments"]), manifest["compressed"], **counts)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest} is damaged. Copy the map again or build it anew.") from error
        check_version(self.manifest, version, FORMAT_VERSION)
        return state

    def commit(self, manifest: Manifest) -> None:
        content = {"format": "netvlad.map", "version": FORMAT_VERSION, **manifest._asdict()}
        write_json(self.manifest, "map manifest", content)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Writers take turns. Readers need no lock."""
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
