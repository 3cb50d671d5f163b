"""Measure what full anonymization leaves visible, with automatic card detection and no zones.

    python -m benchmarks.exposure IMAGES REGIONS.csv [--held-out DIR] [--ocr]

With --held-out, each document type is masked by the decoder `without-<types>` from
`tools.segmenter`, which was not trained on it. --ocr lists the text that EasyOCR still recognizes.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import cv2
import easyocr
import easyocr_en_models
import numpy as np
from tools.regions import Regions, read_regions
from tqdm import tqdm

from patchid_client.anonymization import segmenter
from patchid_client.anonymization.anonymizer import Anonymizer
from patchid_client.backbones.vit import load_truncated_vit
from patchid_client.imaging.card_crop import CardCrop
from patchid_client.imaging.decoding import read_photo
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.patches import select_patch_positions
from patchid_client.preprocessing.devices import select_device
from patchid_common.arrays import BoolArray, FloatArray
from patchid_common.config.recipe import RecipeOptions

RECIPE = RecipeOptions().resolve()
MAX_VISIBLE_FRACTION = 0.1
"""A region counts as exposed if a larger fraction of its pixels is visible."""


def get_region_visibility(crop: CardCrop, corners: FloatArray) -> BoolArray:
    """Return, for each pixel of the polygon `corners`, whether it is visible in `crop`."""
    left, top, width, height = cv2.boundingRect(corners.astype(np.int32))
    region_mask = np.zeros((height, width), np.uint8)
    cv2.fillPoly(region_mask, [corners.astype(np.int32)], (1,), offset=(-left, -top))
    translation = np.column_stack([np.eye(2), np.subtract(crop.origin, (left, top))])
    visible = cv2.warpAffine(crop.visible.view(np.uint8), translation, (width, height), flags=0)
    return np.asarray(visible[region_mask > 0] > 0)


def _count_patches(crop: CardCrop) -> int:
    try:
        return len(select_patch_positions(crop, RECIPE))
    except UnusablePhotoError:
        return 0


def _count_true_and_total(flags: list[np.bool_] | list[bool]) -> tuple[int, int]:
    return int(sum(flags)), len(flags)


@cache
def _load_ocr_reader() -> easyocr.Reader:
    weights_directory = easyocr_en_models.model_dir()
    return easyocr.Reader(["en"], model_storage_directory=weights_directory, verbose=False)


def measure_exposure(
    image_directory: Path,
    regions_by_photo: Mapping[str, Regions],
    decoder_directory: Path | None = None,
    run_ocr: bool = False,
) -> dict[str, object]:
    """Anonymize each photo, and compare its mask with its annotated regions.

    Args:
        decoder_directory: Contains one decoder per held-out document type. By default, the
            shipped decoder is used.
    """
    device = select_device("auto", None)
    backbone = load_truncated_vit(segmenter.BACKBONE, segmenter.LAYERS, None, device)

    @cache
    def create_anonymizer(weights_path: Path) -> Anonymizer:
        return Anonymizer(RECIPE, segmenter.Segmenter(backbone, weights_path), None, thread_count=0)

    exposed_by_category, leaks, rejections = defaultdict(list), [], []
    visible_card_fractions, is_within_card, has_enough_patches = [], [], []
    recognized_words: list[str] = []
    for name, regions in tqdm(regions_by_photo.items(), unit="photo"):
        weights_path = segmenter.DECODER_WEIGHTS_PATH
        if decoder_directory:
            document_type = name.partition("/")[0]
            weights_path = next(decoder_directory.glob(f"without-*{document_type}*.safetensors"))
        try:
            pixels = read_photo(image_directory / name).pixels
            crop = create_anonymizer(weights_path).mask_photo(pixels)
        except UnusablePhotoError as error:
            rejections.append(f"{name}: {error}")
            continue
        if run_ocr:
            detections = _load_ocr_reader().readtext(crop.apply_mask())
            recognized_words += [text for _, text, confidence in detections if confidence > 0.3]
        for category, corners in regions:
            visible = get_region_visibility(crop, corners)
            if category != "card":
                is_exposed = visible.mean() > MAX_VISIBLE_FRACTION
                exposed_by_category[category].append(is_exposed)
                if is_exposed:
                    leaks.append(f"{name}: {visible.mean():.0%} of a {category} region")
                continue
            visible_card_fractions.append(visible.mean())
            is_within_card.append(visible.sum() >= 0.95 * crop.visible.sum())
            if np.linalg.norm(corners[1] - corners[0]) >= 1000:
                has_enough_patches.append(_count_patches(crop) >= 16)

    return {
        "exposed": {
            category: _count_true_and_total(flags)
            for category, flags in exposed_by_category.items()
        },
        "median_card_visible": round(float(np.median(visible_card_fractions)), 3),
        "kept_to_card": _count_true_and_total(is_within_card),
        "wide_cards_with_16_patches": _count_true_and_total(has_enough_patches),
        "refused": rejections,
        "leaks": leaks,
        **({"read_by_easyocr": Counter(recognized_words)} if run_ocr else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("regions", type=Path)
    parser.add_argument("--held-out", type=Path, metavar="DIR")
    parser.add_argument("--ocr", action="store_true")
    options = parser.parse_args()
    regions_by_photo = read_regions(options.regions)
    metrics = measure_exposure(options.images, regions_by_photo, options.held_out, options.ocr)
    for name, value in metrics.items():
        print(f"{name}: {json.dumps(value)}")


if __name__ == "__main__":
    main()
