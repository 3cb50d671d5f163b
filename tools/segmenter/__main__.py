"""Train the segmentation decoder, and optionally further decoders with document types held out.

python -m tools.segmenter IMAGES REGIONS.csv FONTS --out DIR [--hold-out TYPE,TYPE]...
"""

import argparse
import multiprocessing
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from patchid_client.anonymization.ocr import RapidOCRDetector
from patchid_client.anonymization.segmenter import (
    BACKBONE,
    LAYERS,
    TOKEN_SIZE_PIXELS,
    SegmentationDecoder,
)
from patchid_client.backbones.vit import load_truncated_vit, select_matmul_dtype
from patchid_client.preprocessing.devices import select_device
from patchid_common.resources import get_cpu_count
from tools.regions import read_regions
from tools.segmenter.collages import generate_collage
from tools.segmenter.frames import (
    CARD_CHANNEL,
    FACE_CHANNEL,
    INTERIOR_CHANNEL,
    MARK_CHANNEL,
    FontPaths,
    Frame,
    LabelledCard,
    load_frame,
)
from tools.segmenter.scenes import generate_sample

BATCH_SIZE = 10
LEARNING_RATE = 2e-3
# Image sizes in tokens, as (columns, rows).
COARSE_GRID_SIZES = ((13, 23), (23, 13), (15, 20), (20, 15), (17, 17), (22, 14))
FINE_GRID_SIZES = ((29, 19), (32, 20), (34, 22))


