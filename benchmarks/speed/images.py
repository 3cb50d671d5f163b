"""Benchmarks of feature extraction and scoring, and the baseline that they are compared with."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from statistics import mean

import easyocr
import easyocr_en_models
import httpx
import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from benchmarks.hardware import override_matmul_dtype
from benchmarks.speed.harness import (
    PATCHID_EXECUTABLE,
    TableRows,
    Workspace,
    measure_resource_usage,
    measure_seconds,
    run_patchid,
    sample_evenly,
    start_process,
    wait_for_log,
)
from patchid_client import Detector
from patchid_client.backbones.extractors import create_extractor
from patchid_client.backbones.vit import select_matmul_dtype
from patchid_client.backbones.weights import locate_weights
from patchid_client.datasets.entries import Labels, ManifestEntry
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.datasets.manifest import write_manifest
from patchid_client.imaging.augmentation import generate_augmented_views
from patchid_client.preprocessing.devices import select_device
from patchid_client.preprocessing.pipeline import Pipeline
from patchid_common.config.recipe import BACKBONES, RecipeOptions

RECIPE = RecipeOptions().resolve()
PAPER_PATCH_COUNT = 336
BASELINE_PHOTO_COUNT = 4
FLOPS_PER_PATCH = 2 * 26 * 6 * 12 * 384**2
"""Matrix multiplications of six transformer blocks on 26 tokens."""


class PaperBaseline:
    """The paper's recipe on EasyOCR and timm, with each library's default settings.

    It is given the card's bounding box and masks only text, so it computes less than
    `--recipe paper`.
    """

    def __init__(self) -> None:
        weights, self._device = BACKBONES["dinov2"], select_device("auto", None)
        self._reader = easyocr.Reader(
            ["en"], model_storage_directory=easyocr_en_models.model_dir(), verbose=False
        )
        overlay = {"file": str(locate_weights(weights, None))}
        model = timm.create_model(
            weights.timm_name, True, pretrained_cfg_overlay=overlay, num_classes=0, img_size=224
        )
        self._model = model.eval().to(self._device)

    def process_photo(
        self, path: Path, card_box: tuple[int, int, int, int], patch_count: int
    ) -> torch.Tensor:
        """Crop the card, mask its text, and extract the features of `patch_count` patches."""
        card = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB").crop(card_box))
        for left, right, top, bottom in self._reader.detect(card)[0][0]:
            card[max(top, 0) : bottom, max(left, 0) : right] = 0
        patches = torch.from_numpy(card).unfold(0, 64, 64).unfold(1, 64, 64).flatten(0, 1)
        return self.extract_features(patches[torch.arange(patch_count) % len(patches)])

    @torch.inference_mode()
    def extract_features(self, patches: torch.Tensor) -> torch.Tensor:
        """Return the features of uint8 `patches` of shape [patch, RGB, row, column]."""
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        features = []
        for batch in torch.split(patches.to(self._device) / 255, 32):
            resized = torch.nn.functional.interpolate(batch, 224, mode="bicubic")
            features.append(self._model((resized - mean.to(batch)) / std.to(batch)))
        return torch.cat(features).cpu()


@cache
def _load_baseline() -> PaperBaseline:
    return PaperBaseline()


def measure_feature_extraction(workspace: Workspace) -> TableRows:
    """Measure the throughput from patches to features."""
    image = Image.open(sample_evenly(workspace.photo_paths, 1)[0]).convert("RGB")
    pixels = np.asarray(image.resize((2048, 2048)))
    patches = torch.tensor(pixels).unfold(0, 64, 64).unfold(1, 64, 64).flatten(0, 1)
    baseline, device = _load_baseline(), select_device("auto", None)
    baseline.extract_features(patches[:4])
    baseline_rate = 64 / measure_seconds(partial(baseline.extract_features, patches[:64]), 3)
    yield [f"Patches to features, on {device}", "Patches/s", "Speedup", "Of peak FLOP/s"]
    yield ["Baseline (timm)", f"{baseline_rate:.1f}", "", ""]
    patch_array = patches.permute(0, 2, 3, 1).contiguous().numpy()
    for dtype in dict.fromkeys((select_matmul_dtype(device), torch.float32)):
        with override_matmul_dtype(dtype):
            extractor = create_extractor(RECIPE, device)
        extractor(patch_array[:64])
        rate = len(patch_array) / measure_seconds(partial(extractor, patch_array), 5)
        utilization = rate * FLOPS_PER_PATCH / _measure_peak_flops(dtype, device)
        speedup = rate / baseline_rate
        yield [f"Default, {dtype}", f"{rate:.0f}", f"{speedup:.0f}", f"{utilization:.0%}"]


def _measure_peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Return the best FLOP/s of a large matrix product, as a matmul or as a 1x1 convolution."""
    matrix = torch.randn(2048, 2048, device=device).to(dtype)
    image = matrix[None, None].permute(0, 3, 1, 2)
    kernels = (
        lambda: (matrix @ matrix)[0, 0].item(),
        lambda: torch.conv2d(image, matrix[..., None, None])[0, 0, 0, 0].item(),
    )
    return 2 * 2048**3 / min(measure_seconds(kernel) for kernel in kernels * 8)


