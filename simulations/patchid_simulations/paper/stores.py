"""Prepares the feature stores and patch counts for the tables. Both are cached on disk."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from patchid_client.datasets.deduplication import compute_photo_keys
from patchid_client.datasets.entries import ManifestEntry, SkippedFile
from patchid_client.datasets.inputs import PhotoOptions, read_input
from patchid_client.feature_store.reader import Store
from patchid_client.imaging.card_crop import DetectionCache
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.patches import select_patch_positions
from patchid_client.preprocessing.pipeline import Pipeline
from patchid_client.preprocessing.prepare import ANONYMIZER_VERSION, prepare_store
from patchid_common.config.recipe import Anonymization, Recipe, RecipeOptions
from patchid_common.config.settings import define_option
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import write_atomically

FULL_ID = "Full ID"
"""The paper's label for resizing the whole card to the backbone's input, instead of patches."""
PATCH_SIZES = ("128", "64", "32")


class PaperSettings(PhotoOptions):
    """The options of `patchid paper`."""

    input: Path
    out: Path = define_option(
        Path("runs/paper"), "DIR", "output directory for the tables and the cached feature stores"
    )
    cross: Path | None = define_option(
        None, "INPUT", "second dataset, whose attacks are used for Table 4"
    )
    max_patches: PositiveInt | None = define_option(
        None, "N", "maximum number of patches per photo (default: no limit)"
    )
    whole_image: bool = define_option(False, None, "skip card detection in INPUT")
    not_ids: bool = define_option(
        False, None, "neither input shows whole IDs: skip card detection and anonymization"
    )
    patch_sizes: str = define_option(
        ",".join(PATCH_SIZES),
        "LIST",
        "comma-separated patch sizes for Table 2, in pixels",
        pattern=r"^(128|64|32)(,(128|64|32))*$",
    )
    folds: int = define_option(
        1, "K", "number of cross-validation folds; 1 uses the paper's split", ge=1, le=20
    )
    seed: NonNegativeInt = define_option(0, "S", "random seed of the split")


class Trial(NamedTuple):
    """One feature configuration of the tables. `patch_size` is in `PATCH_SIZES` or is `FULL_ID`."""

    backbone: str
    patch_size: str
    anonymization: Anonymization


class StoreCache:
    """Prepares one feature store per trial under `settings.out`, so that a rerun resumes."""

    def __init__(self, settings: PaperSettings) -> None:
        self._settings = settings
        self._detection_cache: DetectionCache = {}
        self._stores: dict[Path, Store] = {}
        self._reported_files: set[SkippedFile] = set()

    def get_store(self, trial: Trial, *, cross_database: bool = False) -> Store:
        """Return the store of the main input, or of `--cross`, and prepare it on first use."""
        settings = self._settings
        name = f"{'cross-' if cross_database else ''}{'-'.join(trial)}".lower().replace(" ", "-")
        directory = settings.out / "stores" / name
        if directory not in self._stores:
            logger.info(f"Extracting features: {name}")
            result = prepare_store(
                settings.cross if cross_database and settings.cross else settings.input,
                directory,
                self._create_recipe(trial, settings.max_patches, cross_database=cross_database),
                settings.model_copy(
                    update={"distinct_cardholders": True} if cross_database else {}
                ),
                detection_cache=None if cross_database else self._detection_cache,
            )
            for skipped in result.skipped:
                if skipped not in self._reported_files:
                    logger.warning(f"Skipped {skipped.name}: {skipped.reason}")
                    self._reported_files.add(skipped)
            self._stores[directory] = Store(directory)
        return self._stores[directory]

    def count_patches(self, anonymization: Anonymization) -> Counter[str]:
        """Count the patches of each size, ignoring `--max-patches`. `FULL_ID` counts photos."""
        settings = self._settings
        entries, _ = compute_photo_keys(read_input(settings.input)[0])
        recipes = {
            size: self._create_recipe(Trial("dinov2", size, anonymization), max_patches=None)
            for size in (FULL_ID, *PATCH_SIZES)
        }
        file_name = f"counts-{anonymization}-{recipes[FULL_ID].cropping}-{ANONYMIZER_VERSION}.json"
        cache_path = settings.out / "stores" / file_name
        counts_by_key = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
        new_entries = {key: entry for key, entry in entries.items() if key not in counts_by_key}
        if new_entries:
            pipeline = Pipeline(recipes[FULL_ID], settings, len(new_entries), self._detection_cache)

            def count_photo_patches(entry: ManifestEntry) -> dict[str, int]:
                _, crop = pipeline.mask_photo(entry)
                counts = {}
                for size, recipe in recipes.items():
                    with suppress(UnusablePhotoError):
                        counts[size] = len(select_patch_positions(crop, recipe))
                return counts

            results = pipeline.map_entries(
                count_photo_patches,
                list(new_entries.values()),
                f"Counting patches (anonymization: {anonymization})",
            )
            for key, result in zip(new_entries, results, strict=True):
                counts_by_key[key] = {} if isinstance(result, UnusablePhotoError) else result
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cache_path, json.dumps(counts_by_key).encode())
        return sum((Counter(counts_by_key[key]) for key in entries), Counter[str]())

    def _create_recipe(
        self, trial: Trial, max_patches: int | None, *, cross_database: bool = False
    ) -> Recipe:
        settings = self._settings
        recipe = RecipeOptions(
            recipe="paper",
            backbone=trial.backbone,
            anonymization=trial.anonymization,
            max_patches=max_patches,
            whole_image=settings.not_ids or (settings.whole_image and not cross_database),
        ).resolve()
        if trial.patch_size == FULL_ID:
            return recipe.model_copy(update={"placement": "whole", "patch_size": recipe.input_size})
        return recipe.model_copy(update={"patch_size": int(trial.patch_size)})


def require_photo_input(source: Path) -> None:
    """Reject an input of pre-extracted patches, whose size and anonymization cannot be varied."""
    entries, _ = read_input(source)
    if any(entry.path.is_dir() for entry in entries):
        raise PatchIDError(
            f"{source} lists patch directories, but `patchid paper` requires photos to vary the "
            "patch size and anonymization. To train on patches, use "
            "`patchid prepare --recipe paper`.",
            code="photos-required",
        )
