import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import AppendingTiffWriter

from baton.errors import RequestError
from baton.media.decode.images import read_image
from baton.media.limits import Limits
from tests.support.media_files import cat, saved

CAT = cat()[::3, ::3][:96, :144]
PHOTO = Image.fromarray(CAT)
GREY = np.asarray(PHOTO.convert("L"))
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"]
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    2: CAT[:, ::-1],
    3: CAT[::-1, ::-1],
    4: CAT[::-1],
    5: CAT.swapaxes(0, 1),
    6: np.rot90(CAT),
    7: CAT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(CAT, -1),
}


def seen(data, **limits):
    image = read_image(data, Limits(**limits))
    assert (image.mode, dict(image.getexif())) == ("RGB", {})
    return np.asarray(image).astype(int)


def distance(data, expected):
    pixels = seen(data)
    assert pixels.shape[:2] == expected.shape[:2]
    return np.abs(pixels - np.atleast_3d(expected)).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[Tag.Orientation] = orientation
    return tags.tobytes()


def png(width, height, depth, kind, rows, **chunks):
    header = struct.pack(">2I5B", width, height, depth, kind, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    named = [name.encode() + body for name, body in chunks.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in named
    )


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_and_refused_when_cut_short(format):
    data = saved(CAT, format, quality=95) if format != "TIFF" else saved(CAT, format)
    assert distance(data, CAT) < 4
    with pytest.raises(RequestError, match="damaged"):
        seen(data[: len(data) * 2 // 3])


@pytest.mark.parametrize(
    ("format", "orientation"),
    [(format, each) for format in ("JPEG", "TIFF") for each in STORED]
    + [(format, each) for format in ("PNG", "WEBP", "AVIF", "HEIF") for each in (6, 7)],
)
def test_a_picture_is_turned_upright_once(format, orientation):
    assert distance(saved(STORED[orientation], format, exif=exif(orientation)), CAT) < 7


@pytest.mark.parametrize(
    "options",
    [
        {"exif": b"Exif\0\0not a directory"},
        {"exif": exif(0)},
        {"icc_profile": b"not a profile"},
        {"dpi": (72, 300)},
        {"progressive": True},
    ],
)
def test_what_viewers_overlook_is_overlooked(options):
    assert distance(saved(CAT, "JPEG", quality=95, **options) + b"a motion photo's clip", CAT) < 4


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP"])
def test_of_several_frames_the_first_is_seen(format):
    data = saved(CAT, format, save_all=True, append_images=[PHOTO.rotate(180)], quality=95)
    assert distance(data, CAT) < 4


def test_an_animated_pngs_stand_in_is_skipped():
    frames = {"append_images": [PHOTO, PHOTO.rotate(180)], "default_image": True}
    assert distance(saved(0 * CAT, save_all=True, **frames), CAT) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "HEIF"])
def test_a_colour_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert distance(saved(CAT[..., ::-1], format, icc_profile=swapped, quality=95), CAT) < 4


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF")])
def test_a_printers_colours(mode, format):
    assert distance(saved(PHOTO.convert(mode), format), CAT) < 5


@pytest.mark.parametrize(
    ("levels", "format"),
    [
        (GREY.astype("<u2") * 257, "PNG"),
        (GREY.astype("<u2") * 257, "TIFF"),
        ((GREY.astype("u2") * 257).astype(">u2"), "TIFF"),
        (GREY.astype("f4") / 255, "TIFF"),
    ],
)
def test_deep_greys_are_scaled_not_clipped(levels, format):
    assert distance(saved(levels, format), GREY) == 0


@pytest.mark.parametrize(
    "data",
    [
        saved(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], "u1")),
        saved(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], "u1"), "WEBP", lossless=True),
        saved(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], "u1"), "GIF"),
        saved(np.array([[[0, 0], [0, 255]]], "u1")),
        png(2, 1, 8, 3, b"\0\0\1", PLTE=bytes(6), tRNS=b"\0\xff"),
        png(2, 1, 8, 2, b"\0\1\2\3\0\0\0", tRNS=b"\0\1\0\2\0\3"),
        png(2, 1, 8, 0, b"\0\7\0", tRNS=b"\0\7"),
        png(2, 1, 16, 0, b"\0\1\7\0\0", tRNS=b"\1\7"),
        png(2, 1, 16, 2, b"\0\1\2\3\4\5\6" + bytes(6), tRNS=b"\1\2\3\4\5\6"),
        png(2, 1, 2, 0, b"\0\x40", tRNS=b"\0\1"),
    ],
    ids=["rgba", "webp", "gif", "grey", "palette", "key", "grey key", "16", "48", "2"],
)
def test_transparency_is_laid_on_white(data):
    assert seen(data).tolist() == [[[255] * 3, [0] * 3]]


def test_half_transparent_black_is_grey():
    assert seen(saved(np.array([[[0, 0, 0, 128]]], "u1"))).tolist() == [[[127] * 3]]


@pytest.mark.parametrize(("orientation", "shape"), [(1, (196, 204)), (6, (204, 196))])
def test_a_fax_has_the_shape_of_its_paper(orientation, shape):
    fax = Image.new("1", (204, 94), 1)
    data = saved(fax, "TIFF", compression="group4", dpi=(204, 98), exif=exif(orientation))
    assert distance(data, np.full(shape, 255)) == 0


def test_a_tiffs_thumbnail_is_not_a_page():
    file = io.BytesIO()
    with AppendingTiffWriter(file) as writer:
        for image, kind in [(PHOTO.reduce(4), 1), (PHOTO, 0)]:
            image.save(writer, "TIFF", tiffinfo={Tag.NewSubfileType: kind})
            writer.newFrame()
    assert distance(file.getvalue(), CAT) == 0


@pytest.mark.parametrize("size", [(4961, 7016), (8064, 6048)])
def test_a_600_dpi_page_and_48_megapixels_are_within_the_limits(size):
    assert read_image(saved(Image.new("L", size), "JPEG"), Limits()).size == size


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (saved(CAT, "PDF"), "PDF.*each page"),
        (saved(CAT, "TIFF", save_all=True, append_images=[PHOTO]), "several pages.*each page"),
        (saved(CAT, "TIFF", tiffinfo={Tag.DNGVersion: b"\1\4\0\0"}), "raw file"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "SVG.*PNG"),
        (b"<!DOCTYPE html><html><svg>", "web page"),
        (saved(CAT, "EPS"), "known format; send a JPEG"),
        (png(9000, 9000, 1, 0, b""), "9000 x 9000.*scale it down"),
        (png(10**5, 10**5, 1, 0, b""), "scale it down"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_cause_and_advice(data, cause):
    with pytest.raises(RequestError, match=cause):
        seen(data)


def test_limits_count_bytes_and_the_pixels_after_stretching():
    with pytest.raises(RequestError, match="100 bytes") as refusal:
        seen(saved(CAT), bytes=100)
    assert refusal.value.status == 413
    with pytest.raises(RequestError, match="100 x 200"):
        seen(saved(Image.new("1", (100, 100)), "TIFF", dpi=(200, 100)), pixels=10_000)
