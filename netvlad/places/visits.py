"""Visits: which images come from the same outing, by their labels or their times."""

import logging
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from netvlad.errors import listing
from netvlad.places.places import UNKNOWN_VISIT

log = logging.getLogger(__name__)

PAUSE_SECONDS = 30 * 60
DAY = 24 * 60 * 60
SPREADSHEET_DAYS = 36_526, 49_310  # how a spreadsheet counts the years 2000 to 2034
SPREADSHEET_1970 = 25_569
UNIX_SECONDS = 6e8, 2.2e9  # the years 1989 to 2039
SHORTEST_FRAME = 0.004  # seconds; photos that follow faster than this are timed in days
COMPACT_DATE = re.compile(r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d(_?\d{0,6})?)?)?")
NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][-+]?\d+)?")
YEAR_FIRST = re.compile(r"^(\d{4})[:/.](\d\d)[:/.]")  # as EXIF writes it
DAY_OR_MONTH = re.compile(r"(\d\d?)([-/. ])")
HOUR_24 = re.compile(r"(?:^|(?<=[ T]))24(?=:\d\d)|(?<=\dT)24")


class UnclearClock(ValueError):
    """Numbers that count time in a unit that cannot be told."""


def visits_from_labels(labels: Sequence[object] | np.ndarray) -> np.ndarray:
    """A visit's number (n,) for each label. An empty label gives `UNKNOWN_VISIT`."""
    texts = np.array(labels).astype(str)
    return np.where(texts == "", UNKNOWN_VISIT, np.unique(texts, return_inverse=True)[1])


def visits_from_times(texts: Sequence[str], paths: Sequence[str]) -> np.ndarray | None:
    """The visits of images that carry their own times. One whose time is unreadable is named, and has no visit."""
    try:
        seconds = seconds_of(texts)
    except UnclearClock as error:
        log.warning("The images' times, such as %s, are not used. %s", max(texts), error)
        return None
    untimed = np.flatnonzero(np.isnan(seconds)).tolist()
    if odd := [f"{paths[row]}: '{texts[row]}'" for row in untimed if texts[row]]:
        log.warning("%d images are used without their time, which is unreadable:%s", len(odd), listing(odd))
    return visits_from_seconds(seconds)


def visits_from_seconds(seconds: np.ndarray | None) -> np.ndarray | None:
    """The visit (n,) of each time (n,): a pause of over 30 minutes starts a new one. None if no time is known."""
    if seconds is None or np.isnan(seconds).all():
        return None
    order = np.argsort(seconds)
    visits = np.empty(len(seconds), int)
    visits[order] = np.cumsum(np.diff(seconds[order], prepend=-np.inf) > PAUSE_SECONDS)
    return np.where(np.isnan(seconds), UNKNOWN_VISIT, visits)


def seconds_of(texts: Sequence[str], unit: float | None = None, in_days: bool = False) -> np.ndarray:
    """Seconds for dates, times of day and a clock's counts; NaN for any other text.

    `unit` is the clock's tick in seconds, if it is known. With `in_days`, a count that could be a spreadsheet's
    day number is one.
    """
    distinct = set(texts) - {""}
    compact = set() if unit else set(filter(COMPACT_DATE.fullmatch, distinct))
    if compact != distinct and 2 * sum(len(text) >= 8 for text in compact) < len(distinct):
        compact = set()  # or 2001 would be a year on a clock that counts seconds
    counts: dict[str, float] = {}
    if not compact:
        counts = {text: float(text.replace(",", ".")) for text in distinct if NUMBER.fullmatch(text)}
    dated = distinct - counts.keys()
    if len(dated) > len(counts):  # a stray number among dates is no time
        counts = {text: count for text, count in counts.items() if count > UNIX_SECONDS[0]}
    # Where no day is above 12, either reading of 01/02/2024 puts the same images on the same day. Those who write
    # 01.02.2024 put the day first.
    first_numbers = filter(None, map(DAY_OR_MONTH.match, dated))
    day_first = any(int(found[1]) > 12 or found[2] == "." for found in first_numbers)
    known = {text: _date(_expanded(text) if text in compact else text, day_first) for text in dated}
    seconds = np.array([known.get(text, np.nan) for text in texts])
    if counts:
        ticks = np.array([counts.get(text, np.nan) for text in texts])
        seconds = np.where(np.isnan(ticks), seconds, ticks * unit if unit else _clock(ticks, in_days))
    return seconds


def _clock(ticks: np.ndarray, in_days: bool) -> np.ndarray:
    """Seconds from counts in no stated unit: Unix time in s, ms, us or ns, a spreadsheet's days, or plain seconds."""
    ordered = np.sort(ticks[~np.isnan(ticks)])
    if SPREADSHEET_DAYS[0] <= ordered[0] <= ordered[-1] <= SPREADSHEET_DAYS[1]:
        steps = np.diff(np.unique(ordered))
        if not in_days and len(steps) and np.median(steps) > SHORTEST_FRAME:
            raise UnclearClock("That could be a spreadsheet's count of days, or seconds.")
        return (ticks - SPREADSHEET_1970) * DAY
    seconds = ticks.copy()
    for _ in range(3):  # from ns, us or ms: 1e11 seconds would be the year 5138
        seconds[seconds > 1e11] /= 1000
    is_unix = (UNIX_SECONDS[0] < seconds) & (seconds < UNIX_SECONDS[1])
    if is_unix.sum() > 0.9 * (seconds > 0).sum():
        return np.where(seconds > 0, seconds, np.nan)  # a clock that was never set says 0
    if ordered[0] <= 1e11:
        seconds = ticks
    if len(ordered) > 3 and np.nanmedian(np.diff(np.sort(seconds))) > PAUSE_SECONDS:
        raise UnclearClock("As seconds, these numbers would make most images a visit of their own.")
    return seconds


def _expanded(text: str) -> str:
    """Any left part of YYYYMMDD_hhmmss, in ISO form."""
    digits = text.replace("_", "")
    digits += "00000101000000"[len(digits) :]
    return f"{digits[:8]}T{digits[8:]}"


def _date(text: str, day_first: bool) -> float:
    """Seconds since 1970, or since midnight for a time of day."""
    if text.replace("_", "").isdigit():  # among compact dates, one that is none
        return math.nan
    text = YEAR_FIRST.sub(r"\1-\2-", text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        # 24:00 ends a day. Past that, it is from a phone that counts hours from 1 to 24, on the new day's date.
        if HOUR_24.search(text):
            ends_the_day = re.search(r"24:00(:00)?(?![:\d])", text)
            return _date(HOUR_24.sub("00", text), day_first) + (DAY if ends_the_day else 0)
        try:
            moment = parser.parse(text, default=datetime(1970, 1, 1), dayfirst=day_first)
        except (ValueError, OverflowError):
            return math.nan
    try:
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:  # an offset of a day or more
        return math.nan
