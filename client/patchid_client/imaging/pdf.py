"""Extracts the images that a PDF shows, and verifies each against the rendered page.

The embedded pixels are assessed, because rendering resamples them and removes attack artifacts. The
render determines which of them a viewer shows, and what else is on the page.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np

from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.geometry import UNIT_SQUARE
from patchid_client.imaging.pages import Page, is_blank, read_page, validate_page_count
from patchid_client.imaging.pdf_rendering import PdfRenderer, PlacedImage
from patchid_client.imaging.raster import (
    Photo,
    apply_orientation,
    decode_jpeg,
    validate_pixel_aspect_ratio,
)
from patchid_common.arrays import BoolArray, FloatArray, PixelArray

PDF_HEADER_BYTES = 1024 + len("%PDF-")
"""Viewers accept up to 1024 bytes, such as a byte order mark, before the signature."""
MAX_LOGO_AREA_FRACTION = 0.1
"""An image of up to this fraction of the largest one's visible area is a logo or a stamp."""
COMPARISON_CELL_PIXELS = 4
"""An image is compared with the render in cells of this size, in pixels of the render."""
COLOUR_TOLERANCE = 16
"""The largest difference, in 8-bit levels, between a cell and the same cell of the render."""
MAX_PROFILE_SHIFT = 40
"""The largest mean difference, in 8-bit levels, that a colour profile can explain."""
MIN_PROFILE_CORRELATION = 0.9
WHITE_LEVEL = 250
MAX_ALTERED_FRACTION = 0.005
MIN_CROPPED_FRACTION = 0.01
"""A smaller hidden margin is not cropped: scanners round the page's size."""

_JPEG_BLOCK_PIXELS = 8
# Maps the page directions (right, down) of an image's x and y axes to the EXIF orientation.
_EXIF_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def has_pdf_signature(content: bytes) -> bool:
    return b"%PDF-" in content[:PDF_HEADER_BYTES]


def read_pdf_pages(content: bytes) -> Iterator[Page]:
    """Yield each image that the PDF shows, other than logos. Blank pages are omitted."""
    with closing(PdfRenderer(content)) as renderer:
        validate_page_count(renderer.page_count)
        for index in range(renderer.page_count):
            label = f"Page {index + 1} of {renderer.page_count}" if renderer.page_count > 1 else ""
            try:
                with renderer.render_page(index) as (render, images):
                    yield from _extract_pages(render, images, label)
            except UnusablePhotoError as error:
                yield Page(label, error)


def _extract_pages(render: PixelArray, images: list[PlacedImage], label: str) -> Iterator[Page]:
    """Yield the images of one page. The first also carries the rest of the page's content."""
    regions = [_rasterize_footprint(image) & ~image.covered for image in images]
    min_area = MAX_LOGO_AREA_FRACTION * max(map(np.count_nonzero, regions), default=0)
    remainder, main_images, logos = render.copy(), [], []
    for image, region in zip(images, regions, strict=True):
        if (label or images[1:]) and is_blank(image.isolated_render):
            continue
        if np.count_nonzero(region) > min_area:
            main_images.append(image)
            cv2.copyTo(np.full_like(render, 255), region.view(np.uint8), remainder)
        else:
            logos.append(image)
    renders = [] if is_blank(remainder) else [_crop_to_content(remainder)]
    if renders and not main_images:
        raise UnusablePhotoError(
            "unreadable", "The PDF page shows no scanned image. Send a scan or a photo."
        )
    surroundings = *renders, *(logo.decode_bitmap() for logo in logos)
    prefix = f"{label}, image" if label else "Image"
    for number, image in enumerate(main_images, 1):
        image_label = f"{prefix} {number} of {len(main_images)}" if main_images[1:] else label
        yield read_page(image_label, _extract_photo, image, surroundings if number == 1 else ())


