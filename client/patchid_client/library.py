"""The client's public functions `load_store`, `prepare` and `score`. The CLI also uses them."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from patchid_client.backbones.recipes import resolve_recipe
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.feature_store.matching import UpdateMode
from patchid_client.feature_store.reader import Store, is_emptied_store, is_store, read_store_recipe
from patchid_client.feature_store.update import PrepareResult
from patchid_client.inference.batch import score_sources
from patchid_client.inference.site_defaults import read_site_zones, resolve_model_path
from patchid_client.node.policy import find_site_directory, resolve_store_directory
from patchid_client.node.runs import RunRegistry
from patchid_client.preprocessing.prepare import prepare_store
from patchid_common.config.recipe import Anonymization, Recipe, RecipeOptions
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.model.model_file import Model
from patchid_common.model.verdict import Result, VerdictClassifier
from patchid_common.protocol.federation_file import FEDERATION_FILE, FederationFile

PathLike = str | os.PathLike[str]


class PrepareOptions(TypedDict, total=False):
    """The options of `patchid prepare`, as keyword arguments."""

    recipe: Literal["fast", "paper"]
    anonymization: Anonymization
    whole_image: bool
    patch_size: Literal[32, 64, 128]
    max_patches: int | Literal["all"]
    backbone: str
    zones: PathLike
    weights: PathLike
    device: str
    ray: str
    distinct_cardholders: bool


def load_store(path: PathLike) -> Store:
    """Open a feature store.

    Args:
        path: A store directory, or a site directory.

    Raises:
        PatchIDError: If the store is missing, incomplete or corrupt.
    """
    return Store(resolve_store_directory(_expand_path(path)))


def prepare(
    input: PathLike,
    out: PathLike,
    *,
    add: bool = False,
    erase: bool = False,
    readmit: str | Collection[str] = (),
    **options: Unpack[PrepareOptions],
) -> Store:
    """Create or update a feature store from labelled photos. Skipped photos are logged.

    Args:
        input: A manifest, a DLC-2021 directory, or a directory with `real/` and `fake/<species>/`.
        out: A store directory, or a site directory.
        add: Append `input` as a new batch, and retain all stored photos.
        erase: Delete all stored photos that `input` omits, regardless of their number.
        readmit: The ids of erased cardholders to add again. Other erased ones are skipped.
        **options: The other options of `patchid prepare`, with `_` for `-`.

    Returns:
        The updated store.

    Raises:
        PatchIDError: If the input or an option is invalid, or too many photos would be erased.
        TypeError: If an option is unknown.
    """
    if unknown_options := options.keys() - PrepareOptions.__optional_keys__:
        raise TypeError(f"prepare() got unexpected options: {', '.join(sorted(unknown_options))}")
    if add and erase:
        raise PatchIDError(
            "add=True and erase=True are mutually exclusive. Pass only one.",
            code="conflicting-options",
        )
    mode: UpdateMode = "add" if add else "erase" if erase else "update"
    readmit = [readmit] if isinstance(readmit, str) else readmit
    result = update_store(
        _expand_path(input), _expand_path(out), mode, {**options, "readmit": readmit}
    )
    for file in result.skipped:
        logger.warning(f"Skipped {file.name}: {file.reason}")
    return load_store(out)


def update_store(
    source: Path, output_directory: Path, mode: UpdateMode, options: Mapping[str, Any]
) -> PrepareResult:
    """Run `prepare_store` on a store directory or a site directory.

    Args:
        source: A manifest, or a directory of labelled photos.
        output_directory: A store directory, or a site directory.
        mode: How to treat the stored photos that `source` omits.
        options: The values of `RecipeOptions` and `PhotoOptions`, and `readmit`. Other keys are
            ignored.
    """
    store_directory = resolve_store_directory(output_directory)
    recipe = _select_recipe(output_directory, store_directory, mode, options)
    if site_path := find_site_directory(output_directory):
        mode = "update-site" if mode == "update" else mode
        # The store can record how a model used a photo only while the photo has its old labels.
        with suppress(OSError):
            RunRegistry(site_path).record_models(store_directory)
    return prepare_store(
        source,
        store_directory,
        recipe,
        _parse_photo_options(options),
        mode=mode,
        readmit=options.get("readmit") or (),
        template_anchor=output_directory,
    )


def score(
    model: Model | PathLike,
    photos: Store | PathLike | Iterable[PathLike],
    *,
    max_bpcer: float | None = None,
    threshold: float | None = None,
    early: bool = False,
    split: Literal["train", "validation", "test"] | None = None,
    zones: PathLike | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    ray: str | None = None,
) -> list[tuple[str, Result]]:
    """Classify photos as bona fide or attack.

    Args:
        model: A model, a model file, a run directory or a site directory.
        photos: Photo files, directories and manifests, or a single store.
        max_bpcer: Select the threshold by this limit on the validation BPCER, as a fraction.
        threshold: Use this threshold instead of the model's. It excludes `max_bpcer`.
        early: Stop extracting a photo's features once its verdict is statistically certain.
        split: Score only this split of a store.
        zones: A table of additional fixed card areas to mask. For the path of a site or of one of
            its models, the default is the zones of its store.
        weights: Load the backbone weights from this directory, and download none.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        ray: The address of a Ray cluster over which to distribute the photos.

    Returns:
        The name and the result of each photo.

    Raises:
        PatchIDError: If the model or an option is invalid, or `photos` contains no photo.
    """
    classifier = VerdictClassifier.from_operating_point(
        model if isinstance(model, Model) else Model.load(resolve_model_path(model)),
        max_bpcer=max_bpcer,
        threshold=threshold,
        early=early,
    )
    paths = photos.directory if isinstance(photos, Store) else photos
    sources = [
        resolve_store_directory(_expand_path(path))
        for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    options = _parse_photo_options(
        {"zones": zones, "weights": weights, "device": device, "ray": ray}
    )
    site_zones = [] if zones or isinstance(model, Model) else read_site_zones(model)
    entries, results = score_sources(
        classifier, sources, options, site_zones=site_zones, split=split
    )
    return [(entry.name, result) for entry, result in zip(entries, results, strict=True)]


def _select_recipe(
    output_directory: Path, store_directory: Path, mode: UpdateMode, options: Mapping[str, Any]
) -> Recipe:
    """Resolve the recipe options. Without any, a site or an appended batch inherits the recipe."""
    recipe_options = RecipeOptions.from_options(
        {name: value for name, value in options.items() if value is not False}
    )
    try:
        existing_recipe = (
            read_store_recipe(store_directory)
            if is_emptied_store(store_directory)
            else Store(store_directory).recipe
        )
    except PatchIDError:
        # A complete input can repair an incomplete or corrupt store, but a batch cannot.
        if mode == "add" and is_store(store_directory):
            raise
        existing_recipe = None
    is_site = find_site_directory(output_directory) == output_directory
    if is_site:
        federation = FederationFile.load(output_directory / FEDERATION_FILE)
        existing_recipe = federation.recipe or existing_recipe
    if existing_recipe and not recipe_options.model_fields_set and (is_site or mode == "add"):
        return existing_recipe
    recipe = resolve_recipe(recipe_options, existing_recipe)
    if (
        is_site
        and existing_recipe
        and (differences := existing_recipe.describe_differences(recipe))
    ):
        raise PatchIDError(
            f"A site must use its federation's recipe ({differences}). Omit the recipe options.",
            code="site-recipe-mismatch",
        )
    return recipe


def _parse_photo_options(options: Mapping[str, Any]) -> PhotoOptions:
    paths = {
        name: _expand_path(options[name]) for name in ("zones", "weights") if options.get(name)
    }
    return PhotoOptions.from_options({**options, **paths})


def _expand_path(path: PathLike) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a file name such as `~1.jpg`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
