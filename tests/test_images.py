import io
import itertools
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from netvlad import InputError
from netvlad.images.decode import decode
from netvlad.images.find import find_images, images_in
from netvlad.images.sizing import Sizing
from netvlad.images.survey import decoded_size, digest, header_size, read_all, sound_images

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


def test_a_malformed_tag_does_not_cost_the_image(photos):
    upright = Image.open(photos[0])
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # the resolution as text
    upright.transpose(T.ROTATE_90).save("a.png", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4))
    assert difference("a.png", upright) == 0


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
def test_a_jpeg_gives_pillows_pixels_with_and_without_exif(photos, width, grey):
    image, exif, mode = Image.open(photos[0]).resize((width, width * 3 // 4)), Image.Exif(), "L" if grey else "RGB"
    exif[274] = 1
    image.save("bare.jpg")
    image.save("tagged.jpg", exif=exif)
    plain = Image.open("bare.jpg")
    plain.draft(mode, (96, 72))
    plain = np.atleast_3d(plain.resize((64, 48), Image.Resampling.BILINEAR)).astype(int)
    bare, tagged = (decode(name, SIZING, grey) for name in ("bare.jpg", "tagged.jpg"))
    assert np.array_equal(bare, tagged) and bare.shape == plain.shape and np.abs(bare - plain).max() <= 2


def test_a_square_photo_on_its_side_takes_a_fixed_size(photos):
    upright, exif, fixed = Image.open(photos[0]).resize((90, 90)), Image.Exif(), Sizing(1, stretch=(64, 32))
    exif[274] = 6
    upright.transpose(T.ROTATE_90).save("a.jpg", exif=exif, quality=95)
    assert np.abs(decode("a.jpg", fixed).astype(int) - decode(upright, fixed)).mean() < 4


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


def test_heic_without_the_extra_is_named_and_can_be_skipped(photos):
    pytest.importorskip("pillow_heif").register_heif_opener()
    Image.open(photos[0]).save("a.HEIC")
    Path("renamed.jpg").write_bytes(Path("a.HEIC").read_bytes())
    Path("jpeg.heic").write_bytes(Path(photos[0]).read_bytes())
    # Pillow cannot forget a plugin, so each try needs its own process.
    script = (
        "from netvlad.images.survey import *\n"
        "print(list(sound_images(header_size, ['a.HEIC', 'renamed.jpg', 'jpeg.heic'], skip=True)))"
    )
    hidden, present = (
        subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True, check=True)
        for start in ("import sys; sys.modules['pillow_heif'] = None\n", "")
    )
    assert (hidden.stdout, present.stdout) == ("[2]\n", "[0, 1, 2]\n")
    for name in ("a.HEIC", "renamed.jpg"):
        assert any(name in line and "pip install '.[heic]'" in line for line in hidden.stderr.splitlines())


def test_odd_items_are_named_and_passed_over(caplog, monkeypatch):
    for name in ("set/a.jpg", "set/locked/b.jpg", "set/z/c.jpg", "beside/d.jpg"):
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).touch()
    links = {"self": "self", "self.jpg": "self.jpg", "ping": "pong", "pong": "ping", "drive": "gone", "up": ".."}
    for name, target in links.items():
        Path("set", name).symlink_to(target)
    os.mkfifo("set/pipe.jpg")
    scandir = os.scandir

    def guarded(folder):  # permissions do not bind root
        if str(folder).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", guarded)
    assert list(find_images(["set"])) == ["a.jpg", "z/c.jpg"]
    for name in (*links, "pipe.jpg", "locked"):
        assert f"set/{name}: " in caplog.text
    with pytest.raises(InputError, match="set/locked: Permission denied"):
        images_in("set/locked")


