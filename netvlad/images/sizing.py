"""The size at which a model sees an image."""

import math
from dataclasses import dataclass

Size = tuple[int, int]  # width, height

MAX_PIXELS = 120_000_000  # of an image or a frame that is decoded


@dataclass(frozen=True)
class Sizing:
    """Scale to about `pixels` pixels with the aspect ratio kept, in whole multiples of `stride`."""

    pixels: int
    stride: int = 1
    enlarge: bool = True
    stretch: Size | None = None  # a fixed size, for weights that were trained so
    shortest: int = 1  # side

    def __call__(self, size: Size) -> Size:
        if self.stretch:
            return self.stretch[0], self.stretch[1]
        scale = math.sqrt(self.pixels / (size[0] * size[1]))
        if not self.enlarge:
            scale = min(scale, 1)
        most = max(self.pixels // self.stride**2, 1)  # keeps a thin strip within the budget
        width, height = (min(max(round(side * scale / self.stride), 1), most) for side in size)
        return max(width * self.stride, self.shortest), max(height * self.stride, self.shortest)
