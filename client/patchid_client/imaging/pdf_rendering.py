"""Renders a PDF page as a viewer does, and each of its images in isolation."""

import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from ctypes import c_int
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pypdfium2
from pypdfium2 import raw as pdfium

from patchid_client.datasets.entries import PHOTO_SUFFIXES
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.raster import MAX_PIXELS, create_pixel_limit_error, validate_size
from patchid_common.arrays import BoolArray, FloatArray, PixelArray

RENDER_SIDE_PIXELS = 1280
"""The longer side of a rendered page."""
RENDER_TIMEOUT_SECONDS = 30
"""The limit for all renders of one page."""
MAX_IMAGES_PER_PAGE = 16
"""Each image costs two renders. Only this many, the largest, are rendered in isolation."""
MIN_IMAGE_SIDE_PIXELS = 48
"""An image that is rendered smaller than this is not extracted."""

_PDFIUM_LOCK = threading.RLock()  # PDFium is not thread-safe, even across documents.


@dataclass(frozen=True)
class PlacedImage:
    """An image that contributes to the appearance of its page.

    Attributes:
        handle: PDFium's object, which is valid while the page is open.
        jpeg: The image's encoded data, if it is a JPEG.
        transform: The 2x3 affine map from the unit square, with its origin at the image's first
            pixel, to the render's pixels.
        isolated_render: The page with nothing but this image.
        covered: The pixels at which the page differs from `isolated_render`.
    """

    handle: pypdfium2.PdfImage
    jpeg: bytes | None
    transform: FloatArray
    isolated_render: PixelArray
    covered: BoolArray

    def decode_bitmap(self) -> PixelArray:
        """Decode the image with PDFium, which applies its colour space but not its mask."""
        with _PDFIUM_LOCK:
            return np.array(self.handle.get_bitmap().to_pil().convert("RGB"))


class PdfRenderer:
    """An open PDF. Instances can be used in different threads.

    Raises:
        pypdfium2.PdfiumError: If the PDF is corrupt or requires a password.
        UnusablePhotoError: If a viewer may show images that are not on the pages.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        with _PDFIUM_LOCK, ExitStack() as stack:
            self._document = stack.enter_context(closing(pypdfium2.PdfDocument(content)))
            self.page_count = len(self._document)
            _require_no_external_content(self._document)
            stack.pop_all()

    def close(self) -> None:
        with _PDFIUM_LOCK:
            self._document.close()

    @contextmanager
    def render_page(self, page_index: int) -> Iterator[tuple[PixelArray, list[PlacedImage]]]:
        """Yield the page's render, with its annotations, and the images that are visible in it."""
        stack = ExitStack()
        try:
            with _PDFIUM_LOCK:
                page = flat_page = stack.enter_context(closing(self._document[page_index]))
                if pdfium.FPDFPage_GetAnnotCount(page):
                    # Flattening turns the images of stamps and form fields into page objects.
                    copy = stack.enter_context(closing(pypdfium2.PdfDocument(self._content)))
                    with closing(copy[page_index]) as copied_page:
                        pdfium.FPDFPage_Flatten(copied_page, pdfium.FLAT_NORMALDISPLAY)
                    flat_page = copy[page_index]
                result = _render_layers(page, flat_page)
            yield result
        finally:
            with _PDFIUM_LOCK:
                stack.close()


def is_valid_pdf(content: bytes) -> bool:
    try:
        PdfRenderer(content).close()
    except pypdfium2.PdfiumError:
        return False
    return True


def _require_no_external_content(document: pypdfium2.PdfDocument) -> None:
    names = (document.get_attachment(i).get_name() for i in range(document.count_attachments()))
    has_attached_photo = any(PurePath(name).suffix.casefold() in PHOTO_SUFFIXES for name in names)
    if has_attached_photo or document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
        cause = "has an attached image or PDF" if has_attached_photo else "is a dynamic XFA form"
        raise UnusablePhotoError(
            "unreadable", f"The PDF {cause}, which cannot be assessed. Send the original photo."
        )


