"""`data=photos`: a folder with GPS in EXIF."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from PIL.ExifTags import GPS, IFD, Base

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.decode import Source, opened
from netvlad.images.find import find_images
from netvlad.images.survey import survey
from netvlad.places.geography import earth_centred
from netvlad.places.places import Places
from netvlad.places.visits import visits_from_times

log = logging.getLogger(__name__)


class Tags(NamedTuple):
    latitude: float
    longitude: float
    heading: float
    time: str


def read_tags(source: Source) -> Tags | None:
    """None for a photo with no GPS fix."""
    with opened(source) as image:
        exif = image.getexif()
        gps = exif.get_ifd(IFD.GPSInfo)
        time = _text(exif.get_ifd(IFD.Exif).get(Base.DateTimeOriginal) or exif.get(Base.DateTime))
    latitude = _degrees(gps.get(GPS.GPSLatitude), _text(gps.get(GPS.GPSLatitudeRef)) == "S")
    longitude = _degrees(gps.get(GPS.GPSLongitude), _text(gps.get(GPS.GPSLongitudeRef)) == "W")
    # Cameras with no fix write zeros, or 0/0.
    if not (abs(latitude) <= 90 and abs(longitude) <= 180) or latitude == longitude == 0:
        return None
    heading = _degrees(gps.get(GPS.GPSImgDirection), False)
    return Tags(latitude, longitude, heading, "" if time[:1] in "0:" else time)


def _text(value: Any) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip("\0 ").upper()


def _degrees(value: Any, negative: bool) -> float:
    """From degrees, minutes and seconds, or from one number."""
    try:
        parts = [float(part) for part in (value if isinstance(value, tuple) else [value])]
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan
    degrees = abs(parts[0]) + sum(np.nan_to_num(part) / 60**place for place, part in enumerate(parts[1:], 1))
    return -degrees if negative or parts[0] < 0 else degrees


def read_photos(root: PathLike, radius: float = 25) -> Places:
    """Photos with no position are named and left out. Damaged ones stay, for the image check to report."""
    paths = list(find_images([root]).values())
    tags, damage = survey(read_tags, paths)
    located = {paths[row]: found for row, found in tags.items() if found}
    if not located:
        raise InputError(
            f"No photo in {root} has a GPS position in its EXIF. Give the positions in a file with data=table."
            f"{listing(list(damage.values()))}"
        )
    if lost := [paths[row] for row, found in tags.items() if not found]:
        log.warning("Left out %d photos with no GPS position:%s", len(lost), listing(lost))
    located |= dict.fromkeys((paths[row] for row in damage), next(iter(located.values())))
    latitudes, longitudes, headings, times = zip(*located.values(), strict=True)
    geographic = np.column_stack([latitudes, longitudes])
    try:
        visits = visits_from_times(times)
    except ValueError as error:
        raise InputError(f"A photo in {root} has the time '{error}'. Mend it, or use data=table.") from error
    return Places(
        np.array(list(located), object),
        earth_centred(geographic),
        visits=visits,
        headings=np.array(headings),
        geographic=geographic,
        radius=radius,
    )
