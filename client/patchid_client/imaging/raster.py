"""Decodes one raster image to upright 8-bit RGB."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, JpegImagePlugin, UnidentifiedImageError

from patchid_client.imaging.errors import UnusablePhotoError, reject_on_memory_error
from patchid_common.arrays import BoolArray, PixelArray

MAX_PIXELS = 256_000_000
MAX_SIDE_PIXELS = 32_000
"""OpenCV cannot warp a larger image."""
STRIP_PIXELS = 2**18
"""Large images are converted in strips of this size, which fit the CPU cache."""
MAX_JPEG_SCANS, MAX_JPEG_SEGMENTS = 64, 10_000
"""Each scan costs a pass over the whole image, however short it is. Encoders write about 12."""
MAX_PIXEL_ASPECT_RATIO = 1.2
"""Allows for a photo that was stretched to fill a page of a similar shape."""
SYNTHETIC_MARK = "PatchID specimen (synthetic)"
"""The JPEG or PNG comment that identifies a specimen, even outside its data set."""

JPEG_SIGNATURE = b"\xff\xd8\xff"

_JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
# Inside a scan, 0xff is followed by zero or a restart marker. Before a marker, it may repeat.
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_STANDARD_LUMINANCE_TABLE_MEAN = 57.625
_TIFF_SAMPLE_FORMAT_TAG = 339
_WHITE_LEVELS = [1, 255, 2**16, 2**31, 2**32]
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Photo:
    """A decoded photo. `pixels` is [row, column, RGB]."""

    pixels: PixelArray
    jpeg_quality: float = 100.0
    synthetic: bool = False
    hidden: BoolArray | None = None
    """A low-resolution mask of the parts that a PDF page covers or does not show."""
    surroundings: tuple[PixelArray, ...] = ()
    """The other content of its PDF page: each logo or stamp, and a render of all of it."""


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any failure to read or decode a file to `UnusablePhotoError`."""
    try:
        with reject_on_memory_error():
            yield
    except UnidentifiedImageError:
        raise UnusablePhotoError(
            "unreadable",
            "The file is not a JPEG, HEIC, PNG, WebP, TIFF, AVIF, BMP or PDF. Replace it.",
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise create_pixel_limit_error() from None
    except UnusablePhotoError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt input.
        detail = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UnusablePhotoError(
            "unreadable", f"The file cannot be read ({detail or 'closed or corrupt'}). Replace it."
        ) from None


def decode_jpeg(
    content: bytes, orientation: int | None = None, *, invert_cmyk: bool = False
) -> Photo:
    """Decode the first image of a JPEG, which may lack its end marker but no image data.

    The data is complete exactly if two different paddings decode to the same pixels.
    """

    def decode(data: bytes) -> Photo:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        return decode_image(image, orientation, invert_cmyk=invert_cmyk)

    if has_jpeg_end_marker(content):
        return decode(content)
    first_photo, second_photo = (
        decode(content.removesuffix(b"\xff") + padding + _JPEG_END_OF_IMAGE)
        for padding in (bytes(64), b"\xa5" * 64)
    )
    if not np.array_equal(first_photo.pixels, second_photo.pixels):
        raise UnusablePhotoError("unreadable", "The file is truncated. Replace it.")
    return first_photo


def decode_image(
    image: Image.Image, orientation: int | None = None, *, invert_cmyk: bool = False
) -> Photo:
    """Decode the current frame of `image`. `orientation` overrides its EXIF tag."""
    # Card detection gets no reduced JPEG decoding: patches need the full one anyway, and a JPEG
    # would get a different mask from the same pixels in a PNG.
    validate_size(image.size)
    is_synthetic = image.info.get("comment") in (SYNTHETIC_MARK, SYNTHETIC_MARK.encode())
    _validate_tiff_resolution(image)
    jpeg_quality = _estimate_jpeg_quality(image)
    # load() applies and clears the orientation tag of a TIFF or HEIF. ImageOps.exif_transpose is
    # avoided, because it rewrites the other tags too, and fails on a malformed one.
    image.load()
    # Unparsable EXIF data is ignored, as image viewers do.
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        orientation = orientation or int(image.getexif().get(ExifTags.Base.Orientation, 1))
    if invert_cmyk and image.mode == "CMYK":
        image = ImageChops.invert(image)
    pixels = _convert_to_upright_array(_convert_to_8_bit(image), orientation or 1)
    return Photo(pixels, jpeg_quality, is_synthetic)


def validate_pixel_aspect_ratio(x_resolution: float, y_resolution: float) -> None:
    """Reject pixels that are not square. Resampling them would remove the artifacts of attacks."""
    ratio = max(x_resolution, y_resolution) / min(x_resolution, y_resolution)
    if ratio > MAX_PIXEL_ASPECT_RATIO:
        raise UnusablePhotoError(
            "unreadable",
            f"The image's pixels are not square: it is stretched by a factor of {ratio:.2f} "
            f"(limit: {MAX_PIXEL_ASPECT_RATIO}). Scan it at the same resolution in both "
            "directions, or send the original photo.",
        )


def apply_orientation(photo: Photo, orientation: int) -> Photo:
    """Transpose `photo` as the EXIF `orientation` specifies."""
    if (transposition := _EXIF_TRANSPOSITIONS.get(orientation)) is None:
        return photo
    pixels, hidden = _convert_to_upright_array(Image.fromarray(photo.pixels), orientation), None
    if photo.hidden is not None:
        hidden = np.asarray(Image.fromarray(photo.hidden).transpose(transposition)) != 0
    return replace(photo, pixels=pixels, hidden=hidden)


def has_jpeg_end_marker(content: bytes) -> bool:
    """Check whether the first image has an end-of-image marker.

    Raises:
        UnusablePhotoError: If it has too many scans or segments to decode in bounded time.
    """
    offset = scan_count = 0
    for _ in range(MAX_JPEG_SEGMENTS):
        marker = _JPEG_MARKER_PATTERN.search(content, offset)
        if marker is None or marker[0] == _JPEG_END_OF_IMAGE:
            return marker is not None
        scan_count += marker[0] == _JPEG_START_OF_SCAN
        if scan_count > MAX_JPEG_SCANS:
            break
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
    raise UnusablePhotoError(
        "unreadable",
        f"The JPEG exceeds the limit of {MAX_JPEG_SCANS} scans or {MAX_JPEG_SEGMENTS} segments. "
        "Re-encode it.",
    )


def validate_size(size: tuple[int, int]) -> None:
    if not min(size):
        raise UnidentifiedImageError
    if size[0] * size[1] > MAX_PIXELS:
        raise create_pixel_limit_error()
    if max(size) > MAX_SIDE_PIXELS:
        raise UnusablePhotoError(
            "too-large",
            f"The image's longer side is {max(size)} px (limit: {MAX_SIDE_PIXELS} px). "
            "Crop it to the card.",
        )


def create_pixel_limit_error() -> UnusablePhotoError:
    return UnusablePhotoError(
        "too-large",
        f"The image exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Crop it to the card.",
    )


def _validate_tiff_resolution(image: Image.Image) -> None:
    """Viewers stretch a TIFF by its resolution tags, but ignore those of other formats."""
    tags = getattr(image, "tag_v2", {})
    resolution = [
        float(tags.get(tag, 0)) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution)
    ]
    # Writers store 0, 1 or 0/0 for an unknown resolution.
    if all(value > 1 for value in resolution):
        validate_pixel_aspect_ratio(*resolution)


