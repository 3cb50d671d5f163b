"""`patchid export`: write anonymized patches in the format of the paper's published data set."""

import os
import re
import secrets
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from patchid_client.datasets.deduplication import compute_photo_keys, deduplicate_photos
from patchid_client.datasets.entries import Labels, ManifestEntry, SkippedFile
from patchid_client.datasets.inputs import PhotoOptions, create_no_usable_photos_error, read_input
from patchid_client.datasets.manifest import write_manifest
from patchid_client.datasets.zones import apply_zones
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.raster import SYNTHETIC_MARK
from patchid_client.preprocessing.pipeline import Pipeline
from patchid_common.config.recipe import Recipe
from patchid_common.errors import PatchIDError
from patchid_common.io.files import require_empty_directory

# Every file gets this timestamp (2000-01-01), because real ones would reveal the photos' order.
_FILE_TIMESTAMP_SECONDS = 946_684_800
_GENERIC_SPECIES_PATTERN = re.compile(
    r"(?:print(?:ed)?|screen|replay|copy|colou?r|gr[ae]y|glossy|matte|paper|laminated|pvc|plastic"
    r"|inkjet|laser|phone|tablet|laptop|monitor|composite|synthetic|unspecified|[ _-])*"
)
_SYSTEM_RANDOM = secrets.SystemRandom()


def export_patches(
    input_path: Path, output_directory: Path, recipe: Recipe, options: PhotoOptions
) -> tuple[int, list[SkippedFile]]:
    """Write shuffled patches and a pseudonymized manifest. The directory is created atomically.

    Returns:
        The number of exported photos, and the skipped files.

    Raises:
        PatchIDError: If anonymization is disabled, `output_directory` is not empty, or no photo is
            usable.
    """
    if recipe.anonymization == "none":
        raise PatchIDError(
            "Patches cannot be exported with --anonymization none. Use full or pseudo.",
            code="anonymization-disabled",
        )
    require_empty_directory(output_directory)
    listed_entries, skipped = read_input(input_path)
    entries_by_key, unreadable_files = compute_photo_keys(
        apply_zones(listed_entries, options.zones)
    )
    skipped += unreadable_files
    entries = list(entries_by_key.values())
    _SYSTEM_RANDOM.shuffle(entries)
    pipeline = Pipeline(recipe, options, len(entries))

    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=output_directory.parent, prefix=".partial-"
    ) as temporary_directory:
        staging_directory = Path(temporary_directory, "export")
        write_patches = partial(_write_patches, pipeline, staging_directory)
        results = pipeline.map_entries(write_patches, entries, "Exporting")
        written_photos = []
        for entry, result in zip(entries, results, strict=True):
            if isinstance(result, UnusablePhotoError):
                skipped.append(SkippedFile(entry.name, str(result)))
            else:
                written_photos.append(result)
        entries_by_digest, duplicates = deduplicate_photos(written_photos)
        skipped += duplicates
        for digest, entry in written_photos:
            if entry is not entries_by_digest[digest]:
                shutil.rmtree(staging_directory / entry.path)
        if not entries_by_digest:
            raise create_no_usable_photos_error(input_path, skipped)
        write_manifest(
            staging_directory / "manifest.csv", _pseudonymize_entries(entries_by_digest.values())
        )
        for path in (*staging_directory.rglob("*"), staging_directory):
            os.utime(path, (_FILE_TIMESTAMP_SECONDS, _FILE_TIMESTAMP_SECONDS))
        staging_directory.replace(output_directory)
    return len(entries_by_digest), sorted(skipped, key=lambda file: (file.name, file.reason))


def _write_patches(
    pipeline: Pipeline, staging_directory: Path, entry: ManifestEntry
) -> tuple[str, ManifestEntry]:
    """Write a photo's patches in random order and under random names.

    Returns:
        The photo's pixel digest, and its entry with the relative path of the patch directory.
    """
    patch_set = pipeline.create_patch_set(*pipeline.mask_photo(entry))
    png_info = PngInfo()
    if patch_set.metadata.synthetic:
        png_info.add_text("comment", SYNTHETIC_MARK)
    relative_path = Path(f"photo-{secrets.token_hex(8)}")
    patch_directory = staging_directory / relative_path
    patch_directory.mkdir(parents=True)
    patch_count = len(patch_set.patches)
    for index in _SYSTEM_RANDOM.sample(range(patch_count), patch_count):
        patch_path = patch_directory / f"{secrets.token_hex(8)}.png"
        Image.fromarray(patch_set.patches[index]).save(patch_path, pnginfo=png_info)
    return patch_set.metadata.digest, replace(entry, path=relative_path)


def _pseudonymize_entries(entries: Iterable[ManifestEntry]) -> list[ManifestEntry]:
    """Keep the class and split, drop the site and layout, and pseudonymize possible names."""
    pseudonyms = defaultdict[tuple[str, str], str](lambda: secrets.token_hex(8))

    def pseudonymize_entry(entry: ManifestEntry) -> ManifestEntry:
        species, cardholder = entry.labels.species, entry.labels.cardholder
        # A species is often a directory name, and some labs name directories after people.
        if not _GENERIC_SPECIES_PATTERN.fullmatch(species):
            species = f"species-{pseudonyms['species', species]}"
        cardholder = cardholder and f"holder-{pseudonyms['cardholder', cardholder]}"
        return replace(entry, labels=Labels(species, cardholder, split=entry.labels.split))

    return sorted(map(pseudonymize_entry, entries), key=lambda entry: entry.path)
