"""Reads a command's INPUT argument: a manifest, a directory with a known layout, or one photo."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import model_validator

from patchid_client.datasets.entries import (
    PHOTO_SUFFIXES,
    ManifestEntry,
    SkippedFile,
    create_unlabelled_entry,
)
from patchid_client.datasets.layouts import list_photos, read_class_layout, read_dlc_layout
from patchid_client.datasets.manifest import read_manifest
from patchid_common.config.labels import MAX_SPECIES
from patchid_common.config.settings import Settings, define_option
from patchid_common.errors import PatchIDError
from patchid_common.io.tables import TABLE_SUFFIXES, has_columns

_MANIFEST_NAMES = {f"manifest{suffix}" for suffix in TABLE_SUFFIXES}
_INPUT_HINT = (
    "Specify a manifest, a DLC-2021 directory, or a directory with real/ and fake/<species>/."
)


class PhotoOptions(Settings):
    """The options of every command that reads photos. They are not part of a recipe."""

    zones: Path | None = define_option(None, "ZONES.csv", "additional fixed card areas to mask")
    weights: Path | None = define_option(
        None, "DIR", "load weights from DIR and download none (default: $PATCHID_WEIGHTS)"
    )
    device: str = define_option(
        "auto", "D", "auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:\d+)?)$"
    )
    ray: str | None = define_option(None, "ADDRESS", "distribute the photos over this Ray cluster")
    distinct_cardholders: bool = define_option(
        False, None, "treat each photo without a cardholder id as a separate cardholder"
    )

    @model_validator(mode="after")
    def _reject_gpu_on_cluster(self) -> Self:
        if self.ray and self.device.startswith("cuda"):
            raise ValueError(
                f"--ray cannot be combined with --device {self.device}, because cluster workers "
                "use CPUs only"
            )
        return self


def read_input(
    source: Path, *, require_labels: bool = True
) -> tuple[list[ManifestEntry], list[SkippedFile]]:
    """List the photos of `source`, and the files that were skipped.

    Args:
        source: A manifest, a directory or a photo.
        require_labels: If false, a single photo and photos without labels are accepted.

    Raises:
        PatchIDError: If `source` is missing or invalid, or has more than `MAX_SPECIES` species.
    """
    if not source.exists():
        raise PatchIDError(f"{source} does not exist. {_INPUT_HINT}", code="input-not-found")
    read_source = _read_directory if source.is_dir() else _read_file
    entries, skipped = read_source(source, require_labels)
    species_count = len({entry.labels.species for entry in entries} - {""})
    if species_count > MAX_SPECIES:
        raise PatchIDError(
            f"{source} has {species_count} attack species (limit: {MAX_SPECIES}). Group the photos "
            "by attack type, such as print or screen.",
            code="too-many-species",
        )
    return entries, skipped


def rename_relative_to_common_root(
    entries: Sequence[ManifestEntry], *roots: Path
) -> list[ManifestEntry]:
    """Name each entry by its path relative to the common ancestor of all entries and `roots`."""
    # Unlike `Path.resolve`, `abspath` removes ".." without following symbolic links.
    paths = [Path(os.path.abspath(entry.path)) for entry in entries]  # noqa: PTH100
    root = os.path.commonpath([*map(os.path.abspath, roots), *(path.parent for path in paths)])
    names = (path.relative_to(root).as_posix() for path in paths)
    return [replace(entry, name=name) for entry, name in zip(entries, names, strict=True)]


def assign_png_names(entries: Sequence[ManifestEntry]) -> list[str]:
    """Give each entry a unique `.png` name. On a collision, the original suffix is retained too."""
    preferred_names = [str(PurePosixPath(entry.name).with_suffix(".png")) for entry in entries]
    # The comparison is case-insensitive, like the file systems of macOS and Windows.
    reserved_names = {name.casefold() for name in preferred_names}
    names, used_names = [], set()
    for entry, name in zip(entries, preferred_names, strict=True):
        if name.casefold() in used_names:
            name = f"{entry.name}.png"
            while name.casefold() in used_names or name.casefold() in reserved_names:
                name += ".png"
        used_names.add(name.casefold())
        names.append(name)
    return names


def create_no_usable_photos_error(source: Path, skipped: Sequence[SkippedFile]) -> PatchIDError:
    """Create the error for an input whose files were all skipped. It quotes the last reason."""
    return PatchIDError(
        f"{source} has no usable photos ({len(skipped)} skipped). "
        f"{skipped[-1].name}: {skipped[-1].reason}",
        code="no-usable-photos",
    )


def _read_file(path: Path, require_labels: bool) -> tuple[list[ManifestEntry], list[SkippedFile]]:
    suffix = path.suffix.casefold()
    if suffix in PHOTO_SUFFIXES and require_labels:
        raise PatchIDError(
            f"{path} is a single photo without a label. {_INPUT_HINT}", code="input-unlabelled"
        )
    # An uploaded photo may have lost its suffix, so an unknown suffix requires a content check.
    if (
        require_labels
        or suffix in TABLE_SUFFIXES
        or (suffix not in PHOTO_SUFFIXES and has_columns(path, ["path"]))
    ):
        return read_manifest(path, require_labels=require_labels), []
    return [create_unlabelled_entry(str(path), path)], []


def _read_directory(
    directory: Path, require_labels: bool
) -> tuple[list[ManifestEntry], list[SkippedFile]]:
    manifests = sorted(
        path
        for path in directory.iterdir()
        if path.name.casefold() in _MANIFEST_NAMES and path.is_file()
    )
    if len(manifests) > 1:
        raise PatchIDError(
            f"{directory} contains both {manifests[0].name} and {manifests[1].name}. Specify one "
            "as the input.",
            code="ambiguous-manifest",
        )
    entries = read_manifest(manifests[0], require_labels=require_labels) if manifests else []
    if entries and require_labels:
        return entries, []
    photo_paths, skipped = list_photos(directory)
    entries = (
        entries
        or read_class_layout(directory, photo_paths)
        or read_dlc_layout(directory, photo_paths)
    )
    # A manifest row may refer to a photo, or to a directory of precomputed patches.
    listed_paths = {entry.path.resolve() for entry in entries}
    unlisted_entries = [
        create_unlabelled_entry(path.relative_to(directory).as_posix(), path)
        for path, resolved_path in zip(photo_paths, map(Path.resolve, photo_paths), strict=True)
        if listed_paths.isdisjoint([resolved_path, *resolved_path.parents])
    ]
    if not require_labels:
        return entries + unlisted_entries, skipped
    if not photo_paths:
        raise PatchIDError(f"{directory} contains no photos. {_INPUT_HINT}", code="input-empty")
    if not entries:
        raise PatchIDError(
            f"{directory} contains no labelled photos. {_INPUT_HINT}", code="input-unlabelled"
        )
    reason = "The photo has no label. Move it under real/ or fake/, or list it in a manifest."
    skipped += [SkippedFile(entry.name, reason, "missing-label") for entry in unlisted_entries]
    return entries, skipped