@pytest.mark.parametrize("read", [header_size, digest])
def test_lost_images_and_odd_items_given_by_name_count_as_damaged(photos, read):
    Path("set").mkdir()
    Path("set/lost.jpg").symlink_to("gone.jpg")
    Path("self.jpg").symlink_to("self.jpg")
    os.mkfifo("pipe.jpg")
    paths = list(find_images([photos[0], "set", "self.jpg", "pipe.jpg"]).values())
    with pytest.raises(InputError, match=r"(?s)3 of the images.*lost\.jpg.*self\.jpg.*pipe\.jpg: not a regular"):
        read_all(read, paths)
    assert list(sound_images(read, paths, skip=True)) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(photos):
    Path(os.fsdecode(b"caf\xe9.jpg")).write_bytes(Path(photos[0]).read_bytes())
    Path(os.fsdecode(b"d\xe9faut.jpg")).touch()
    paths = images_in(".")
    assert difference(paths[0], photos[0]) == 0
    assert list(sound_images(decoded_size, paths, skip=True, record=Path("skipped.txt"))) == [0]
    assert r"d\xe9faut.jpg: not an image" in Path("skipped.txt").read_text()


def icc(space, tags):
    """A minimal ICC profile of version 2."""
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    kind, connection = (b"prtr", b"Lab ") if space == b"CMYK" else (b"mntr", b"XYZ ")
    header = struct.pack(">I4xI4s4s4s12x4s", start + len(data), 0x02100000, kind, space, connection, b"acsp")
    return header.ljust(128, b"\0") + table + data


def fixed_point(*values):
    return struct.pack(f">{len(values)}i", *(round(65536 * value) for value in values))


LINEAR = b"curv" + bytes(8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def linear_bgr_profile():
    """Linear light, with sRGB's red and blue exchanged."""
    primaries = {"b": (0.4361, 0.2225, 0.0139), "g": (0.3851, 0.7169, 0.0971), "r": (0.1431, 0.0606, 0.7141)}
    tags = {f"{name}XYZ": b"XYZ " + bytes(4) + fixed_point(*xyz) for name, xyz in primaries.items()}
    return icc(b"RGB ", tags | {f"{name}TRC": LINEAR for name in "rgb"})


def grey_inks_profile():
    """Any ink only darkens: all four together make black."""
    corners = [value for inks in itertools.product((0, 1), repeat=4) for value in (255 - 63 * sum(inks), 128, 128)]
    ramp = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed_point(*np.eye(3).ravel())
    return icc(b"CMYK", {"A2B0": table + 4 * ramp + bytes(corners) + 3 * ramp})


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(("name", "tagged"), [("a.jpg", False), ("a.jpg", True), ("a.png", False), ("a.tif", False)])
@pytest.mark.parametrize(
    ("mode", "stored", "profile", "wanted"),
    [
        # By sRGB's curve, linear 13, 55 and 128 are 64, 128 and 188. L* 50.6 is 120.
        ("RGB", (13, 55, 128), linear_bgr_profile(), (188, 128, 64)),
        ("L", 55, icc(b"GRAY", {"kTRC": LINEAR}), (128, 128, 128)),
        ("CMYK", (255, 255, 0, 0), grey_inks_profile(), (120, 120, 120)),
    ],
    ids=["RGB", "L", "CMYK"],
)
def test_colour_profiles_are_applied(mode, stored, profile, wanted, name, tagged, grey):
    name, exif = name.replace("png", "tiff") if mode == "CMYK" else name, Image.Exif()
    exif[274] = 3
    Image.new(mode, (400, 300), stored).save(name, icc_profile=profile, **{"exif": exif} if tagged else {})
    wanted = decode(Image.new("RGB", (400, 300), wanted), SIZING, grey).astype(int)
    for source in (name, Path(name).read_bytes(), Image.open(name)):
        pixels = decode(source, SIZING, grey)
        assert pixels.shape == wanted.shape and np.abs(pixels - wanted).max() <= 4


def jpeg(path, profile):
    content = io.BytesIO()
    Image.open(path).save(content, "JPEG", icc_profile=profile)
    return content.getvalue()


@pytest.mark.parametrize(
    "profile",
    [SRGB, b"no profile", linear_bgr_profile()[:200], grey_inks_profile()],
    ids=["sRGB", "junk", "cut", "CMYK"],
)
def test_srgb_broken_and_unfitting_profiles_change_nothing(photos, profile):
    assert difference(jpeg(photos[0], profile), jpeg(photos[0], None)) == 0


def test_threads_share_a_profile(photos):
    files = [jpeg(path, linear_bgr_profile()) for path in photos] * 4
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda file: decode(file, SIZING), files))
    assert np.array_equal(together, [decode(file, SIZING) for file in files])


