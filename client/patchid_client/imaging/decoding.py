"""Reads a file in any supported format as the photos that a viewer shows."""

import io
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import pillow_heif
from PIL import Image

from patchid_client.datasets.entries import PHOTO_FORMATS
from patchid_client.imaging.errors import UnusablePhotoError, create_not_an_id_error
from patchid_client.imaging.pages import Page, read_frames
from patchid_client.imaging.pdf import PDF_HEADER_BYTES, has_pdf_signature, read_pdf_pages
from patchid_client.imaging.pdf_rendering import is_valid_pdf
from patchid_client.imaging.raster import (
    JPEG_SIGNATURE,
    MAX_PIXELS,
    Photo,
    decode_jpeg,
    has_jpeg_end_marker,
    translate_decoder_errors,
)

type PhotoSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image

pillow_heif.register_heif_opener()
Image.init()


class _PixelLimitOverride:
    """Raises Pillow's pixel limit to `MAX_PIXELS` while any thread is decoding.

    The limit is process-wide and Pillow's decoders enforce it themselves, so the override is
    reference-counted: the last thread to exit restores the host application's value.
    """

    def __init__(self) -> None:
        self._lock, self._reader_count = threading.Lock(), 0
        self._host_limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._host_limit = Image.MAX_IMAGE_PIXELS
                if self._host_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._host_limit, MAX_PIXELS)
            self._reader_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                Image.MAX_IMAGE_PIXELS = self._host_limit


_PIXEL_LIMIT_OVERRIDE = _PixelLimitOverride()


def read_pages(source: PhotoSource) -> Generator[Page]:
    """Lazily decode each image that `source` shows, and yield at least one page.

    If the file is corrupt, in an unsupported format or too large, the last page holds that error.

    Raises:
        TypeError: If `source` is not a path, bytes or a Pillow image.
    """
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise TypeError(
            f"The photo must be a path, bytes or a Pillow image, not {type(source).__name__}."
        )
    try:
        with translate_decoder_errors(), _PIXEL_LIMIT_OVERRIDE:
            is_empty = True
            for page in _read_source(source):
                is_empty = False
                yield page
            if is_empty:
                raise create_not_an_id_error()
    except UnusablePhotoError as error:
        yield Page("", error)


def read_photo(source: PhotoSource) -> Photo:
    """Decode the only image that `source` shows. Blank pages and previews do not count.

    Raises:
        TypeError: If `source` is not a path, bytes or a Pillow image.
        UnusablePhotoError: If the file is corrupt, in an unsupported format or too large, or if it
            has several pages, because a label or a mask would then apply to only one of them.
    """
    with closing(read_pages(source)) as pages:
        photo = next(pages).get_photo()
        if other_page := next((page for page in pages if not page.is_stereo_view), None):
            if not other_page.label:
                other_page.get_photo()
            raise UnusablePhotoError(
                "several-cards",
                f"The file has several pages or images ({other_page.label.lower()} is not blank), "
                "but one photo is expected. Save the front of the ID as a separate file.",
            )
        return photo


def has_image_signature(content: bytes) -> bool:
    """Check for the magic bytes of an image or a PDF, whether or not it can be decoded."""
    return has_pdf_signature(content) or _has_raster_signature(content)


def encode_png(image: Image.Image) -> bytes:
    """Encode an image as a PNG, at the fastest compression level."""
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def _has_raster_signature(content: bytes) -> bool:
    plugins = (
        Image.OPEN[name] for name in (*PHOTO_FORMATS, "GIF", "JPEG2000") if name in Image.OPEN
    )
    return any(accept_prefix and accept_prefix(content[:16]) for _, accept_prefix in plugins)


def _read_source(source: PhotoSource) -> Iterator[Page]:
    if isinstance(source, Image.Image):
        yield from read_frames(source)
        return
    is_path = isinstance(source, str | os.PathLike)
    with Path(source).open("rb") if is_path else io.BytesIO(source) as file:  # type: ignore[arg-type]
        header = file.read(PDF_HEADER_BYTES)
        file.seek(0)
        if has_pdf_signature(header) and not _has_raster_signature(header):
            yield from read_pdf_pages(file.read())
            return
        if has_pdf_signature(header) and is_valid_pdf(file.read()):
            raise UnusablePhotoError(
                "unreadable",
                "The file is both an image and a PDF, so viewers may show different content. "
                "Send the original photo.",
            )
        file.seek(0)
        if header.startswith(JPEG_SIGNATURE) and not has_jpeg_end_marker(content := file.read()):
            yield Page("", decode_jpeg(content))
            return
        file.seek(0)
        # Only allow-listed decoders are used, because some of Pillow's run external programs.
        formats = [name for name in PHOTO_FORMATS if name in Image.OPEN]
        yield from read_frames(Image.open(file, formats=formats))
