from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netvlad import InputError
from netvlad.images.decode import decode
from netvlad.images.find import find_images
from netvlad.images.sizing import Sizing
from netvlad.images.survey import decoded_size, header_size, read_all

SIZING = Sizing(64 * 48, 16)
T = Image.Transpose
STORED_AS = [
    None,
    T.FLIP_LEFT_RIGHT,
    T.ROTATE_180,
    T.FLIP_TOP_BOTTOM,
    T.TRANSPOSE,
    T.ROTATE_90,
    T.TRANSVERSE,
    T.ROTATE_270,
]


def difference(source, reference):
    return np.abs(decode(source, SIZING).astype(int) - decode(reference, SIZING)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(photos, orientation, suffix):
    upright, exif, turn = Image.open(photos[0]), Image.Exif(), STORED_AS[orientation - 1]
    exif[274] = orientation
    (upright if turn is None else upright.transpose(turn)).save(f"a.{suffix}", exif=exif)
    assert header_size(f"a.{suffix}") == upright.size
    assert difference(f"a.{suffix}", upright) < 4
    assert difference(Image.open(f"a.{suffix}"), upright) < 4


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "P"), ("a.png", "RGBA"), ("a.png", "LA"), ("a.JPG", "L"), ("a.jpg", "CMYK"), ("a.heic", "RGB")],
)
def test_colour_modes_and_formats(photos, name, mode):
    pytest.importorskip("pillow_heif").register_heif_opener()
    image = Image.open(photos[0])
    image.convert(mode).save(name, progressive=True)
    assert difference(name, image.convert("L") if mode.startswith("L") else image) < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_are_scaled(photos, name):
    grey = Image.open(photos[0]).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(name)
    assert difference(name, grey) == 0


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("width", [64, 101, 250, 515, 1030])
def test_a_jpeg_gives_the_same_pixels_with_and_without_exif(photos, width, grey):
    image, exif = Image.open(photos[0]).resize((width, width * 3 // 4)), Image.Exif()
    exif[274] = 1
    image.save("bare.jpg")
    image.save("tagged.jpg", exif=exif)
    bare, tagged = (decode(name, SIZING, grey) for name in ("bare.jpg", "tagged.jpg"))
    assert bare.shape == tagged.shape and np.abs(bare.astype(int) - tagged).max() <= 2


def test_sizes_keep_the_shape_and_the_budget():
    sizing = Sizing(320 * 240, 16)
    assert [sizing(size) for size in [(4000, 3000), (3000, 4000), (4, 3)]] == [(320, 240), (240, 320), (320, 240)]
    assert np.prod(sizing((100_000, 1))) <= sizing.pixels
    assert Sizing(10**6, enlarge=False)((31, 17)) == (31, 17)


def test_one_message_names_every_damaged_file(photos):
    Path("cut.jpg").write_bytes(Path(photos[0]).read_bytes()[:3000])
    Path("text.jpg").write_text("no image")
    Image.new("1", (12_000, 12_000)).save("bomb.png")
    with pytest.raises(InputError) as caught, pytest.warns(Image.DecompressionBombWarning):
        read_all(header_size, [photos[0], "cut.jpg", "text.jpg", "bomb.png", "gone.jpg"])
    for part in ("4 of the images", "cut.jpg", "text.jpg", "bomb.png: over the limit of 120", "gone.jpg"):
        assert part in str(caught.value)


def test_finding_and_naming():
    for name in ["day/f10.JPG", "day/f2.jpg", "夜 x/f2.jpg", "day/._f2.jpg", "day/.DS_Store", "day/notes.txt"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path("day/loop").symlink_to(Path("day").absolute())
    assert list(find_images(["day", "夜 x", "day/f2.jpg"])) == ["day/f2.jpg", "day/f10.JPG", "夜 x/f2.jpg"]
    assert list(find_images(["day"])) == ["f2.jpg", "f10.JPG"]
    assert list(find_images(["day/f2.jpg"], root=".")) == ["day/f2.jpg"]
    with pytest.raises(InputError, match="outside the root"):
        find_images(["day"], root="夜 x")


def test_the_png_suite_decodes(real_data):
    paths = list(find_images([real_data / "format_samples/pngsuite"]).values())
    assert set(read_all(decoded_size, paths)) == {(32, 32)}
    assert all(decode(path, SIZING).std() > 20 for path in paths)
