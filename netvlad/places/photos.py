"""`data=photos`: a folder with GPS in EXIF or XMP."""

import logging
import math
import re
from typing import Any, NamedTuple

import numpy as np
from PIL.ExifTags import GPS, IFD, Base

from netvlad.errors import InputError, listing
from netvlad.files import PathLike
from netvlad.images.decode import Source, opened
from netvlad.images.find import find_images, is_video
from netvlad.images.survey import survey
from netvlad.places.geography import earth_centred
from netvlad.places.places import Places
from netvlad.places.visits import visits_from_times
from netvlad.places.xmp import xmp_degrees, xmp_properties

log = logging.getLogger(__name__)

ZONE = re.compile(r"(Z|[-+]\d\d:\d\d)$")


class Tags(NamedTuple):
    """Where and when a photo was taken. The heading may be NaN, and the time empty."""

    latitude: float
    longitude: float
    heading: float
    time: str


def read_tags(source: Source) -> Tags | None:
    """From EXIF, else from XMP. None for a photo with no GPS fix."""
    with opened(source) as image:
        exif = image.getexif()
        gps = exif.get_ifd(IFD.GPSInfo)
        taken, changed = _text(exif.get_ifd(IFD.Exif).get(Base.DateTimeOriginal)), _text(exif.get(Base.DateTime))
        latitude = _degrees(gps.get(GPS.GPSLatitude), _text(gps.get(GPS.GPSLatitudeRef)).startswith("S"))
        longitude = _degrees(gps.get(GPS.GPSLongitude), _text(gps.get(GPS.GPSLongitudeRef)).startswith("W"))
        heading = _degrees(gps.get(GPS.GPSImgDirection), False)
        is_complete = _is_fix(latitude, longitude) and taken and not math.isnan(heading)
        xmp = {} if is_complete else xmp_properties(image)
    if not _is_fix(latitude, longitude):
        latitude = xmp_degrees(xmp.get("gpslatitude", ""), xmp.get("gpslatituderef", ""))
        east = xmp.get("gpslongitude") or xmp.get("gpslongtitude", "")  # as DJI spells it
        longitude = xmp_degrees(east, xmp.get("gpslongituderef", ""))
    if not _is_fix(latitude, longitude):
        return None
    if math.isnan(heading):
        heading = xmp_degrees(xmp.get("gpsimgdirection") or xmp.get("gimbalyawdegree", ""))  # the second is DJI's
    # EXIF's times are local, so XMP's lose their zone to compare with them.
    in_xmp = ZONE.sub("", xmp.get("datetimeoriginal") or xmp.get("createdate", ""))
    time = taken or in_xmp or changed
    return Tags(latitude, longitude, heading, "" if time[:1] in "0:" else time)


def read_time(source: Source) -> str:
    """When a photo was taken, from EXIF or else XMP, with the fraction of a second and the zone if it has them."""
    with opened(source) as image:
        exif = image.getexif()
        details = exif.get_ifd(IFD.Exif)
        if taken := _text(details.get(Base.DateTimeOriginal)):
            fraction, zone = _text(details.get(Base.SubsecTimeOriginal)), _text(details.get(Base.OffsetTimeOriginal))
            return taken + (f".{fraction}" if fraction.isdecimal() else "") + (zone if ZONE.fullmatch(zone) else "")
        xmp = xmp_properties(image)
        return xmp.get("datetimeoriginal") or xmp.get("createdate") or _text(exif.get(Base.DateTime))


def _is_fix(latitude: float, longitude: float) -> bool:
    """Cameras with no fix write zeros, or 0/0."""
    return abs(latitude) <= 90 and abs(longitude) <= 180 and not latitude == longitude == 0


def _text(value: Any) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip("\0 ").upper()


def _degrees(value: Any, negative: bool) -> float:
    """From degrees, minutes and seconds, or from one number."""
    try:
        parts = [float(part) for part in (value if value and isinstance(value, tuple) else [value])]
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan
    degrees = abs(parts[0]) + sum(np.nan_to_num(part) / 60**place for place, part in enumerate(parts[1:], 1))
    return -degrees if negative or parts[0] < 0 else degrees


def read_photos(root: PathLike, radius: float = 25) -> Places:
    """Photos with no position are named and left out. Damaged ones stay, for the image check to report."""
    paths = list(find_images([root]).values())
    if is_video(paths[0]):
        raise InputError(f"{root} has videos and no photos. Read them with data=videos.")
    tags, damage = survey(read_tags, paths)
    located = {paths[row]: found for row, found in tags.items() if found}
    if not located:
        raise InputError(
            f"No photo in {root} has a GPS position in its EXIF or XMP. Give the positions in a file with data=table."
            f"{listing(list(damage.values()))}"
        )
    if lost := [paths[row] for row, found in tags.items() if not found]:
        log.warning("Left out %d photos with no GPS position:%s", len(lost), listing(lost))
    located |= dict.fromkeys((paths[row] for row in damage), next(iter(located.values()))._replace(time=""))
    latitudes, longitudes, headings, times = zip(*located.values(), strict=True)
    geographic = np.column_stack([latitudes, longitudes])
    return Places(
        np.array(list(located), object),
        earth_centred(geographic),
        visits=visits_from_times(times, list(located)),
        headings=np.array(headings),
        geographic=geographic,
        radius=radius,
    )
