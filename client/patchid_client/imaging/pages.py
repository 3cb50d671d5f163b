"""The pages of a file, and the frames of a TIFF, HEIF, MPO or animation that count as pages."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice

import cv2
import numpy as np
from PIL import ExifTags, Image

from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.raster import Photo, decode_image, translate_decoder_errors
from patchid_common.arrays import PixelArray

MAX_PAGES = 20
THUMBNAIL_SIDE_PIXELS = 128
MAX_BLANK_CONTRAST = 24
"""The range of grey levels in the thumbnail of scanned blank paper."""
MAX_PREVIEW_DIFFERENCE = 8
"""The mean difference in grey levels between the thumbnails of an image and of its preview."""

# Bits of a TIFF's NewSubfileType tag.
_TIFF_REDUCED_RESOLUTION, _TIFF_TRANSPARENCY_MASK = 1, 4
_GAIN_MAP_MARKS = b"hdrgm:", b"HDRGainMap", b"urn:iso:std:iso:ts:21496"


@dataclass(frozen=True)
class Page:
    """One of the images that a file shows.

    Attributes:
        label: Its position for messages, such as "Page 2 of 3". Empty if it is the only one.
        content: The decoded image, or the reason why it cannot be used.
        is_stereo_view: Whether it is a stereo camera's second view of the first page's scene.
    """

    label: str
    content: Photo | UnusablePhotoError
    is_stereo_view: bool = False

    def get_photo(self) -> Photo:
        """Return the decoded image, or raise the page's error."""
        if isinstance(self.content, UnusablePhotoError):
            raise self.content
        return self.content


def read_page[*Arguments](
    label: str, decode: Callable[[*Arguments], Photo], *arguments: *Arguments
) -> Page:
    """Call `decode`. A failure becomes the page's content, so that later pages are still read."""
    try:
        with translate_decoder_errors():
            return Page(label, decode(*arguments))
    except UnusablePhotoError as error:
        return Page(label, error)


def validate_page_count(page_count: int) -> None:
    if page_count > MAX_PAGES:
        raise UnusablePhotoError(
            "too-large",
            f"The file exceeds the limit of {MAX_PAGES} pages or frames. "
            "Send only the page that shows the ID.",
        )


def is_blank(pixels: PixelArray) -> bool:
    """Check for a uniform image, or for blank paper. An underexposed photo is not blank."""
    thumbnail = _create_thumbnail(pixels)
    return bool(np.ptp(thumbnail) <= (MAX_BLANK_CONTRAST if thumbnail.min() > 160 else 1))


def read_frames(image: Image.Image) -> Iterator[Page]:
    """Decode the frames of `image`, except blank pages, previews, masks, depth and gain maps."""
    if getattr(image, "is_animated", False):
        return _read_multiple_frames(image)
    # A generator would keep Pillow's copy of the pixels in memory while the photo is processed.
    return iter([Page("", decode_image(image))])


def _read_multiple_frames(image: Image.Image) -> Iterator[Page]:
    initial_index = image.tell()
    try:
        indices = list(islice(_iterate_page_indices(image), MAX_PAGES + 1))
        validate_page_count(len(indices))
        if len(indices) == 1:
            yield Page("", _decode_frame(image, indices[0]))
            return
        thumbnails: list[PixelArray] = []
        for number, index in enumerate(indices, 1):
            page = read_page(f"Page {number} of {len(indices)}", _decode_frame, image, index)
            if isinstance(page.content, Photo):
                thumbnail = _create_thumbnail(page.content.pixels)
                if is_blank(page.content.pixels) or _is_preview(image, thumbnail, thumbnails):
                    continue
                thumbnails.append(thumbnail)
            yield Page(page.label, page.content, index > 0 and "Disparity" in _get_mpo_type(image))
    finally:
        if image.tell() != initial_index:
            image.seek(initial_index)


def _iterate_page_indices(image: Image.Image) -> Iterator[int]:
    """Yield the indices of the frames that a viewer may show, judging by their headers."""
    image.seek(0)
    first_mode = image.mode
    yield 0
    # Editors often remove an MPO's other frames, but keep its index of them.
    is_mpo = image.format == "MPO"
    with suppress(Exception if is_mpo else EOFError):
        for index in count(1):
            # Frames that are omitted count towards a limit too, because each takes time to seek.
            validate_page_count(index // 4)
            image.seek(index)
            is_auxiliary = is_mpo and _is_auxiliary_mpo_frame(image, first_mode)
            if not (is_auxiliary or _get_tiff_subfile_type(image) & _TIFF_TRANSPARENCY_MASK):
                yield index


def _decode_frame(image: Image.Image, index: int) -> Photo:
    if image.tell() != index:
        image.seek(index)
    return decode_image(image)


def _is_auxiliary_mpo_frame(frame: Image.Image, first_mode: str) -> bool:
    """Check for a camera's thumbnail, HDR gain map or depth map, which no viewer shows."""
    segments = b"".join(content for _, content in getattr(frame, "applist", ()))
    return (
        "Thumbnail" in _get_mpo_type(frame)
        or (frame.mode == "L" and first_mode != "L")
        or any(mark in segments for mark in _GAIN_MAP_MARKS)
    )


def _is_preview(
    frame: Image.Image, thumbnail: PixelArray, earlier_thumbnails: list[PixelArray]
) -> bool:
    """Check that a TIFF frame is marked as a preview, and does show an earlier page."""
    return bool(_get_tiff_subfile_type(frame) & _TIFF_REDUCED_RESOLUTION) and any(
        cv2.absdiff(thumbnail, other).mean() < MAX_PREVIEW_DIFFERENCE
        for other in earlier_thumbnails
    )


def _get_tiff_subfile_type(frame: Image.Image) -> int:
    return int(getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0))


def _get_mpo_type(frame: Image.Image) -> str:
    index = getattr(frame, "mpinfo", None)
    return str(index[0xB002][frame.tell()]["Attribute"]["MPType"]) if index else ""


def _create_thumbnail(pixels: PixelArray) -> PixelArray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    size = THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS
    return np.asarray(cv2.resize(grey, size, interpolation=cv2.INTER_AREA), np.uint8)
