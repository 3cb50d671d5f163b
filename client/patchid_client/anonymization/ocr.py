"""Text detection and recognition."""

import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import onnxruntime
from huggingface_hub import constants as hub_constants

from patchid_client.anonymization.masks import find_contours
from patchid_client.backbones.weights import resolve_weights_directory
from patchid_client.imaging.geometry import rectify_quadrilateral
from patchid_common.arrays import FloatArray, PixelArray
from patchid_common.errors import PatchIDError

EASYOCR_WEIGHTS_FILE = "craft_mlt_25k.pth"


class TextDetections(NamedTuple):
    """The output of a text detector.

    Attributes:
        boxes: A quadrilateral around each region that may be text.
        confident_line_count: The number of text lines that were detected with high confidence.
    """

    boxes: list[FloatArray]
    confident_line_count: int


class TextDetector(Protocol):
    """Locates text in an RGB image.

    Attributes:
        requires_full_resolution: Whether the card must be passed at the photo's resolution.
    """

    requires_full_resolution: bool

    def detect_text(self, image: PixelArray) -> TextDetections: ...


class RapidOCRDetector:
    """PaddleOCR's text detector, from the RapidOCR package."""

    requires_full_resolution = False
    # Far below the default of 0.3, because a missed word costs more than a masked ornament.
    DETECTION_THRESHOLD = 0.1
    CONFIDENT_THRESHOLD = 0.8

    def __init__(self, thread_count: int) -> None:
        self._session = _create_rapidocr_session("det", thread_count)

    def detect_text(self, image: PixelArray) -> TextDetections:
        height, width = image.shape[:2]
        padded = np.pad(image, [(0, -height % 32), (0, -width % 32), (0, 0)], mode="edge")
        (probabilities,) = self._session.run(None, {"x": _create_input_blob(padded)})

        def find_rectangles(threshold: float) -> list[cv2.typing.RotatedRect]:
            text_mask = probabilities[0, 0, :height, :width] > threshold
            return list(map(cv2.minAreaRect, find_contours(text_mask)))

        boxes = []
        for center, (box_width, box_height), angle in find_rectangles(self.DETECTION_THRESHOLD):
            # The model predicts shrunken text regions. Unclip them by the ratio used in training.
            expansion = 1.6 * (box_width + 1) * (box_height + 1) / (box_width + box_height + 2)
            size = box_width + expansion, box_height + expansion
            boxes.append(cv2.boxPoints((center, size, angle)).astype(np.float64))
        confident_sizes = (sorted(size) for _, size, _ in find_rectangles(self.CONFIDENT_THRESHOLD))
        line_count = sum(
            short_side >= 2 and long_side >= max(3 * short_side, 24)
            for short_side, long_side in confident_sizes
        )
        return TextDetections(boxes, line_count)


class EasyOCRDetector:
    """EasyOCR's text detector with its default parameters, as in the paper."""

    requires_full_resolution = True

    def __init__(self, weights_directory: Path | None, device: str) -> None:
        import easyocr

        directory = resolve_weights_directory(weights_directory)
        model_directory = os.fspath(_locate_easyocr_directory(directory))
        try:
            self._reader = easyocr.Reader(
                ["en"],
                gpu=device != "cpu" and device,
                recognizer=False,
                verbose=False,
                model_storage_directory=model_directory,
                # The reader creates this directory, by default under the home directory.
                user_network_directory=model_directory,
                download_enabled=directory is None,
            )
        except OSError:
            raise PatchIDError(
                "EasyOCR's detector weights were neither found nor downloaded. Save "
                f"{EASYOCR_WEIGHTS_FILE} in the directory given by --weights or PATCHID_WEIGHTS.",
                code="weights-not-found",
            ) from None
        # The reader appends it for custom networks. Nothing may be imported from there.
        sys.path.remove(model_directory)

    def detect_text(self, image: PixelArray) -> TextDetections:
        (axis_aligned_bounds,), (rotated_boxes,) = self._reader.detect(image)
        axis_aligned_boxes = [
            [(left, top), (right, top), (right, bottom), (left, bottom)]
            for left, right, top, bottom in axis_aligned_bounds
        ]
        boxes = [np.array(box, dtype=np.float64) for box in [*axis_aligned_boxes, *rotated_boxes]]
        return TextDetections(boxes, len(boxes))