def test_real_profiles_bring_one_scene_together(real_data):
    folder = real_data / "format_samples/orientation"
    plain, profiled = (Image.open(folder / f"landscape_{number}.jpg") for number in (1, 2))
    applied = difference(profiled, plain)
    del profiled.info["icc_profile"]
    assert applied < difference(profiled, plain) / 3


@pytest.fixture
def scene(photos):
    """(H, W, 3) from 0 to 1, with some of each."""
    values = np.asarray(Image.open(photos[0]), float)
    low, high = np.percentile(values[..., 1], [2, 98])
    return ((values - low) / (high - low)).clip(0, 1)


def eight_bits(values):
    return Image.fromarray((255 * values).round().astype(np.uint8))


@pytest.mark.parametrize("flaw", ["none", "hot pixels", "no data"])
@pytest.mark.parametrize(
    ("dtype", "low", "high", "outlier"),
    [
        ("u2", 29_300, 29_810, 0),
        (">u2", 7000, 7600, 65535),
        ("u2", 0, 1023, 65535),
        ("u2", 0, 4095, 65535),
        ("i4", 2**30, 2**30 + 500, 0),
        ("i4", -400, 400, -32768),
        ("f4", 0, 1, 1e30),
        ("f4", 0.5, 0.51, np.inf),
        ("f4", -5, 30, np.nan),
        ("f4", 280, 300, -9999),
    ],
)
def test_a_narrow_range_is_stretched(scene, dtype, low, high, outlier, flaw):
    values, wanted = (low + (high - low) * scene[..., 1]).astype(dtype), scene[..., 1].copy()
    where = {"none": np.s_[:0], "hot pixels": np.s_[::70, ::70], "no data": np.s_[:20]}[flaw]
    values[where], wanted[where] = outlier, outlier > high
    Image.fromarray(values).save("a.tif")
    assert difference("a.tif", eight_bits(wanted)) < 1


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
@pytest.mark.parametrize(("low", "high"), [(29_300, 29_810), (0, 1023), (0, 4095), (0, 16383), (0, 65535)])
def test_sixteen_bit_colour_is_stretched(scene, name, low, high):
    values = (low + (high - low) * scene).astype(np.uint16)
    values[0, 0] = 65535
    cv2.imwrite(name, values[..., ::-1])
    assert difference(name, eight_bits(scene)) < 1


def test_stretched_colour_keeps_its_transparency(scene):
    values = np.dstack([4095 * scene[..., ::-1], np.full(scene.shape[:2], 65535)]).astype(np.uint16)
    values[:20, :, 3], scene[:20] = 0, 1
    cv2.imwrite("a.png", values)
    assert difference("a.png", eight_bits(scene)) < 1


def test_unsigned_32_bits(scene):
    cv2.imwrite("a.tif", ((2**32 - 1) * scene[..., 1]).astype(np.uint32).view(np.int32))
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(signed, unsigned))
    assert difference("a.tif", eight_bits(scene[..., 1])) < 1


@pytest.mark.parametrize(("low", "high"), [(0, 65535), (10_000, 40_000), (30_000, 30_000)])
def test_wide_and_blank_images_are_not_stretched(scene, low, high):
    values = (low + (high - low) * scene).astype(np.uint16)
    cv2.imwrite("grey.png", values[..., 1])
    cv2.imwrite("colour.png", values[..., ::-1])
    assert difference("grey.png", eight_bits(values[..., 1] / 65535)) == 0
    assert difference("colour.png", Image.fromarray((values >> 8).astype(np.uint8))) == 0
