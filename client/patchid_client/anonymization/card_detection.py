"""Card detection: locate the cards in a photo, refine their corners and select the front.

A coarse pass segments the whole photo. A fine pass then segments a rectified image of each
candidate.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import cv2
import numpy as np

from patchid_client.anonymization.masks import find_contours
from patchid_client.anonymization.segmenter import ProbabilityMaps, Segmenter
from patchid_client.imaging.errors import UnusablePhotoError, create_not_an_id_error
from patchid_client.imaging.geometry import (
    RECTIFIED_WIDTH_PIXELS,
    UNIT_SQUARE,
    RectifiedImage,
    compute_homography,
    compute_side_lengths,
    order_corners,
    rectify_quadrilateral,
    transform_points,
)
from patchid_common.arrays import BoolArray, FloatArray, PixelArray

COARSE_TOKEN_COUNT = 300
FINE_TOKEN_COUNT = 640
MAX_CANDIDATE_COUNT = 4
MAX_REFINEMENT_STEPS = 3
MIN_CARD_WIDTH_PIXELS = 240
MIN_SIDE_PIXELS = 16
PADDING_FRACTION = 0.06
"""Context around a candidate in the fine pass, relative to its size."""
MIN_AREA_FRACTION = 0.01
"""Minimum area of a candidate, relative to the segmented image."""
MIN_INTERIOR_AREA_FRACTION = 0.15
"""An interior component below this fraction of the largest is noise, not a separate card."""
MIN_CARD_COVERAGE = 0.7
"""Fraction of a quadrilateral that must be classified as card. Fingers may occlude the rest."""
MIN_FACE_FRACTION, MAX_FACE_FRACTION = 0.02, 0.3
"""Area of a portrait, relative to its card."""
MAX_GHOST_PORTRAIT_FRACTION = 0.4
"""Area of a ghost portrait on the back of a card, relative to the portrait on the front."""

# Aspect ratios are the long side over the short side. A card has 1.59, and a passport page or an
# open passport has 1.42. Perspective adds a little.
MIN_ID_ASPECT_RATIO, MAX_ID_ASPECT_RATIO = 1.3, 1.75
MAX_STACKED_PAIR_ASPECT_RATIO = 1.5
MIN_ADJACENT_PAIR_ASPECT_RATIO = 2.6
MAX_SMALL_CARD_ASPECT_RATIO = 3


@dataclass(frozen=True)
class DetectedCard:
    """A card in a photo.

    Attributes:
        corners: The card's quadrilateral in photo coordinates, clockwise.
        has_known_orientation: Whether the first corner is known to be the top left corner.
        rectified: The rectified image of the card.
        probabilities: The segmentation of `rectified`.
    """

    corners: FloatArray
    has_known_orientation: bool
    rectified: RectifiedImage
    probabilities: ProbabilityMaps

    @property
    def width(self) -> float:
        """Length of the long side, in photo pixels."""
        return max(compute_side_lengths(self.corners))

    @property
    def is_portrait_orientation(self) -> bool:
        """Whether the long side is closer to vertical than to horizontal in the photo."""
        delta_x, delta_y = np.abs(self.rectified.corners[1] - self.rectified.corners[0])
        return bool(delta_y > delta_x)

    def compute_coverage(self, mask: BoolArray) -> float:
        """Return the fraction of the card that `mask`, on the grid of `probabilities`, covers."""
        corners = transform_points(self.corners, self.rectified.homography_from_photo)
        grid_corners = corners / self.rectified.size * mask.shape[::-1]
        card_mask = cv2.fillConvexPoly(
            np.zeros(mask.shape, np.uint8), grid_corners.round().astype(np.int32), (1,)
        )
        return float(mask[card_mask > 0].mean())


def detect_card(pixels: PixelArray, segmenter: Segmenter) -> DetectedCard:
    """Return the only card front in the photo, or the largest card if there is no front.

    Raises:
        UnusablePhotoError: If there is no card, only an undersized card, or more than one front.
    """
    cards: list[DetectedCard] = []
    errors = []
    hulls = _find_card_hulls(segmenter.segment_image(pixels, COARSE_TOKEN_COUNT))
    for hull in hulls[:MAX_CANDIDATE_COUNT]:
        try:
            candidates = _detect_cards_in_hull(pixels, hull * pixels.shape[1::-1], segmenter)
        except UnusablePhotoError as error:
            errors.append(error)
            continue
        # Two hulls on the same card converge to the same corners, so deduplicate them.
        cards += [
            candidate
            for candidate in candidates
            if not any(_contains_center(card, candidate) for card in cards)
        ]
    face_fractions = np.array(
        [card.compute_coverage(card.probabilities.face > 0.9) for card in cards]
    )
    # A candidate that is mostly face is the person who presents the card.
    card_indices = np.flatnonzero(face_fractions < 2 * MAX_FACE_FRACTION).tolist()
    if not card_indices:
        raise errors[0] if errors else create_not_an_id_error()
    front_threshold = max(
        MIN_FACE_FRACTION, MAX_GHOST_PORTRAIT_FRACTION * face_fractions[card_indices].max()
    )
    front_indices = [index for index in card_indices if face_fractions[index] > front_threshold]
    if len(front_indices) > 1:
        raise UnusablePhotoError(
            "several-cards",
            f"The image shows {len(front_indices)} card fronts. Photograph each card separately.",
        )
    return cards[(front_indices or card_indices)[0]]


def segment_annotated_card(
    pixels: PixelArray, corners: FloatArray, segmenter: Segmenter
) -> DetectedCard:
    """Rectify and segment a card whose `corners` are known, clockwise from the top left.

    Raises:
        UnusablePhotoError: If the quadrilateral is undersized or not convex.
    """
    width, height = compute_side_lengths(corners)
    if min(width, height) < MIN_SIDE_PIXELS or not cv2.isContourConvex(corners.astype(np.float32)):
        raise UnusablePhotoError(
            "too-small",
            f"The image or its annotated corners span less than {MIN_SIDE_PIXELS} px, or the "
            "corners are not convex. Replace the photo or correct the corners.",
        )
    landscape_corners = corners if width >= height else np.roll(corners, 1, axis=0)
    rectified = rectify_quadrilateral(pixels, landscape_corners, RECTIFIED_WIDTH_PIXELS)
    probabilities = segmenter.segment_image(rectified.pixels, FINE_TOKEN_COUNT)
    return DetectedCard(corners, True, rectified, probabilities)


def require_complete_card(card: DetectedCard, pixels: PixelArray) -> None:
    """Reject a card that is partly out of frame, because zones are relative to its true corners."""
    photo_size = np.array(pixels.shape[1::-1])
    width, height = compute_side_lengths(card.corners)
    border_corner_count = (np.abs(card.corners / photo_size - 0.5) > 0.495).any(axis=1).sum()
    is_cropped_to_card = width * height > 0.85 * photo_size.prod()
    has_id_shape = MIN_ID_ASPECT_RATIO < width / height < MAX_ID_ASPECT_RATIO
    if not has_id_shape or (border_corner_count >= 2 and not is_cropped_to_card):
        raise UnusablePhotoError(
            "partly-in-view",
            "The zones cannot be positioned because the image does not show a complete card. "
            "Retake the photo with all four corners visible.",
            "Alternatively, crop it to the card and use --whole-image.",
        )


def _find_card_hulls(probabilities: ProbabilityMaps) -> list[FloatArray]:
    """Return the convex hull of each candidate in normalized coordinates, largest first.

    Where cards touch, each pixel is assigned to the nearest interior component.
    """
    card_mask, interior_mask = (
        cv2.resize(probability, None, fx=4, fy=4) > 0.5
        for probability in (probabilities.card, probabilities.interior)
    )
    _, component_map, statistics, _ = cv2.connectedComponentsWithStats(
        (interior_mask & card_mask).view(np.uint8)
    )
    areas = statistics[1:, cv2.CC_STAT_AREA]
    labels = 1 + np.flatnonzero(areas >= MIN_INTERIOR_AREA_FRACTION * areas.max(initial=0))
    regions = [card_mask]
    if len(labels) > 1:
        distances = [
            cv2.distanceTransform((component_map != label).view(np.uint8), cv2.DIST_L2, 3)
            for label in labels
        ]
        nearest_index = np.argmin(distances, axis=0)
        regions = [card_mask & (nearest_index == index) for index in range(len(labels))]
    contours = [
        contour
        for region in regions
        for contour in find_contours(region)
        if cv2.contourArea(contour) >= MIN_AREA_FRACTION * card_mask.size
    ]
    if not contours:
        raise create_not_an_id_error()
    hulls = map(cv2.convexHull, sorted(contours, key=cv2.contourArea, reverse=True))
    return [np.asarray((hull[:, 0] + 0.5) / card_mask.shape[::-1], np.float64) for hull in hulls]


def _detect_cards_in_hull(
    pixels: PixelArray, hull: FloatArray, segmenter: Segmenter
) -> list[DetectedCard]:
    """Return the card in `hull`, or the two cards or pages that the coarse pass merged."""
    candidate = _refine_card(pixels, hull, segmenter)
    cards = _split_pair(pixels, candidate, segmenter) if _is_pair(candidate) else [candidate]
    return [card for card in cards if _is_plausible_card(card)]


def _refine_card(pixels: PixelArray, outline: FloatArray, segmenter: Segmenter) -> DetectedCard:
    """Run the fine pass on the card whose approximate `outline` is given in photo coordinates."""
    corners = order_corners(cv2.boxPoints(cv2.minAreaRect(outline.astype(np.float32))))
    for _ in range(MAX_REFINEMENT_STEPS):
        if max(compute_side_lengths(corners)) < MIN_CARD_WIDTH_PIXELS:
            raise _create_small_candidate_error(pixels, corners, segmenter)
        padded_corners = transform_points(
            UNIT_SQUARE * (1 + 2 * PADDING_FRACTION) - PADDING_FRACTION,
            compute_homography(UNIT_SQUARE, corners),
        )
        rectified = rectify_quadrilateral(pixels, padded_corners, RECTIFIED_WIDTH_PIXELS)
        probabilities = segmenter.segment_image(rectified.pixels, FINE_TOKEN_COUNT)
        normalized_corners = _fit_quadrilateral(_find_card_hulls(probabilities)[0])
        corners = order_corners(
            transform_points(normalized_corners * rectified.size, rectified.homography_to_photo)
        )
        card = DetectedCard(corners, False, rectified, probabilities)
        # Iterate if the card exceeds the rectified image or occupies too little of it.
        area_fraction = cv2.contourArea(normalized_corners.astype(np.float32))
        border_corner_count = (np.abs(normalized_corners - 0.5).max(axis=1) > 0.49).sum()
        if area_fraction > 0.55 and border_corner_count < 2:
            break
    return card


def _fit_quadrilateral(hull: FloatArray) -> FloatArray:
    """Return the tightest quadrilateral that encloses `hull`, in normalized coordinates."""
    points = (1000 * hull).astype(np.float32)
    vertices = cv2.approxPolyN(points, 4)[0] if len(points) > 4 else points
    if len(vertices) != 4:
        raise create_not_an_id_error()
    return np.asarray(vertices, dtype=np.float64).reshape(4, 2) / 1000


def _create_small_candidate_error(
    pixels: PixelArray, corners: FloatArray, segmenter: Segmenter
) -> UnusablePhotoError:
    """Return `too-small` if the candidate is a card with a portrait, and `not-an-id` otherwise."""
    width, height = compute_side_lengths(corners)
    if height < MIN_SIDE_PIXELS or width > MAX_SMALL_CARD_ASPECT_RATIO * height:
        return create_not_an_id_error()
    rectified = rectify_quadrilateral(pixels, corners, RECTIFIED_WIDTH_PIXELS)
    probabilities = segmenter.segment_image(rectified.pixels, FINE_TOKEN_COUNT)
    has_portrait = MIN_FACE_FRACTION < (probabilities.face > 0.9).mean() < MAX_FACE_FRACTION
    if probabilities.card.mean() < 0.75 or not has_portrait:
        return create_not_an_id_error()
    return UnusablePhotoError(
        "too-small",
        f"The card is less than {MIN_CARD_WIDTH_PIXELS} px wide. "
        "Retake the photo at a shorter distance.",
    )


def _is_pair(card: DetectedCard) -> bool:
    """Return whether the candidate is two cards or pages.

    An adjacent pair is too elongated for a single card. A stacked pair has a lower aspect ratio
    than a card in portrait format, and its portrait is aligned with the long side.
    """
    width, height = compute_side_lengths(card.corners)
    if width > MIN_ADJACENT_PAIR_ASPECT_RATIO * height:
        return True
    if width > MAX_STACKED_PAIR_ASPECT_RATIO * height:
        return False
    face_mask = cv2.resize(card.probabilities.face, card.rectified.size) > 0.5
    contours = find_contours(face_mask)
    if not contours:
        return False
    _, _, face_width, face_height = cv2.boundingRect(max(contours, key=cv2.contourArea))
    return bool(
        1.1 * face_height < face_width < face_mask.shape[1] / 2
        and face_width * face_height > MIN_FACE_FRACTION * face_mask.size
    )


def _split_pair(pixels: PixelArray, pair: DetectedCard, segmenter: Segmenter) -> list[DetectedCard]:
    """Refine each half of `pair` as a separate card."""
    homography = compute_homography(UNIT_SQUARE, pair.corners)
    cards = []
    for left in (0, 0.5):
        half = order_corners(transform_points(UNIT_SQUARE * (0.5, 1) + (left, 0), homography))
        with suppress(UnusablePhotoError):
            card = _refine_card(pixels, half, segmenter)
            # If the fold is not visible, the refinement of one page expands onto the other.
            area = np.prod(compute_side_lengths(card.corners))
            has_expanded = area > 1.15 * np.prod(compute_side_lengths(half))
            cards.append(replace(card, corners=half) if has_expanded else card)
    return cards


def _is_plausible_card(card: DetectedCard) -> bool:
    width, height = compute_side_lengths(card.corners)
    return (
        width < MIN_ADJACENT_PAIR_ASPECT_RATIO * height
        and card.compute_coverage(card.probabilities.card > 0.5) > MIN_CARD_COVERAGE
    )


def _contains_center(card: DetectedCard, candidate: DetectedCard) -> bool:
    center = candidate.corners.mean(axis=0).tolist()
    return cv2.pointPolygonTest(card.corners.astype(np.float32), center, False) > 0