def _extract_photo(image: PlacedImage, surroundings: tuple[PixelArray, ...]) -> Photo:
    """Decode the visible part of `image`, in the orientation of the page."""
    side_lengths = np.linalg.norm(image.transform[:, :2], axis=0)
    grid_width, grid_height = (side_lengths / COMPARISON_CELL_PIXELS).clip(max=1024).astype(int)
    grid_size = int(grid_width), int(grid_height)
    shown = _sample_render(image.isolated_render, image.transform, grid_size, 255)
    covered = _sample_render(255 * image.covered.view(np.uint8), image.transform, grid_size, 0)
    photo, mismatch = _decode_as_shown(image, shown)
    hidden = mismatch | (covered > 127)
    # A clipped part shows the white page. Any other difference is a picture drawn by a soft mask.
    is_altered = mismatch & (shown < WHITE_LEVEL).any(axis=2)
    if cv2.erode(is_altered.view(np.uint8), np.ones((3, 3))).mean() > MAX_ALTERED_FRACTION:
        raise UnusablePhotoError(
            "unreadable",
            "The PDF page shows its image through a transparency mask. Send the original photo.",
        )

    validate_pixel_aspect_ratio(*photo.pixels.shape[1::-1] / side_lengths)
    if mismatch.any():
        photo, hidden = _crop_hidden_margins(photo, hidden, shown, mismatch)
    photo = replace(photo, hidden=hidden if hidden.any() else None, surroundings=surroundings)
    axes = (image.transform[:, :2] / side_lengths).T.ravel()
    return apply_orientation(photo, _EXIF_ORIENTATIONS[max(_EXIF_ORIENTATIONS, key=axes.dot)])


def _decode_as_shown(image: PlacedImage, shown: PixelArray) -> tuple[Photo, BoolArray]:
    """Decode `image`, and find the cells at which `shown` differs: it is clipped or masked there.

    A JPEG is decoded as the same file outside a PDF would be, unless the PDF changes its colours by
    more than a colour profile does.
    """
    grid_size = shown.shape[1], shown.shape[0]
    # A PDF viewer ignores the JPEG's EXIF orientation.
    photo = decode_jpeg(image.jpeg, orientation=1) if image.jpeg else None
    if photo and not (mismatch := _find_mismatch(_resize(photo.pixels, grid_size), shown)).any():
        return photo, mismatch
    bitmap = image.decode_bitmap()
    expected = _resize(bitmap, grid_size)
    mismatch = _find_mismatch(expected, shown)
    if not (photo and image.jpeg):
        return Photo(bitmap), mismatch
    if _has_similar_colours(_resize(photo.pixels, grid_size), expected):
        return photo, mismatch
    # JPEG files store CMYK inverted. In a PDF, the image's Decode array sets the polarity.
    photo = decode_jpeg(image.jpeg, orientation=1, invert_cmyk=True)
    if _has_similar_colours(_resize(photo.pixels, grid_size), expected):
        return photo, mismatch
    return replace(photo, pixels=bitmap), mismatch


def _find_mismatch(expected: PixelArray, shown: PixelArray) -> BoolArray:
    """Compare each cell with a 3x3 neighbourhood, because the renderer rounds positions."""
    blurred_expected, blurred_shown = (cv2.blur(cells, (3, 3)) for cells in (expected, shown))
    lower, upper = (
        np.asarray(morph(blurred_expected, np.ones((3, 3), np.uint8)), np.int16)
        for morph in (cv2.erode, cv2.dilate)
    )
    is_outside = np.maximum(lower - blurred_shown, blurred_shown - upper) > COLOUR_TOLERANCE
    # The outermost cells blend with the page.
    return np.pad(np.asarray(is_outside.any(axis=2))[2:-2, 2:-2], 2, "edge")