def measure_verdict_latency(workspace: Workspace) -> TableRows:
    """Measure the latency from a photo to its verdict through each interface."""
    paths_by_resolution = {
        "12 MP": [
            _resize_to_12_megapixels(path, workspace.generate_unique_path())
            for path in sample_evenly(workspace.photo_paths, 4)
        ],
        "2 MP": sample_evenly(workspace.specimen_paths, 2),
    }
    yield ["Photo to verdict", "Interface", "Seconds", "Speedup"]
    model_path = workspace.model_path
    detectors = {
        "Python": Detector.load(model_path),
        "Python, early": Detector.load(model_path, early=True),
    }
    for resolution, paths in paths_by_resolution.items():
        baseline_seconds = mean(_time_baseline(path, PAPER_PATCH_COUNT)[0] for path in paths)
        yield [resolution, f"Baseline, {PAPER_PATCH_COUNT} patches", f"{baseline_seconds:.2f}", ""]
        latencies = {
            interface: mean(measure_seconds(partial(detector.score, path), 5) for path in paths)
            for interface, detector in detectors.items()
        }
        latencies["HTTP"] = _measure_http_latency(model_path, paths)
        latencies["Command, with start-up"] = measure_seconds(
            partial(run_patchid, "score", model_path, paths[0]), 3
        )
        for interface, seconds in latencies.items():
            yield [resolution, interface, f"{seconds:.3f}", f"{baseline_seconds / seconds:.0f}"]


def _measure_http_latency(model_path: Path, photo_paths: Sequence[Path]) -> float:
    with (
        start_process(PATCHID_EXECUTABLE, "serve", model_path, "--port", 0) as (_, log_path),
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        wait_for_log(log_path, "Serving on")
        (url,) = re.findall(r"Serving on (\S+)", log_path.read_text())

        def post_photo(path: Path) -> None:
            client.post(f"{url}/v1/score", content=path.read_bytes()).raise_for_status()

        return mean(measure_seconds(partial(post_photo, path), 5) for path in photo_paths)


def measure_batch_commands(workspace: Workspace) -> TableRows:
    """Measure the time per photo of each command that processes a directory.

    The baseline is timed on a sample, after warm-up, with as many patches per photo as the command
    uses. Values in parentheses exclude the baseline's time for augmented patches.
    """
    yield ["Directory, with start-up", "Command", "Seconds per photo", "Speedup"]
    inputs = {"PHOTOS": workspace.photo_paths, "specimens": workspace.specimen_paths}
    for name, paths in inputs.items():
        timings = [_time_baseline(path) for path in sample_evenly(paths, BASELINE_PHOTO_COUNT)]
        original_seconds, total_seconds = map(mean, zip(*timings, strict=True))
        label = f"{len(paths)} {name}"
        baseline_cell = f"{total_seconds:.1f} ({original_seconds:.1f})"
        yield [label, f"Baseline, on {BASELINE_PHOTO_COUNT}", baseline_cell, ""]
        for command, arguments in _build_command_arguments(workspace, paths).items():
            seconds = measure_seconds(partial(run_patchid, command, *arguments)) / len(paths)
            speedups = {
                "prepare": f"{total_seconds / seconds:.0f} ({original_seconds / seconds:.0f})",
                "score": f"{original_seconds / seconds:.0f}",
            }
            yield [label, command, f"{seconds:.3f}", speedups.get(command, "")]


def measure_scaling(workspace: Workspace) -> TableRows:
    """Measure how time and memory grow with ten times as many photos."""
    yield ["Ten times the photos", "Seconds", "Ratio", "Peak GB"]
    paths = workspace.specimen_paths
    argument_sets = [_build_command_arguments(workspace, subset) for subset in (paths[::10], paths)]
    for command in ("prepare", "score"):
        small, large = (
            measure_resource_usage(PATCHID_EXECUTABLE, command, *arguments[command])
            for arguments in argument_sets
        )
        yield [
            f"{command}, {len(paths) // 10} and {len(paths)}",
            f"{small.seconds:.1f} and {large.seconds:.1f}",
            f"{large.seconds / small.seconds:.1f}",
            f"{small.max_rss_gb:.2f} and {large.max_rss_gb:.2f}",
        ]


def _build_command_arguments(
    workspace: Workspace, photo_paths: Sequence[Path]
) -> dict[str, tuple[object, ...]]:
    """Return each command's arguments. The manifest omits corners, so card detection is timed."""
    manifest_path = workspace.generate_unique_path().with_suffix(".csv")
    entries = [ManifestEntry("", path, Labels(cardholder="benchmark")) for path in photo_paths]
    write_manifest(manifest_path, entries)
    arguments = {
        command: (manifest_path, "--out", workspace.generate_unique_path())
        for command in ("prepare", "anonymize", "export")
    }
    return {**arguments, "score": (workspace.model_path, manifest_path)}


def _time_baseline(path: Path, patch_count: int | None = None) -> tuple[float, float]:
    """Return the baseline's seconds for one photo, without and with its augmented patches.

    Args:
        patch_count: By default, that of the default recipe. If given, augmentations are skipped.
    """
    baseline, pipeline = _load_baseline(), Pipeline(RECIPE, PhotoOptions(), 1)
    photo, crop = pipeline.mask_photo(ManifestEntry("", path, Labels()))
    (left, top), (height, width) = crop.origin, crop.visible.shape
    count = patch_count or len(pipeline.create_patch_set(photo, crop, oversample=True).patches)
    card_box = left, top, left + width, top + height
    seconds = measure_seconds(partial(baseline.process_photo, path, card_box, count))
    if patch_count:
        return seconds, seconds
    augmented = np.concatenate([view.patches for view in generate_augmented_views(crop, RECIPE)])
    patches = torch.tensor(augmented).permute(0, 3, 1, 2)
    return seconds, seconds + measure_seconds(partial(baseline.extract_features, patches))


def _resize_to_12_megapixels(source_path: Path, output_path: Path) -> Path:
    image = ImageOps.exif_transpose(Image.open(source_path)).convert("RGB")
    size = (4032, 3024) if image.width > image.height else (3024, 4032)
    ImageOps.fit(image, size).save(output_path, "JPEG", quality=92)
    return output_path
