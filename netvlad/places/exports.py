"""What survey tools write in place of a header row: OpenDroneMap's projection, COLMAP's poses, or nothing."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netvlad.errors import InputError
from netvlad.images.find import EXTENSIONS

log = logging.getLogger(__name__)

PROJECTION = re.compile(r"(?:#\s*CoordinateSystem:\s*(.+)|((?:EPSG:|\+proj=|WGS84 UTM ).+))", re.IGNORECASE)
COLMAP_HEADER = re.compile(r"^#\s*IMAGE_ID,? QW,? QX,? QY,? QZ,? TX,? TY,? TZ,? CAMERA_ID,? NAME", re.MULTILINE)
LARGEST_ANGLE = 360  # a larger coordinate cannot be in degrees


def is_image(cell: str) -> bool:
    """Whether a cell is an image's file name."""
    return cell.strip().lower().endswith(EXTENSIONS)


def projection_in(lines: Sequence[str]) -> str:
    """The coordinate system that OpenDroneMap or Metashape names above the rows, or an empty text."""
    for line in lines:
        if found := PROJECTION.fullmatch(line.strip().rstrip(",;")):
            return found[1] or found[2]
    return ""


def implied_header(rows: Sequence[list[str]], projection: str) -> list[str] | None:
    """The columns of rows that start with an image's name, where they can mean only one thing."""
    if projection:  # OpenDroneMap's geo.txt. It writes 0 for an angle that it lacks, so its yaw is not read.
        return ["name", "x", "y", "z"] + [""] * 16  # room for the columns that are not read
    if not all(len(row) in (3, 4) for row in rows):
        return None
    try:
        sizes = np.abs([[float(cell) for cell in row[1:3]] for row in rows])
    except ValueError:
        return None
    # COLMAP's and Pix4D's lists hold degrees in either order, or metres. Only large numbers are surely metres.
    return ["name", "x", "y", "z"] if (np.median(sizes, axis=0) > LARGEST_ANGLE).all() else None


def colmap_cameras(path: Path, lines: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Line number, and name, x, y and z, of each camera in COLMAP's images.txt."""
    from scipy.spatial.transform import Rotation

    numbers, names, poses = [], [], []
    remaining = enumerate(lines, 1)
    try:
        for number, line in remaining:
            if line.strip() and not line.startswith("#"):
                _, qw, qx, qy, qz, tx, ty, tz, _, name = line.split(maxsplit=9)
                poses.append([float(value) for value in (qx, qy, qz, qw, tx, ty, tz)])
                numbers.append(number)
                names.append(name)
                if number < len(lines) and not is_image(lines[number]):
                    next(remaining)  # the image's keypoints
        table = np.array(poses).reshape(-1, 7)
        # A pose maps the world to the camera, so the camera stands at -R^T t.
        centres = -Rotation.from_quat(table[:, :4]).inv().apply(table[:, 4:])
    except ValueError as error:
        raise InputError(f"Cannot read the poses in {path}, up to line {number}: {error}. Export it again.") from error
    log.warning("Note: %s is in its reconstruction's units, which are metres only after colmap model_aligner.", path)
    for number, name, centre in zip(numbers, names, centres.tolist(), strict=True):
        yield number, [name, *map(str, centre)]
