"""Write a data set of synthetic specimens: the photos, `manifest.csv` and `regions.csv`."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from pydantic import NonNegativeInt
from tqdm import tqdm

from patchid_client.preprocessing.prepare import prepare_store
from patchid_common.config.recipe import RecipeOptions
from patchid_common.config.settings import Settings, define_option
from patchid_common.io.console import logger
from patchid_common.io.files import claim_directory, write_atomically
from patchid_common.resources import compute_worker_count
from patchid_simulations.synthetic.cards import (
    CARD_HEIGHT_PIXELS,
    CARD_WIDTH_PIXELS,
    LAYOUTS,
    draw_card,
)
from patchid_simulations.synthetic.rendering import (
    CAMERAS,
    PRINT_SPECIES,
    SCREEN_SPECIES,
    compose_scene,
    simulate_surface,
)

PHOTOS_PER_CARDHOLDER = 4
MEMORY_PER_WORKER_BYTES = 5 * 10**8
MAX_WORKERS = 8
_MANIFEST_COLUMNS = ["path", "label", "attack", "cardholder", "site", "layout"]
_REGION_COLUMNS = ["photo", "kind", "corners"]


class SpecimenSettings(Settings):
    cardholders: int = define_option(
        40, "N", "number of cardholders, with four photos each", ge=1, le=100_000
    )
    seed: NonNegativeInt = define_option(0, "S", "random seed")


@dataclass(frozen=True)
class _Annotations:
    """The CSV rows of one cardholder's photos."""

    manifest_rows: list[list[str]] = field(default_factory=list)
    region_rows: list[list[str]] = field(default_factory=list)


def write_specimens(output_directory: Path, settings: SpecimenSettings) -> int:
    """Write two bona fide photos, a print attack and a screen attack per cardholder.

    Returns:
        The number of photos.

    Raises:
        PatchIDError: If `output_directory` contains anything but specimens of the same settings.
    """
    claim_directory(output_directory, f"specimens {settings.model_dump_json()}")
    write_photos = partial(_write_cardholder_photos, output_directory, settings.seed)
    with ThreadPoolExecutor(compute_worker_count(MAX_WORKERS, MEMORY_PER_WORKER_BYTES)) as executor:
        results = executor.map(write_photos, range(settings.cardholders))
        logger.info(f"Generating {PHOTOS_PER_CARDHOLDER * settings.cardholders} specimens")
        annotations = [*tqdm(results, total=settings.cardholders, unit="cardholder", disable=None)]
    manifest_rows = [row for annotation in annotations for row in annotation.manifest_rows]
    region_rows = [row for annotation in annotations for row in annotation.region_rows]
    _write_csv(output_directory / "regions.csv", [_REGION_COLUMNS, *region_rows])
    _write_csv(output_directory / "manifest.csv", [_MANIFEST_COLUMNS, *manifest_rows])
    return len(manifest_rows)


def prepare_specimens(output_directory: Path, store_directory: Path) -> None:
    """Write and prepare the default data set, which `patchid demo` and `flwr run .` train on."""
    write_specimens(output_directory, SpecimenSettings())
    prepare_store(output_directory, store_directory, RecipeOptions().resolve())


def _write_cardholder_photos(
    output_directory: Path, seed: int, cardholder_index: int
) -> _Annotations:
    generator = np.random.default_rng([seed, cardholder_index])
    # Periods of 4, 3 and 9 cardholders keep the camera, layout and print species independent.
    camera_name = list(CAMERAS)[cardholder_index % len(CAMERAS)]
    layout_name = list(LAYOUTS)[cardholder_index % len(LAYOUTS)]
    print_species = PRINT_SPECIES[cardholder_index // len(LAYOUTS) % len(PRINT_SPECIES)]
    camera, card = CAMERAS[camera_name], draw_card(layout_name, generator)
    cardholder = f"specimen-{seed}-{cardholder_index:05d}"
    regions = [("card", (0, 0, CARD_WIDTH_PIXELS, CARD_HEIGHT_PIXELS)), *card.regions]

    annotations = _Annotations()
    for photo_index, species in enumerate(("", "", print_species, SCREEN_SPECIES)):
        surface = simulate_surface(card.pixels.astype(np.float32), species, generator)
        scene, homography = compose_scene(surface, camera.resolution, generator)
        label, subdirectory = ("fake", f"fake/{species}") if species else ("real", "real")
        name = f"{subdirectory}/{cardholder_index:05d}-{photo_index}.jpg"
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_bytes(camera.capture_jpeg(scene, generator))
        annotations.manifest_rows.append(
            [name, label, species, cardholder, camera_name, layout_name]
        )
        for category, (left, top, right, bottom) in regions:
            box = np.array([[[left, top], [right, top], [right, bottom], [left, bottom]]], float)
            corners = cv2.perspectiveTransform(box, homography).round().astype(int)
            annotations.region_rows.append([name, category, " ".join(map(str, corners.ravel()))])
    return annotations


def _write_csv(path: Path, rows: list[list[str]]) -> None:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    write_atomically(path, buffer.getvalue().encode())
