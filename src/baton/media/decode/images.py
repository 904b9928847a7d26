"""Decodes an image file as a viewer would show it: upright, in sRGB, and on white."""

import contextlib
import io

import numpy as np
import pillow_heif
from PIL import AvifImagePlugin, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from baton.errors import RequestError
from baton.media.limits import Limits

# Pillow's other readers are little used, and one of them runs Ghostscript. JPEG includes MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP")
_ADVICE = "send a JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF or BMP file"
_BY_PAGE = "send each page as an image of its own"
_NOT_A_PAGE = 0b101  # a TIFF's thumbnails and masks
_MAX_SUBFILES = 32

pillow_heif.register_heif_opener(
    decode_threads=1, thumbnails=False, depth_images=False, aux_images=False
)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1


def read_image(data: bytes, limits: Limits) -> Image.Image:
    """Returns an RGB image with no metadata. An animation gives its first frame."""
    limits.check_bytes(len(data))
    try:
        return _as_shown(Image.open(io.BytesIO(data), formats=_FORMATS), limits)
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError(_why_not_an_image(data)) from error
    except Image.DecompressionBombError as error:
        raise RequestError("it has more pixels than the limit; scale it down") from error
    except Exception as error:  # Pillow's readers report damage with errors of every kind
        raise RequestError(f"the image is damaged or cut short ({error}); save it again") from error


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _as_shown(image: Image.Image, limits: Limits) -> Image.Image:
    limits.check_pixels(*image.size)
    if isinstance(image, TiffImageFile):
        _seek_only_page(image)
    elif image.info.get("default_image"):  # an animated PNG's fallback image, which browsers skip
        image.seek(1)
    size = _size_on_paper(image)
    limits.check_pixels(*size)
    if isinstance(image, PngImageFile) and "transparency" in image.info:
        _rescale_key(image)
    image.load()
    orientation, profile = _orientation(image), image.info.get("icc_profile")

    image, alpha = _split_alpha(image)
    image = _to_srgb(image, profile)
    if alpha is not None:
        image = on_white(image, alpha)
    if image.size != size:
        image = image.resize(size, Image.Resampling.BILINEAR)
    image.info = {}  # or a processor would rotate the image again
    if orientation in range(2, 9):
        image.getexif()[Tag.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)  # which also removes the tag
    return image


def _why_not_an_image(data: bytes) -> str:
    start = data[:1024].lower()
    if not data:
        return "the file is empty"
    if b"%pdf-" in start:
        return f"it is a PDF, not an image; {_BY_PAGE}, such as from `pdftoppm -png -r 150`"
    if b"<html" in start or b"<!doctype html" in start:
        return "it is a web page, not an image; give the address of the image itself"
    if b"<svg" in start:
        return "it is an SVG drawing; export it as a PNG and send that"
    return f"it is damaged, or not an image of a known format; {_ADVICE}"


def _seek_only_page(image: TiffImageFile) -> None:
    if Tag.DNGVersion in image.tag_v2:  # all that Pillow can read of it is a thumbnail
        raise RequestError("it is a camera's raw file; export it as a JPEG and send that")
    pages = []
    with contextlib.suppress(EOFError):
        for index in range(_MAX_SUBFILES):
            image.seek(index)
            if not image.tag_v2.get(Tag.NewSubfileType, 0) & _NOT_A_PAGE:
                pages.append(index)
    if len(pages) > 1:
        raise RequestError(f"it is a TIFF of several pages; {_BY_PAGE}")
    image.seek(pages[0] if pages else 0)


def _size_on_paper(image: Image.Image) -> tuple[int, int]:
    """Corrects for pixels that are not square, as in a fax. Viewers ignore a photograph's DPI."""
    across, down = map(float, image.info.get("dpi", (0, 0)))
    if isinstance(image, TiffImageFile):
        if image.tag_v2.get(Tag.Orientation) in (5, 6, 7, 8):  # Pillow rotates these by itself
            across, down = down, across
    elif image.mode != "1":
        return image.size
    if not (down > 0 and 1 / 5 < across / down < 5):
        return image.size
    finest = max(across, down)
    return round(image.width * finest / across), round(image.height * finest / down)


def _rescale_key(image: PngImageFile) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the colour that stands for transparent."""
    key, stored = image.info["transparency"], image.tile[0].args
    if stored == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif stored in ("L;2", "L;4"):
        image.info["transparency"] = key * (85 if stored == "L;2" else 17)


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(Tag.Orientation)
    except Exception:  # editors leave broken EXIF behind, and viewers show the picture anyway
        return None


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Returns an 8-bit image and its alpha channel, if it has one."""
    if image.mode.startswith(("I", "F")):
        return _narrow_grey(image)
    if not image.has_transparency_data:
        return image, None
    grey = image.mode in ("1", "L", "LA")
    image = image.convert("LA" if grey else "RGBA")
    return image.convert("L" if grey else "RGB"), image.getchannel("A")


def _narrow_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Scales 16- and 32-bit grey to 8 bits. Pillow would clip at 255, and leave a scan blank."""
    levels = np.asarray(image)
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else dict[int, tuple[int]]()
    if image.mode.startswith("I;16"):
        white = 2.0 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:  # these have no agreed range
        levels = np.nan_to_num(levels, posinf=0, neginf=0)
        white = max(float(levels.max()), 1.0)
    scaled = np.multiply(levels, 255 / white, dtype=np.float32)
    grey = np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    key = image.info.get("transparency")
    return Image.fromarray(grey), None if key is None else Image.fromarray(levels != key)


def _to_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if embedded:
        # Viewers ignore a profile that is damaged, or is for another kind of colour.
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if not (profile.profile.profile_description or "").startswith("sRGB"):
                srgb = ImageCms.createProfile("sRGB")
                return ImageCms.buildTransform(profile, srgb, image.mode, "RGB").apply(image)
    return image.convert("RGB")