@dataclass(frozen=True)
class TextLine:
    """A recognized line of text.

    Attributes:
        corners: The line's quadrilateral in the photo, starting at the top left of the text.
        text: The recognized characters.
        positions: The center of each character, as a fraction of the line's length.
        confidence: The mean probability of the characters.
    """

    corners: FloatArray
    text: str
    positions: FloatArray
    confidence: float


class TextRecognizer:
    """PaddleOCR's text recognizer, from the RapidOCR package."""

    INPUT_HEIGHT_PIXELS = 48
    MAX_INPUT_WIDTH_PIXELS = 2000

    def __init__(self, thread_count: int) -> None:
        self._session = _create_rapidocr_session("rec", thread_count)
        characters = self._session.get_modelmeta().custom_metadata_map["character"].splitlines()
        self._alphabet = ["", *characters, " "]

    def recognize_line(self, pixels: PixelArray, corners: FloatArray) -> TextLine:
        """Recognize a line at 0 and 180 degrees, and return the result with higher confidence.

        The first side of `corners` must be a long side.
        """
        candidates = (
            self._recognize_upright_line(pixels, np.roll(corners, shift, axis=0))
            for shift in (0, 2)
        )
        return max(candidates, key=lambda line: line.confidence)

    def _recognize_upright_line(self, pixels: PixelArray, corners: FloatArray) -> TextLine:
        line_width, line_height = np.linalg.norm(corners[1:3] - corners[:2], axis=1)
        height = self.INPUT_HEIGHT_PIXELS
        width = int(np.clip(height * line_width / line_height, height, self.MAX_INPUT_WIDTH_PIXELS))
        image = cv2.resize(rectify_quadrilateral(pixels, corners, width).pixels, (width, height))
        blob = _create_input_blob(np.asarray(image, np.uint8))
        ((probabilities,),) = self._session.run(None, {"x": blob})
        # Greedy CTC decoding: drop blanks (class 0) and repetitions.
        classes = probabilities.argmax(axis=1)
        steps = np.flatnonzero((classes != 0) & (np.diff(classes, prepend=0) != 0))
        text = "".join(self._alphabet[classes[step]][:1] for step in steps)
        confidence = float(probabilities.max(axis=1)[steps].mean()) if len(steps) else 0.0
        return TextLine(corners, text, (steps + 0.5) / len(classes), confidence)


def _locate_easyocr_directory(weights_directory: Path | None) -> Path:
    """Return the directory that contains EasyOCR's weights, or else the one to download them to.

    Downloads go to the same cache as the backbones', which `HF_HOME` relocates.
    """
    from easyocr.config import MODULE_PATH

    if weights_directory and (path := next(weights_directory.rglob(EASYOCR_WEIGHTS_FILE), None)):
        return path.parent
    default_directory = Path(MODULE_PATH, "model")
    has_weights = os.access(default_directory / EASYOCR_WEIGHTS_FILE, os.R_OK)
    if has_weights or os.environ.get("EASYOCR_MODULE_PATH"):
        return default_directory
    return weights_directory or Path(hub_constants.HF_HOME, "easyocr")


def _create_rapidocr_session(model_type: str, thread_count: int) -> onnxruntime.InferenceSession:
    """Load a PaddleOCR model from RapidOCR's wheel, without importing RapidOCR."""
    package_spec = find_spec("rapidocr")
    assert package_spec and package_spec.origin
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model_path = Path(package_spec.origin).with_name("models") / f"PP-OCRv6_{model_type}_small.onnx"
    return onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])


def _create_input_blob(image: PixelArray) -> np.ndarray:
    """Convert an RGB image to PaddleOCR's input format: BGR, NCHW, values from -1 to 1."""
    return cv2.dnn.blobFromImage(image, 1 / 127.5, mean=(127.5,) * 3, swapRB=True)
