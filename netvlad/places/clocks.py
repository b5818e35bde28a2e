"""Set a camera's clock against a track's. An offset is the seconds to add to the camera's to get the track's."""

import logging
import math
from datetime import UTC, datetime, timedelta

import numpy as np

from netvlad.errors import InputError
from netvlad.images.video import Video
from netvlad.places.table import HAS_A_DATE
from netvlad.places.tracks import Track
from netvlad.places.visits import DAY

log = logging.getLogger(__name__)

SLACK = 5  # seconds between the starts, or the ends, of a video and a track that were recorded together
HOUR = 3600
ZONES = sorted(range(-14 * HOUR, 14 * HOUR + 1, HOUR // 2), key=lambda offset: (offset % HOUR, abs(offset)))
OPTION = "--clock-offset (data.clock_offset among overrides)"


class OffTheTrack(InputError):
    """The track was not recorded when the camera's clock says that the images were."""


def video_start(video: Video, track: Track, offset: float | None) -> float:
    """The time on the track's clock of the video's first frame."""
    first, last = track.times[0], track.times[-1]
    is_as_long = abs(last - first - video.seconds) <= SLACK
    if _counts_milliseconds(track, video):
        raise InputError(
            f"The track {track.path} lasts a thousand times as long as {video.path}, so it seems to count "
            "milliseconds. Give the unit in its header, as in 'time (ms)'."
        )
    if first <= video.seconds:
        start = 0.0  # the track counts from the start of the video
    elif math.isnan(video.start):
        if offset is None and not is_as_long:
            raise OffTheTrack(
                f"{video.path} does not say when it was recorded. It lasts {video.seconds:,.0f} s, and the track "
                f"{track.path} lasts {last - first:,.0f} s, {_span(first, last)}. Give the seconds from the start of "
                f"the track to the start of the video as {OPTION}; 0 if they start together."
            )
        log.info("%s does not say when it was recorded, so it is timed from the start of %s", video.path, track.path)
        start = first
    else:
        start = on_clock_of(track, video.start)
        if offset is None and is_as_long and abs(start - last) <= SLACK < video.seconds / 2:
            log.info("%s is dated when %s ends, so that is taken as the time of its last frame", video.path, track.path)
            start -= video.seconds
    start += offset or 0
    check_overlap(f"{video.path} was recorded", start + np.linspace(0, video.seconds, 101), track, offset)
    return start


def _counts_milliseconds(track: Track, video: Video) -> bool:
    """Whether the track starts about zero, has few fixes, and would be about as long as the video in milliseconds."""
    first, last = track.times[0] / 1000, track.times[-1] / 1000
    return first <= SLACK and len(track.times) < 200 * last and math.isclose(last, video.seconds, rel_tol=0.2)


def on_clock_of[Times: (float, np.ndarray)](track: Track, times: Times) -> Times:
    """Seconds since 1970 as they are or, where the track has no dates, as the time of day that is nearest to it."""
    if track.times[-1] > HAS_A_DATE:
        return times
    earliest = (track.times[0] + track.times[-1] - DAY) / 2
    return (times - earliest) % DAY + earliest


def check_overlap(subject: str, times: np.ndarray, track: Track, offset: float | None) -> None:
    """Refuse `times` (n,) that miss the track, or that would fit it far better in another time zone."""
    first, last = track.times[0], track.times[-1]

    def share_inside(shift: float) -> float:
        return float(np.mean((first - SLACK <= times + shift) & (times + shift <= last + SLACK)))

    zone = next((shift for shift in ZONES if share_inside(shift) > 0.9), None)
    is_in_another_zone = offset is None and zone is not None and share_inside(0) < 0.5
    if times.max() >= first and times.min() <= last and not is_in_another_zone:
        return
    spans = f"{subject} {_span(times.min(), times.max())}, and the track {track.path} {_span(first, last)}."
    if swapped := _with_day_and_month_swapped(first, times.min()):
        raise OffTheTrack(f"{spans} If the track's dates have the day first, write them as {swapped:%Y-%m-%d}.")
    if zone:
        way_out = f"If the camera's clock is {abs(zone) / HOUR:g} h off, as local time is from UTC, give"
        shift = zone
    else:
        way_out = "If they start together all the same, give"
        shift = round(first - times.min())
    raise OffTheTrack(
        f"{spans} {way_out} {(offset or 0) + shift:.0f} as {OPTION}: the seconds to add to the camera's clock."
    )


def _with_day_and_month_swapped(time: float, wanted: float) -> datetime | None:
    """The other reading of a date such as 05/03/2024, if only that one lies within a day of the time `wanted`."""
    read = datetime.fromtimestamp(time, UTC)
    if read.day > 12 or abs(time - wanted) <= DAY:
        return None
    swapped = read.replace(month=read.day, day=read.month)
    return swapped if abs(swapped.timestamp() - wanted) <= DAY else None


def _span(first: float, last: float) -> str:
    if last < HAS_A_DATE:
        return f"from {timedelta(seconds=round(first))} to {timedelta(seconds=round(last))}"
    start, stop = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" for time in (first, last))
    return f"from {start} to {stop} UTC"
