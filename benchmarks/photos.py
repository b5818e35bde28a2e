"""Inputs of any size, cut from real photos that nothing was tuned on."""

from datetime import UTC, datetime, timedelta

import numpy as np
from common import SCRATCH, data
from PIL import Image

from netvlad.images.find import images_in
from netvlad.places.places import Places, Split
from netvlad.work import in_threads


def sources(width, height):
    """21 views of two buildings, at a size that leaves room to crop `width` x `height` in many ways."""
    paths = images_in(data("sceaux_castle")) + images_in(data("sacre_coeur"))
    return [Image.open(path).convert("RGB").resize((width + 560, height + 444)) for path in paths]


def crops(count, width, height):
    views, corners = sources(width, height), np.random.default_rng(0).integers(0, 444, (count, 2)).tolist()

    def write(number):
        (left, top), path = corners[number], SCRATCH / f"{width}-{number}.jpg"
        views[number % len(views)].crop((left, top, left + width, top + height)).save(path, quality=90)
        return str(path)

    return list(in_threads(write, range(count)))


def mosaics(photos, count):
    """12-megapixel JPEGs, tiled from `photos` at their own size."""

    def write(number):
        sheet, (width, height) = Image.new("RGB", (4000, 3000)), Image.open(photos[0]).size
        for tile, (row, column) in enumerate(np.ndindex(3000 // height + 1, 4000 // width + 1)):
            sheet.paste(Image.open(photos[(number * 37 + tile) % len(photos)]), (column * width, row * height))
        sheet.save(SCRATCH / f"mosaic-{number}.jpg", quality=90)
        return str(SCRATCH / f"mosaic-{number}.jpg")

    return list(in_threads(write, range(count)))


def street(photos, queries, name="train"):
    """A split shaped like Pitts30k's, with 1.35 database images a query. Photos repeat, which changes no work."""
    database = max(round(queries * 10_000 / 7416), 12)
    random, length = np.random.default_rng(0), max(database, 60)

    def places(count, side):
        positions = np.column_stack([np.linspace(0, length, count), np.full(count, side), np.zeros(count)])
        return Places(np.array(photos, object)[np.resize(random.permutation(len(photos)), count)], positions)

    return Split(name, places(database, 0), places(queries, 3))


def data_set(root, count):
    """A data set in the `@` layout, and the same photos as two classes."""
    random, views = np.random.default_rng(0), sources(341, 256)
    for place in range(count // 2):
        image = views[place % len(views)]
        split, corner = (["train"] * 6 + ["val"] * 2 + ["test"] * 2)[place % 10], random.integers(0, 380, 2)
        for role in ("database", "queries"):
            left, top = (corner + random.integers(0, 40, 2)).tolist()
            path = root / "images" / split / role / f"@{place * 60}@0@.jpg"
            link = root / "classes" / str(place % len(views) < 11) / f"{role}{place}.jpg"
            for folder in (path.parent, link.parent):
                folder.mkdir(parents=True, exist_ok=True)
            image.crop((left, top, left + 341, top + 256)).save(path)
            link.symlink_to(path)
    return images_in(root / "images")


def drive(photos, path, rate=10):
    """A video that pans over each photo for a second, and beside it a GPX track that moves 5 m in that time."""
    import av
    from gpxpy.gpx import GPX, GPXTrack, GPXTrackPoint, GPXTrackSegment

    start = datetime(2024, 6, 1, 12, tzinfo=UTC)
    with av.open(path, "w") as container:
        container.metadata["creation_time"] = start.isoformat()
        stream = container.add_stream("libx264", rate, {"preset": "veryfast"}, width=320, height=256)
        for photo in photos:
            pixels = np.asarray(Image.open(photo))
            for left in range(rate):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[:, left : left + 320], "rgb24")))
        container.mux(stream.encode())
    step = 5 / 111_229  # degrees of latitude
    points = [GPXTrackPoint(50 + n * step, 8, time=start + timedelta(seconds=n)) for n in range(len(photos) + 1)]
    track = GPX()
    track.tracks.append(GPXTrack())
    track.tracks[0].segments.append(GPXTrackSegment(points))
    path.with_suffix(".gpx").write_text(track.to_xml())
