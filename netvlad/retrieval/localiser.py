"""A moving camera's place on a stored map, frame by frame."""

from netvlad.errors import InputError
from netvlad.files import PathLike
from netvlad.places.inputs import Images, as_list
from netvlad.retrieval.answers import Matches
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.map import Map
from netvlad.retrieval.sequence import DEPTH, SequenceFilter


class Localiser:
    """Follows one camera through `places`, a `Map` or its folder, from the past alone.

    The answers are those of `Map.search(frames, sequence="online")`. The map may change between frames.
    """

    def __init__(self, places: Map | PathLike) -> None:
        self.map = places if isinstance(places, Map) else Map(places)
        self.reset()

    def reset(self) -> None:
        """Forget where the camera is, as when it has been carried elsewhere. It would also find that out by itself."""
        self._filter = SequenceFilter(Layout(self.map.metres()))
        self._manifest = self.map.catalogue.manifest

    def locate(self, frame: Images, k: int = 5) -> Matches:
        """Up to `k` matches for the camera's next frame, best first. Their `position` is None if it is unknown."""
        frames = as_list(frame)
        if len(frames) != 1 or k < 1:
            raise InputError(
                f"locate takes one frame and a k of at least 1, not {len(frames)} frames and k={k}. "
                'For a whole drive, use Map.search(frames, sequence="online").'
            )
        while True:
            found = self.map.candidates(frames, max(k, DEPTH))
            searched = self.map.catalogue.manifest
            if searched != self._manifest:
                self._take_in_changes()
            if searched.removed == self._manifest.removed:  # or another process has shifted the ids meanwhile
                return self.map.frame_matches(self._filter.step(found), 0, k)

    def _take_in_changes(self) -> None:
        """The belief outlives new images, but not ids that have shifted or positions that have moved."""
        before, self._filter.layout = self._manifest, Layout(self.map.metres())
        self._manifest = self.map.catalogue.manifest
        if (before.removed, before.corrections) != (self._manifest.removed, self._manifest.corrections):
            self._filter = SequenceFilter(self._filter.layout)