def _render_layers(
    page: pypdfium2.PdfPage, flat_page: pypdfium2.PdfPage
) -> tuple[PixelArray, list[PlacedImage]]:
    objects = list(flat_page.get_objects())
    images = [item for item in objects if isinstance(item, pypdfium2.PdfImage)]
    for image in images:
        validate_size(image.get_px_size())
    if sum(math.prod(image.get_px_size()) for image in images) > MAX_PIXELS:
        raise create_pixel_limit_error()

    # With no other content to find, half the resolution suffices.
    is_plain_scan = len(objects) == 1 and flat_page is page
    scale = RENDER_SIDE_PIXELS / (2 if is_plain_scan else 1) / max(page.get_size())
    width, height = (max(round(side * scale), 1) for side in page.get_size())
    deadline = time.monotonic() + RENDER_TIMEOUT_SECONDS
    render = _render(page, (width, height), pdfium.FPDF_ANNOT, deadline)

    def render_without(hidden_objects: Collection[pypdfium2.PdfObject]) -> PixelArray:
        for item in objects:
            pdfium.FPDFPageObj_SetIsActive(item, item not in hidden_objects)
        return _render(flat_page, (width, height), 0, deadline)

    transforms = {image: _compute_transform(image, (width, height)) for image in images}
    images.sort(key=lambda image: -abs(np.linalg.det(transforms[image][:, :2])))
    placed_images = []
    # These stay hidden in later comparisons, so that one of two identical images remains.
    redundant_images: set[pypdfium2.PdfImage] = set()
    for image in images[:MAX_IMAGES_PER_PAGE]:
        if np.linalg.norm(transforms[image][:, :2], axis=0).min() < MIN_IMAGE_SIDE_PIXELS:
            continue
        isolated_render, covered = render, np.zeros((height, width), bool)
        if not is_plain_scan:
            isolated_render = render_without(set(objects) - set(_list_ancestry(image)))
            covered = (isolated_render != render).any(axis=2)
            changed = (render_without({image, *redundant_images}) != render).any(axis=2)
            if not changed[~covered].any():
                redundant_images.add(image)
                continue
        is_jpeg = image.get_filters(skip_simple=True) == ["DCTDecode"]
        jpeg = bytes(image.get_data(decode_simple=True)) if is_jpeg else None
        placed_images.append(PlacedImage(image, jpeg, transforms[image], isolated_render, covered))
    return render, placed_images


def _render(
    page: pypdfium2.PdfPage, size: tuple[int, int], flags: int, deadline: float
) -> PixelArray:
    """Render progressively, because `PdfPage.render` cannot be interrupted at `deadline`."""
    pause = pdfium.IFSDK_PAUSE(version=1)
    pause.NeedToPauseNow = type(pause.NeedToPauseNow)(lambda _: time.monotonic() > deadline)
    with closing(pypdfium2.PdfBitmap.new_native(*size, pdfium.FPDFBitmap_BGR)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        status = pdfium.FPDF_RenderPageBitmap_Start(bitmap, page, 0, 0, *size, 0, flags, pause)
        while status == pdfium.FPDF_RENDER_TOBECONTINUED and time.monotonic() < deadline:
            status = pdfium.FPDF_RenderPage_Continue(page, pause)
        pdfium.FPDF_RenderPage_Close(page)
        if status != pdfium.FPDF_RENDER_DONE or time.monotonic() > deadline:
            raise UnusablePhotoError(
                "too-large",
                f"The page cannot be rendered within {RENDER_TIMEOUT_SECONDS} s. "
                "Send the original photo.",
            )
        return np.array(bitmap.to_pil())


def _list_ancestry(page_object: pypdfium2.PdfObject) -> list[pypdfium2.PdfObject]:
    """List the object and the form XObjects that contain it, innermost first."""
    container = page_object.container
    return [page_object, *(_list_ancestry(container) if container else [])]


def _compute_transform(image: pypdfium2.PdfImage, render_size: tuple[int, int]) -> FloatArray:
    """Compute `PlacedImage.transform`, which includes the page's crop box and rotation."""
    subpixel_count = 64  # PDFium returns integer coordinates.
    device_box = 0, 0, *(subpixel_count * side for side in render_size)

    def map_to_render(point: tuple[float, float]) -> FloatArray:
        for item in _list_ancestry(image):
            point = item.get_matrix().on_point(*point)
        x, y = c_int(), c_int()
        pdfium.FPDF_PageToDevice(image.page, *device_box, 0, *point, x, y)
        return np.array([x.value, y.value]) / subpixel_count

    # The y axis of image space points up.
    origin, top_right, bottom_left = map(map_to_render, [(0, 1), (1, 1), (0, 0)])
    return np.column_stack([top_right - origin, bottom_left - origin, origin])
