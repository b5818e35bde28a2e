"""Videos' frames as files, for tools that read nothing else."""

from collections.abc import Mapping
from pathlib import Path

from netvlad.files import replacing
from netvlad.guard import check_output
from netvlad.images.decode import naming_damage
from netvlad.images.extraction import expect_frames, frame_jpeg
from netvlad.images.frames import as_frame
from netvlad.work import in_threads, progress


def write_frames(files: Mapping[str, Path]) -> None:
    """Write each frame, given by its path, to its file. Only a picture that netvlad wrote is replaced."""
    for file in files.values():
        check_output(file, "picture")

    def write(path: str) -> None:
        frame = as_frame(path)
        assert frame is not None
        with naming_damage(path):
            content = frame_jpeg(frame)
        with replacing(files[path], "picture") as scratch:
            scratch.write_bytes(content)

    expect_frames(files)
    with progress("Writing frames", len(files)) as bar:
        for _ in in_threads(write, files):
            bar.update()
