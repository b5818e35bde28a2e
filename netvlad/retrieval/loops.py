"""Loop closure: sequence matching against a map that grows as the camera goes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch.nn import functional

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.images.blank import GRID, is_blank
from netvlad.images.decode import Source, decode
from netvlad.model import Model, load
from netvlad.places.inputs import Images, as_list
from netvlad.places.locate import Position
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.local_records import THUMBNAIL
from netvlad.retrieval.map import Map
from netvlad.retrieval.sequence import DEPTH, SequenceFilter
from netvlad.retrieval.writer import writing
from netvlad.work import progress

CONFIDENCE = 0.9  # more than a known match needs: a false loop tears a pose graph, and a missed one costs little
PASSED_IMAGES = 3  # the camera must follow the map past so many. A look-alike convinces the filter, but stays put.
LOST = 0.5  # below this confidence, that count starts again
IN_SIGHT = 2.0  # standard deviations. A recent frame that still scores this has not been left behind.
SAME_VIEW = 0.97  # correlation of two thumbnails' detail. Noise and shake leave 0.98, and a step seldom 0.8.


@dataclass(frozen=True)
class Loop:
    """The camera is where it was before. Frames count from 0, or on from a stored map's last row."""

    frame: int
    earlier: int  # the frame that showed this place, which is its row in the map
    confidence: float  # the probability that both show one place
    name: str  # of the earlier frame: its path, or else its number
    position: Position | None  # of the earlier frame, if it has one


class LoopCloser:
    """Takes one camera's frames in order, and finds those that come back to a place.

    `source` is a model, whose frames then wait in a temporary folder, or a `Map` that keeps them and may hold earlier
    walks; or the path of either. No frame closes a loop with the `skip_recent` frames before it, nor with one that
    has stayed in sight. Only new ground is stored: no stop, no blank frame, and no frame along an earlier stretch.
    """

    def __init__(self, source: Model | Map | PathLike, skip_recent: int = 30) -> None:
        if skip_recent < 0:
            raise InputError(f"skip_recent must be at least 0, not {skip_recent}.")
        if isinstance(source, Map):
            self.map = source
        elif not isinstance(source, Model) and Path(source).is_dir():
            self.map = Map(source)
        else:
            self._folder = tempfile.TemporaryDirectory(prefix="netvlad-loops-")  # goes when this object does
            self.map = Map(Path(self._folder.name, "map"), source if isinstance(source, Model) else load(source))
        self.skip_recent, self._keeps_photos = skip_recent, not hasattr(self, "_folder")
        self.map.catalogue.refresh()
        self._first_row = self._row_in_sight = self.map.catalogue.next_row
        self._filter, self._passed = SequenceFilter(), set[int]()
        self._view = np.zeros(GRID).ravel()

    def add(self, frames: Images) -> list[Loop]:
        """Take in the next frame, or several, or a folder or a video. Each closes at most one loop."""
        sources, loops = as_list(frames), []
        with progress("Closing loops", len(sources), "frame") as bar:
            for source in sources:
                if loop := self._add(source):
                    loops.append(loop)
                bar.update()
        return loops

    def _add(self, source: Source) -> Loop | None:
        found, is_new_view = self.map.candidates(source, DEPTH), self._is_new_view(source)
        catalogue = self.map.catalogue
        frame, loop = catalogue.next_row, None
        found = self._filter.step(_before(found, self._left_behind(found, frame)))
        confidence = found.confidence[0, 0]
        if confidence < LOST:
            self._passed.clear()
        elif is_new_view and confidence >= self.map.threshold:
            self._passed.add(int(found.ids[0, 0]))
        if len(self._passed) >= PASSED_IMAGES and confidence >= CONFIDENCE:
            match = self.map.match(found, 0, 0)
            loop = Loop(frame, match.row, match.confidence, match.name, match.position)
        elif is_new_view and len(self._passed) < PASSED_IMAGES:
            self.map.add(source, photos=self._keeps_photos)
        if catalogue.next_row == frame:  # a frame that is not stored still takes its row
            with writing(catalogue, self.map.model) as writer:
                writer.append([], catalogue.next_row + 1)
        return loop

    def _left_behind(self, found: Candidates, frame: int) -> int:
        """How many of the map's first images the camera has left, so that it can come back to them."""
        catalogue, in_sight = self.map.catalogue, set(found.ids[found.standard_scores >= IN_SIGHT].tolist())
        image = catalogue.ids_before(self._row_in_sight)
        while (found.ids >= 0).any() and image < found.searched and image not in in_sight:
            self._row_in_sight = catalogue.row(image) + 1
            image += 1
        return min(image, catalogue.ids_before(max(frame - self.skip_recent, self._first_row)))

    def _is_new_view(self, source: Source) -> bool:
        """Judged by pixels, which mean the same for every model and need no map to compare with."""
        pixels = torch.tensor(decode(source, THUMBNAIL, grey=True))[None]
        cells = functional.adaptive_avg_pool2d(pixels[..., 0].float(), GRID)[0].numpy()
        detail = (cells - uniform_filter(cells, 7)).ravel()
        detail /= max(float(np.linalg.norm(detail)), 1e-6)
        if is_blank(pixels) or detail @ self._view > SAME_VIEW:
            return False
        self._view = detail
        return True


def _before(found: Candidates, images: int) -> Candidates:
    """One frame's candidates among the map's first `images`."""
    is_left_out = (found.ids < 0) | (found.ids >= images)
    found = found._replace(ids=np.where(is_left_out, -1, found.ids), searched=images)
    return found.take(np.argsort(is_left_out, axis=1, kind="stable"))