def _estimate_jpeg_quality(image: Image.Image) -> float:
    """Estimate the libjpeg quality from the luminance quantization table, or 100 without one."""
    tables = getattr(image, "quantization", None)
    if not tables:
        return 100.0
    scale = 100 * fmean(next(iter(tables.values()))) / _STANDARD_LUMINANCE_TABLE_MEAN
    return 100 - scale / 2 if scale <= 100 else 5000 / scale


def _convert_to_upright_array(image: Image.Image, orientation: int) -> PixelArray:
    """Convert to RGB and transpose in strips, to avoid a full-size allocation for each step."""

    def convert_strip(strip: Image.Image) -> PixelArray:
        rgb, transposition = _convert_to_rgb(strip), _EXIF_TRANSPOSITIONS.get(orientation)
        return np.asarray(rgb if transposition is None else rgb.transpose(transposition))

    if image.width * image.height <= STRIP_PIXELS:
        return convert_strip(image)
    is_transposed, is_reversed = orientation in (5, 6, 7, 8), orientation in (3, 4, 7, 8)
    width, height = image.size[::-1] if is_transposed else image.size
    pixels, strip_height = np.empty((height, width, 3), np.uint8), STRIP_PIXELS // width
    for top in range(0, height, strip_height):
        row_count = min(strip_height, height - top)
        start = height - top - row_count if is_reversed else top
        end = start + row_count
        box = (start, 0, end, width) if is_transposed else (0, start, width, end)
        pixels[top : top + row_count] = convert_strip(image.crop(box))
    return pixels


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and 32-bit greyscale to 8 bits. Pillow's conversion would clip it at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT_TAG, (1,)) == (
        1,
    ):
        values = values.view(np.uint32)
    # 32-bit samples often use a smaller range, so take the lowest white level that covers them.
    white_levels = [2**16] if values.itemsize == 2 else _WHITE_LEVELS
    max_value = values.max()
    white = next((level for level in white_levels if max_value <= level * 1.01), None)
    if white is None:
        raise UnusablePhotoError(
            "unreadable",
            f"The maximum pixel value ({max_value}) fits no standard bit depth. "
            "Save the image with 8 bits per channel.",
        )
    scaled = values.astype(np.float32) * np.float32(256 / white if white > 255 else 255 / white)
    return Image.fromarray((scaled + (white <= 255) / 2).clip(0, 255).astype(np.uint8))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # An ICC profile that does not match the image is ignored, as image viewers do.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        # Composite onto white: dropping the alpha channel would reveal transparent pixels.
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
