"""`patchid anonymize`: write masked photos, and HTML pages for their visual review.

The output directory mirrors the input. The pages contain masked images only.
"""

import base64
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from patchid_client.datasets.entries import ManifestEntry, SkippedFile
from patchid_client.datasets.inputs import (
    PhotoOptions,
    assign_png_names,
    create_no_usable_photos_error,
    read_input,
    rename_relative_to_common_root,
)
from patchid_client.datasets.zones import apply_zones
from patchid_client.imaging.decoding import encode_png
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.preprocessing.pipeline import Pipeline
from patchid_common.config.recipe import Recipe
from patchid_common.errors import PatchIDError
from patchid_common.io.files import claim_directory, write_atomically
from patchid_common.io.web import render_page
from patchid_common.model.metadata import get_utc_date

PHOTOS_PER_PAGE = 500
THUMBNAIL_SIZE_PIXELS = 480
OUTPUT_INDEX_FILE = ".patchid-results"
"""Lists the masked photos in the output directory, so that the next run can delete them."""


@dataclass(frozen=True)
class ReviewItem:
    """A photo on a review page.

    Attributes:
        name: The name of the input photo, which may differ from that of the masked photo.
        url: The relative URL of the masked photo.
        thumbnail_base64: A JPEG thumbnail of the masked card.
        masked_fraction: The fraction of the card that is masked.
        card_box: The card's left, top, width and height in the masked photo, in pixels.
        photo_width: The width of the masked photo, in pixels.
    """

    name: str
    url: str
    thumbnail_base64: str
    masked_fraction: float
    card_box: tuple[int, int, int, int]
    photo_width: int


def anonymize_photos(
    input_path: Path, output_directory: Path, recipe: Recipe, options: PhotoOptions
) -> tuple[int, list[SkippedFile]]:
    """Write a masked PNG of each photo, and the review pages.

    Returns:
        The number of masked photos, and the skipped files.

    Raises:
        PatchIDError: If anonymization is disabled, `output_directory` holds anything but an earlier
            output for `input_path`, or no photo is usable.
    """
    if recipe.anonymization == "none":
        raise PatchIDError(
            "--anonymization none disables masking. Use full or pseudo.",
            code="anonymization-disabled",
        )
    entries, skipped = _read_entries(input_path, output_directory)
    entries = apply_zones(entries, options.zones)
    output_names = dict(
        zip((entry.name for entry in entries), assign_png_names(entries), strict=True)
    )
    pipeline = Pipeline(recipe, options, len(entries))
    claim_directory(output_directory, f"anonymize {input_path.resolve()}")
    _reset_output_directory(output_directory, list(output_names.values()))

    def write_masked_photo(entry: ManifestEntry) -> ReviewItem:
        photo, crop = pipeline.mask_photo(entry)
        card_image = Image.fromarray(crop.apply_mask())
        canvas = Image.new("RGB", photo.pixels.shape[1::-1])
        canvas.paste(card_image, crop.origin)
        output_path = output_directory / output_names[entry.name]
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output_path, encode_png(canvas))
        return ReviewItem(
            name=entry.name,
            url=quote(os.fsencode(output_names[entry.name])),
            thumbnail_base64=_encode_thumbnail(card_image),
            masked_fraction=crop.masked_fraction,
            card_box=(*crop.origin, *card_image.size),
            photo_width=canvas.width,
        )

    items = []
    results = pipeline.map_entries(write_masked_photo, entries, "Anonymizing")
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UnusablePhotoError):
            skipped.append(SkippedFile(entry.name, str(result)))
        else:
            items.append(result)
    input_name = input_path.resolve().name
    _write_review_pages(output_directory, items, skipped, recipe.anonymization, input_name)
    if not items:
        raise create_no_usable_photos_error(input_path, skipped)
    return len(items), skipped


def _read_entries(
    input_path: Path, output_directory: Path
) -> tuple[list[ManifestEntry], list[SkippedFile]]:
    """List the input photos, excluding any earlier output that is nested in `input_path`."""
    entries, skipped = read_input(input_path, require_labels=False)
    resolved_output = output_directory.resolve()
    if input_path.resolve() in resolved_output.parents:
        entries = [
            entry for entry in entries if resolved_output not in entry.path.resolve().parents
        ]
    if not entries:
        raise PatchIDError(
            f"{input_path} contains no photos. Specify a directory of photos or a manifest.",
            code="no-photos",
        )
    root_directory = input_path if input_path.is_dir() else input_path.parent
    return rename_relative_to_common_root(entries, root_directory), skipped


def _reset_output_directory(output_directory: Path, output_names: list[str]) -> None:
    """Delete the previous output, and record `output_names` for the next run.

    Otherwise a stale file would remain for a photo that is now rejected, modified or deleted.
    """
    index_path = output_directory / OUTPUT_INDEX_FILE
    previous_names = json.loads(index_path.read_bytes()) if index_path.exists() else []
    previous_photos = [output_directory / name for name in previous_names]
    for path in (*previous_photos, *output_directory.glob("review*.html")):
        path.unlink(missing_ok=True)
    write_atomically(index_path, json.dumps(output_names).encode())


def _encode_thumbnail(image: Image.Image) -> str:
    thumbnail = image.copy()
    thumbnail.thumbnail((THUMBNAIL_SIZE_PIXELS, THUMBNAIL_SIZE_PIXELS))
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()


def _write_review_pages(
    output_directory: Path,
    items: Sequence[ReviewItem],
    skipped: Sequence[SkippedFile],
    anonymization_level: str,
    input_name: str,
) -> None:
    """Write the pages with the least masked photos first, where a missed mark is most likely."""
    items = sorted(items, key=lambda item: item.masked_fraction)
    offsets = range(0, max(len(items), 1), PHOTOS_PER_PAGE)
    page_names = [
        f"review-{index + 1}.html" if index else "review.html" for index in range(len(offsets))
    ]
    for page_name, offset in zip(page_names, offsets, strict=True):
        page = render_page(
            "patchid_client",
            "review.html",
            photos=items[offset : offset + PHOTOS_PER_PAGE],
            photo_count=len(items),
            skipped=skipped,
            anonymization_level=anonymization_level,
            input_name=input_name,
            date=get_utc_date(),
            page_names=page_names,
            current_page_name=page_name,
        )
        write_atomically(output_directory / page_name, page)