class BatchDataset(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Generates batches of images, labels and document type indices.

    All real content of a sample comes from one document type, so that a type can be held out.
    """

    def __init__(
        self,
        frames_by_type: list[list[Frame]],
        fonts: FontPaths,
        batch_count: int,
        collage_count: int,
    ) -> None:
        self._frames_by_type = frames_by_type
        self._fonts = fonts
        self._batch_count = batch_count
        with ThreadPoolExecutor(get_cpu_count()) as executor:
            self._collages_by_type = [
                list(
                    executor.map(
                        self._generate_collage, [type_index] * collage_count, range(collage_count)
                    )
                )
                for type_index in range(len(frames_by_type))
            ]

    def _generate_collage(self, type_index: int, collage_index: int) -> LabelledCard:
        generator = np.random.default_rng([type_index, collage_index])
        return generate_collage(generator, self._frames_by_type[type_index], self._fonts)

    def __len__(self) -> int:
        return self._batch_count

    def __getitem__(self, batch_index: int) -> tuple[Tensor, Tensor, Tensor]:
        generator = np.random.default_rng(batch_index)
        is_fine_pass = bool(batch_index % 2)
        grid_size = generator.choice(FINE_GRID_SIZES if is_fine_pass else COARSE_GRID_SIZES)
        width, height = grid_size * TOKEN_SIZE_PIXELS
        type_indices = np.arange(BATCH_SIZE) % len(self._frames_by_type)
        samples = [
            generate_sample(
                generator,
                self._frames_by_type[type_index],
                self._collages_by_type[type_index],
                self._fonts,
                (width, height),
                is_fine_pass,
            )
            for type_index in type_indices
        ]
        images, labels = (torch.from_numpy(np.stack(part)) for part in zip(*samples, strict=True))
        return images, labels, torch.from_numpy(type_indices)


def compute_sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the weighted binary cross-entropy of each sample.

    Marks and faces contribute only on the card, and their positives have a weight of 3.
    """
    positive_weights = torch.tensor([1.0, 3, 3, 1], device=labels.device)[:, None, None]
    losses = functional.binary_cross_entropy_with_logits(
        logits, labels, pos_weight=positive_weights, reduction="none"
    )
    mark_losses = losses[:, [MARK_CHANNEL, FACE_CHANNEL]].sum(dim=1) * labels[:, CARD_CHANNEL]
    total_losses = 2 * losses[:, CARD_CHANNEL] + losses[:, INTERIOR_CHANNEL] + mark_losses
    return total_losses.mean(dim=(1, 2))


def repeat_batches[T](batches: Iterable[T], epoch_count: int) -> Iterator[T]:
    """Yield `batches`, then reshuffle them from memory for each further epoch.

    On a CPU, the backbone costs far more than a decoder step, so its tokens are cached.
    """
    cached_batches = []
    for batch in batches:
        if epoch_count > 1:
            cached_batches.append(batch)
        yield batch
    for epoch in range(1, epoch_count):
        for index in np.random.default_rng(epoch).permutation(len(cached_batches)).tolist():
            yield cached_batches[index]


def load_frames(image_directory: Path, regions_path: Path) -> dict[str, list[Frame]]:
    """Load the annotated frames, grouped by document type: the first component of their path."""
    regions = read_regions(regions_path)
    text_detector = RapidOCRDetector(thread_count=1)
    frames_by_type = defaultdict(list)
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        frames = executor.map(
            lambda name: load_frame(image_directory / name, regions[name], text_detector), regions
        )
        for name, frame in zip(regions, frames, strict=True):
            frames_by_type[name.partition("/")[0]].append(frame)
    return frames_by_type


def train_decoders(
    dataset: BatchDataset,
    type_masks: list[list[bool]],
    epoch_count: int,
    initial_weights_path: Path | None,
) -> torch.nn.ModuleList:
    """Train one decoder for each of `type_masks`, on shared backbone tokens.

    Args:
        dataset: The training batches.
        type_masks: For each decoder, whether it is trained on each document type.
        epoch_count: The number of passes over `dataset`.
        initial_weights_path: Initial weights of the first decoder.
    """
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=max(get_cpu_count() - 1, 1),
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    device = select_device("auto", None)
    backbone = load_truncated_vit(BACKBONE, LAYERS, None, device)
    decoders = torch.nn.ModuleList(SegmentationDecoder() for _ in type_masks).to(device)
    learning_rates = [LEARNING_RATE] * len(decoders)
    if initial_weights_path:
        # The file may lack the last output channels, which then keep their random initialization.
        for key, tensor in load_file(initial_weights_path).items():
            decoders[0].state_dict()[key][: len(tensor)] = tensor
        learning_rates[0] /= 3
    parameter_groups = [{"params": decoder.parameters()} for decoder in decoders]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.05, fused=True)
    use_bfloat16 = select_matmul_dtype(device) == torch.bfloat16
    step_count = len(dataset) * epoch_count
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rates, step_count, pct_start=0.05
    )
    token_batches = (
        (backbone(images).bfloat16(), labels, type_indices)
        for images, labels, type_indices in loader
    )
    progress = tqdm(repeat_batches(token_batches, epoch_count), total=step_count, mininterval=20)
    for step, (tokens, labels, type_indices) in enumerate(progress):
        labels = labels.to(device).permute(0, 3, 1, 2) / 255
        optimizer.zero_grad()
        for decoder, type_mask in zip(decoders, type_masks, strict=True):
            sample_mask = torch.tensor(type_mask)[type_indices]
            indices = sample_mask.nonzero()[:, 0].to(device, non_blocking=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                logits = decoder(tokens[indices] if use_bfloat16 else tokens[indices].float())
            loss = compute_sample_losses(logits.float(), labels[indices]).mean()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1)
        optimizer.step()
        scheduler.step()
        if step % 50 == 0:
            progress.set_postfix(loss=loss.item(), refresh=False)
    return decoders


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="DLC-2021's clips/images directory")
    parser.add_argument("regions", type=Path, help="a CSV file of region annotations")
    parser.add_argument("fonts", type=Path, help="a directory with fonts in print/ and script/")
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--batches", type=int, default=600, help="batches per epoch")
    parser.add_argument("--epochs", type=int, default=7, help="above 1, all tokens are kept in RAM")
    parser.add_argument("--collages", type=int, default=250, help="collages per document type")
    parser.add_argument(
        "--hold-out",
        action="append",
        default=[],
        metavar="TYPE,TYPE",
        help="also train a decoder without these document types",
    )
    parser.add_argument("--start", type=Path, help="initial weights of the main decoder")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    cv2.setNumThreads(0)
    torch.manual_seed(0)

    frames_by_type = load_frames(options.images, options.regions)
    fonts = FontPaths(
        *(sorted(map(str, (options.fonts / style).iterdir())) for style in FontPaths._fields)
    )
    dataset = BatchDataset(list(frames_by_type.values()), fonts, options.batches, options.collages)
    type_masks = {"segmenter": [True] * len(frames_by_type)} | {
        f"without-{group}": [name not in group.split(",") for name in frames_by_type]
        for group in options.hold_out
    }
    decoders = train_decoders(dataset, list(type_masks.values()), options.epochs, options.start)

    options.out.mkdir(parents=True, exist_ok=True)
    for name, decoder in zip(type_masks, decoders, strict=True):
        state = {key: tensor.half().contiguous() for key, tensor in decoder.state_dict().items()}
        save_file(state, options.out / f"{name}.safetensors")


if __name__ == "__main__":
    main()
