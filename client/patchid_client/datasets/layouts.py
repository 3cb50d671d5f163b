"""Lists the photos in a directory tree, and derives their labels from its layout.

Two layouts are supported:

- Class directories: `real/` and `fake/<species>/`.
- DLC-2021: `clips/images/<type>/<NN>.<species code><SSSS>/<frame>.jpg`, with annotations.
"""

import json
import os
import re
from functools import cache
from pathlib import Path

from patchid_client.datasets.entries import (
    PHOTO_SUFFIXES,
    Corners,
    Labels,
    ManifestEntry,
    SkippedFile,
)
from patchid_common.config.labels import parse_label, parse_species
from patchid_common.errors import PatchIDError
from patchid_common.io.tables import TABLE_SUFFIXES

_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_SIDECAR_SUFFIXES = {".json", ".md", ".txt", ".html", *TABLE_SUFFIXES}

# DLC-2021 labels its laminated mock documents ("or") as bona fide. They are prints, so they count
# as attacks here.
_DLC_SPECIES = {"cc": "print-colour", "cg": "print-grey", "or": "print-glossy", "re": "screen"}
_DLC_CLIP_PATTERN = re.compile(rf"(\d+)\.({'|'.join(_DLC_SPECIES)})\d+")


def list_photos(directory: Path) -> tuple[list[Path], list[SkippedFile]]:
    """List the photos under `directory` recursively, sorted by name.

    Hidden, system and sidecar files are ignored. Any other file is reported as skipped.
    """

    def is_included(name: str) -> bool:
        return not name.startswith(".") and name.casefold() not in _SYSTEM_FILE_NAMES

    def raise_error(error: OSError) -> None:
        raise error

    photo_paths: list[Path] = []
    skipped: list[SkippedFile] = []
    visited = {directory.resolve()}
    for parent, subdirectories, file_names in os.walk(
        directory, onerror=raise_error, followlinks=True
    ):
        # Follow symbolic links, but visit each directory once, so that cycles terminate.
        targets = {
            Path(parent, name).resolve(): name for name in subdirectories if is_included(name)
        }
        subdirectories[:] = sorted(
            name for target, name in targets.items() if target not in visited
        )
        visited.update(targets)
        for path in sorted(Path(parent, name) for name in file_names if is_included(name)):
            if path.suffix.casefold() in PHOTO_SUFFIXES:
                photo_paths.append(path)
            elif path.suffix.casefold() not in _SIDECAR_SUFFIXES:
                reason = "Unsupported file suffix. If the file is a photo, save it as JPEG or PNG."
                name = path.relative_to(directory).as_posix()
                skipped.append(SkippedFile(name, reason, "unsupported-suffix"))
    return photo_paths, skipped


def read_class_layout(directory: Path, photo_paths: list[Path]) -> list[ManifestEntry]:
    """Create entries for the photos that are under a class directory, such as `real/`."""
    entries = []
    for path in photo_paths:
        relative_path = path.relative_to(directory)
        *parents, _ = relative_path.parts
        if parents and (is_attack := parse_label(parents[0])) is not None:
            species = parse_species(parents[0], parents[1] if is_attack and parents[1:] else "")
            entries.append(ManifestEntry(relative_path.as_posix(), path, Labels(species)))
    return entries


def read_dlc_layout(directory: Path, photo_paths: list[Path]) -> list[ManifestEntry]:
    """Create entries for the photos that are frames of a DLC-2021 clip.

    Raises:
        PatchIDError: If a clip's annotation file is invalid.
    """
    read_corners = cache(_read_dlc_corners)
    entries = []
    for path in photo_paths:
        clip_directory = path.absolute().parent
        if match := _DLC_CLIP_PATTERN.fullmatch(clip_directory.name):
            layout = clip_directory.parent.name
            labels = Labels(_DLC_SPECIES[match[2]], f"{layout}/{match[1]}", layout=layout)
            name = path.relative_to(directory).as_posix()
            corners = read_corners(clip_directory).get(path.name)
            entries.append(ManifestEntry(name, path, labels, corners))
    return entries


def _read_dlc_corners(clip_directory: Path) -> dict[str, Corners]:
    """Read the card corners of each annotated frame from the clip's VIA 2 file."""
    image_root = next((path for path in clip_directory.parents if path.name == "images"), None)
    if image_root is None:
        return {}
    path = image_root.with_name("annotations") / f"{clip_directory.relative_to(image_root)}.json"
    if not path.is_file() or not (content := path.read_bytes().strip()):
        return {}
    try:
        corners = {}
        for frame in json.loads(content).get("_via_img_metadata", {}).values():
            for region in frame["regions"]:
                if region["region_attributes"].get("field_name") == "doc_quad":
                    xs, ys = (region["shape_attributes"][f"all_points_{axis}"] for axis in "xy")
                    if len(xs) == 4:
                        points = zip(map(float, xs), map(float, ys), strict=True)
                        corners[frame["filename"]] = tuple(points)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PatchIDError(
            f"{path} is not a valid VIA 2 annotation file. Restore it, or remove it to use "
            "automatic card detection.",
            code="invalid-annotations",
        ) from None
    return corners
