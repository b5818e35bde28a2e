"""Which images come from the same outing."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from netvlad.places.places import UNKNOWN_VISIT

PAUSE_SECONDS = 30 * 60
SPREADSHEET_DAYS = 36_526, 49_310  # how a spreadsheet counts the years 2000 to 2034
SHORTEST_FRAME = 0.004  # seconds; photos that follow faster than this are timed in days
COMPACT_DATE = re.compile(r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d(_?\d{0,6})?)?)?")


def visits_from_labels(labels: Sequence[object] | np.ndarray) -> np.ndarray:
    texts = np.array(labels).astype(str)
    return np.where(texts == "", UNKNOWN_VISIT, np.unique(texts, return_inverse=True)[1])


class DaysOrSeconds(ValueError):
    """Times that could be a spreadsheet's day numbers or a clock's seconds."""


def visits_from_times(texts: Sequence[str]) -> np.ndarray | None:
    """A pause of over 30 minutes starts a new visit. Raises ValueError with a text that is no time."""
    distinct = set(texts) - {""}
    if not distinct:
        return None
    # Where no day is above 12, either reading of 01/02/2024 puts the same images on the same day.
    day_first = any(int(found[1]) > 12 for text in distinct if (found := re.match(r"(\d\d?)\D", text)))
    compact = all(map(COMPACT_DATE.fullmatch, distinct))  # or 2001 would be a year on a clock that counts seconds
    known = {text: _seconds(text, day_first, compact) for text in distinct}
    seconds = np.array([known.get(text, np.nan) for text in texts])
    if SPREADSHEET_DAYS[0] <= np.nanmin(seconds) < np.nanmax(seconds) <= SPREADSHEET_DAYS[1]:
        if np.median(np.diff(np.unique(list(known.values())))) > SHORTEST_FRAME:
            raise DaysOrSeconds(min(distinct))
        seconds *= 24 * 60 * 60
    order = np.argsort(seconds)
    visits = np.empty(len(texts), int)
    visits[order] = np.cumsum(np.diff(seconds[order], prepend=-np.inf) > PAUSE_SECONDS)
    return np.where(np.isnan(seconds), UNKNOWN_VISIT, visits)


def _seconds(text: str, day_first: bool, compact: bool) -> float:
    if compact:  # any left part of YYYYMMDD_hhmmss
        digits = text.replace("_", "")
        text = digits + "00000101000000"[len(digits) :]
        text = f"{text[:8]}T{text[8:]}"
    elif re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d+)?", text):  # a clock in s, ms, us or ns
        count = float(text.replace(",", "."))
        while count > 1e11:
            count /= 1000
        return count
    text = re.sub(r"^(\d{4})[:/.](\d\d)[:/.]", r"\1-\2-", text)  # as EXIF writes it
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        try:
            moment = parser.parse(text, dayfirst=day_first)
        except (ValueError, OverflowError) as error:
            raise ValueError(text) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
