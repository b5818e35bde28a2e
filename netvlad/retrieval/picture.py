"""A picture of a search: each query beside each of its matches, joined by the inliers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from netvlad.errors import InputError, check_choice
from netvlad.files import replacing
from netvlad.guard import PICTURE_MARK, check_output
from netvlad.images.decode import picture
from netvlad.retrieval.map import Map, Match

WIDTH, HEIGHT, CAPTION, GAP = 320, 240, 22, 12  # pixels: one photo, the text above it, and the space between panels
MAX_PANELS = 400  # a panel is a query beside one match
MAX_LINES = 60  # of inliers in a panel; more would hide the photos
PANELS_PER_ROW = 3


def check_picture(path: Path, queries: int, k: int) -> None:
    """Before the search, refuse a picture of `queries` times `k` matches that could not be written to `path`."""
    check_choice("picture format", path.suffix.lower(), [".jpg", ".jpeg", ".png"])
    check_output(path, "picture")
    if queries * k > MAX_PANELS:
        raise InputError(
            f"A picture holds up to {MAX_PANELS} matches, not {queries * k:,}. Give fewer images or a lower -k."
        )


def draw_matches(stored: Map, queries: Mapping[str, str], results: Sequence[Sequence[Match]], path: Path) -> None:
    """Write the picture. `queries` maps each query's name to its file, and `results` has each one's matches."""
    rows: list[list[Image.Image]] = []
    for (name, source), matches in zip(queries.items(), results, strict=True):
        query = _fitted(source)
        panels = [_panel(query, name, _fitted(stored.photo(match.row)), match) for match in matches]
        panels = panels or [_panel(query, f"{name}: no match")]
        rows += [panels[start : start + PANELS_PER_ROW] for start in range(0, len(panels), PANELS_PER_ROW)]
    across, down = 2 * WIDTH + GAP, HEIGHT + CAPTION
    sheet = Image.new("RGB", (across * max(map(len, rows)), down * len(rows)), "white")
    for y, panels in enumerate(rows):
        for x, panel in enumerate(panels):
            sheet.paste(panel, (x * across, y * down))
    mark = PngInfo()
    mark.add_text("Comment", PICTURE_MARK)
    with replacing(path, "picture") as scratch:
        sheet.save(scratch, comment=PICTURE_MARK, pnginfo=mark)


def _fitted(source: str | bytes) -> Image.Image:
    return ImageOps.contain(picture(source, 4 * WIDTH * HEIGHT), (WIDTH, HEIGHT))


def _panel(query: Image.Image, name: str, photo: Image.Image | None = None, match: Match | None = None) -> Image.Image:
    panel = Image.new("RGB", (2 * WIDTH, HEIGHT + CAPTION), "white")
    panel.paste(query, (0, CAPTION))
    draw = ImageDraw.Draw(panel)
    draw.text((2, 5), name[-44:], "black", font_size=12)
    if photo and match:
        panel.paste(photo, (WIDTH, CAPTION))
        inliers = "" if match.inliers is None else f", {match.inliers} inliers"
        score = "" if match.score is None else f"{match.score:.3f}, "
        caption = f"{score}{match.confidence:.0%} sure{inliers}: {match.name[-20:]}"
        draw.text((WIDTH + 2, 5), caption, "black", font_size=12)
        if match.points is not None:
            points = match.points[:: len(match.points) // MAX_LINES + 1]
            sizes = np.array([*query.size, *photo.size])
            corners = np.array([0, CAPTION, WIDTH, CAPTION])  # of the two photos in the panel
            for line in points * sizes + corners:
                draw.line(line.tolist(), "lime")
    return panel
