"""GPS in a photo's XMP, where photo editors and drones put it."""

import math
import re
from xml.etree import ElementTree

from PIL import Image

RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"


def xmp_properties(image: Image.Image) -> dict[str, str]:
    """The photo's own properties by lower-case name, be they attributes or elements. Empty for broken XMP."""
    packet = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp") or b""
    try:
        root = ElementTree.fromstring((packet.encode() if isinstance(packet, str) else bytes(packet)).strip(b"\0 \r\n"))
    except (ElementTree.ParseError, ValueError, LookupError, TypeError):
        return {}
    properties = {}
    # Only the top level: a nested position is that of a place shown, not of the camera.
    for description in (child for rdf in root.iter(f"{RDF}RDF") for child in rdf):
        for name, value in [*description.attrib.items(), *((child.tag, child.text or "") for child in description)]:
            if value.strip():
                properties[name.rpartition("}")[2].lower()] = value.strip()
    return properties


def xmp_degrees(text: str, side: str = "") -> float:
    """From `48,12.5N`, `48,12,30N`, `-48.21` or `2411/50`, and perhaps a separate N, S, E or W. Else NaN."""
    text = text.strip().upper()
    try:
        fractions = [part.partition("/") for part in re.split(r"[, ]+", text.strip("NSEW+- "))]
        degrees = sum(float(top) / float(bottom or 1) / 60**place for place, (top, _, bottom) in enumerate(fractions))
    except (ValueError, ZeroDivisionError):
        return math.nan
    return -degrees if {text[0], text[-1], side[:1].upper()} & {"-", "S", "W"} else degrees