def _has_similar_colours(first: PixelArray, second: PixelArray) -> bool:
    values = np.stack([first.ravel(), second.ravel()]).astype(np.float64)
    (first_variance, covariance), (_, second_variance) = np.cov(values)
    return bool(
        np.abs(values[0] - values[1]).mean() <= MAX_PROFILE_SHIFT
        and covariance >= MIN_PROFILE_CORRELATION * np.sqrt(first_variance * second_variance)
    )


def _crop_hidden_margins(
    photo: Photo, hidden: BoolArray, shown: PixelArray, mismatch: BoolArray
) -> tuple[Photo, BoolArray]:
    """Remove the margins that the crop box or a clipping path hides, from `photo` and `hidden`."""
    left, top, column_count, row_count = cv2.boundingRect(
        (shown < WHITE_LEVEL).any(axis=2).view(np.uint8)
    )
    if min(column_count, row_count) < 3 * _JPEG_BLOCK_PIXELS:
        return photo, hidden
    cell_window, pixel_window = [], []
    for axis, (first, count) in enumerate([(top, row_count), (left, column_count)]):
        cell_count, has_mismatch = hidden.shape[axis], mismatch.any(axis=1 - axis)
        min_margin = MIN_CROPPED_FRACTION * cell_count
        # The cell at the boundary is only partly visible, so it is cropped too.
        start = first + 1 if has_mismatch[:first].sum() > min_margin else 0
        end = first + count
        end = end - 1 if has_mismatch[end:].sum() > min_margin else cell_count
        scale = photo.pixels.shape[axis] / cell_count
        pixel_start = int(np.ceil(start * scale / _JPEG_BLOCK_PIXELS)) * _JPEG_BLOCK_PIXELS
        cell_window.append(slice(start, end))
        pixel_window.append(slice(pixel_start, round(end * scale)))
    pixels = np.ascontiguousarray(photo.pixels[tuple(pixel_window)])
    if not pixels.size:
        return photo, hidden
    # The blur in `_find_mismatch` extends a hidden margin into the outermost remaining cells.
    return replace(photo, pixels=pixels), np.pad(hidden[tuple(cell_window)][1:-1, 1:-1], 1, "edge")


def _sample_render(
    render: PixelArray, transform: FloatArray, grid_size: tuple[int, int], fill_value: int
) -> PixelArray:
    """Resample the part of `render` that an image occupies to `grid_size` cells of that image."""
    width, height = (COMPARISON_CELL_PIXELS * side for side in grid_size)
    linear = transform[:, :2] / (width, height)
    # The half-pixel shifts convert between corner-based coordinates and OpenCV's pixel centers.
    offset = transform[:, 2] + linear.sum(axis=1) / 2 - 0.5
    warped = cv2.warpAffine(
        render,
        np.column_stack([linear, offset]),
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=(fill_value,) * 3,
    )
    return _resize(np.asarray(warped, np.uint8), grid_size)


def _resize(pixels: PixelArray, size: tuple[int, int]) -> PixelArray:
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)


def _rasterize_footprint(image: PlacedImage) -> BoolArray:
    """Return the render's pixels that `image` occupies, including its anti-aliased edge."""
    corners = UNIT_SQUARE @ image.transform[:, :2].T + image.transform[:, 2]
    footprint = np.zeros(image.covered.shape, np.uint8)
    cv2.fillConvexPoly(footprint, corners.round().astype(np.int32), (1,))
    return np.asarray(cv2.dilate(footprint, np.ones((3, 3), np.uint8))).view(bool)


def _crop_to_content(render: PixelArray) -> PixelArray:
    """Crop `render` to its content plus a margin, and enlarge that to the size of a page."""
    left, top, width, height = cv2.boundingRect((render < 255).any(axis=2).view(np.uint8))
    margin = max(width, height) // 8 + 1
    content = render[top : top + height, left : left + width]
    content = np.pad(content, [(margin, margin), (margin, margin), (0, 0)], constant_values=255)
    scale = max(render.shape) / max(content.shape)
    return np.asarray(cv2.resize(content, None, fx=scale, fy=scale), np.uint8)
