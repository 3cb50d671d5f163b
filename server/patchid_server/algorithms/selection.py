"""Selects the head, and so the penalty and the stopping round, from validation histograms."""

from typing import Literal

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.metrics import curves
from patchid_common.metrics.histograms import BIN_EDGES
from patchid_common.metrics.intervals import compute_effective_sample_size
from patchid_common.model import calibration
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import AdamUpdate, ValidationScores
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.results import HeadSnapshot, SelectedHead

type Criterion = Literal["auc", "loss", "last"]
"""The patch AUC plus the augmentation AUC varies less between small validation sets than the EER.
The paper stops on the loss. With "last", the AUC selects only the penalty."""

# With augmentations, a few validation cardholders must not override the usual optimum: a late round
# and this penalty. The margins, divided by the cardholder count, are the AUC gain that an earlier
# round or a tenfold change of the penalty requires.
PRIOR_PENALTY, ROUND_MARGIN, DECADE_MARGIN = 0.01, 0.1, 0.3


class ModelSelector:
    def __init__(
        self, aggregator: Aggregator, config: TrainingConfig, criterion: Criterion
    ) -> None:
        self._aggregator, self._overlap, self._criterion = aggregator, config.overlap, criterion
        self.snapshots: list[HeadSnapshot] = []
        self._best_cost = np.inf

    def update_best(
        self, heads: FloatArray, penalties: FloatArray, scores: ValidationScores
    ) -> None:
        """Consider one round's candidate heads, given their validation scores."""
        if self._criterion == "loss":
            assert isinstance(scores, AdamUpdate)
            costs = scores.validation_loss
        else:
            costs = -curves.compute_auc(*curves.compute_error_curves(scores.patches))
            if scores.augmented.any():
                costs -= curves.compute_auc(*curves.compute_error_curves(scores.augmented))
                cardholder_count = scores.cardholders.min()
                if penalties.all():
                    decades = np.abs(np.log10(penalties / PRIOR_PENALTY))
                    costs += DECADE_MARGIN / cardholder_count * decades
                self._best_cost += ROUND_MARGIN / cardholder_count
        index = int(np.argmin(costs))
        if self._criterion == "last" or costs[index] <= self._best_cost:
            self._best_cost, self._penalty = float(costs[index]), float(penalties[index])
            self._scores, self._index = scores, index
            communication = self._aggregator.round_count, self._aggregator.byte_count
            self.snapshots.append(HeadSnapshot(heads[index].copy(), *communication))

    def get_selected_head(self) -> SelectedHead:
        """Return the best head, with its threshold and validation rates."""
        scores, index = self._scores, self._index
        patches, documents = scores.patches[index], scores.documents[index]
        if (augmented := scores.augmented[index]).any():
            threshold = calibration.estimate_regularized_threshold(
                documents[0], augmented[1], BIN_EDGES, scores.cardholders.min()
            )
        else:
            edge = curves.find_eer_edge(*curves.compute_error_curves(documents))
            threshold = float(BIN_EDGES[edge])
        rows = zip(documents.sum(axis=1), scores.squared_counts, self._overlap, strict=False)
        cardholders = np.array([compute_effective_sample_size(*row) for row in rows])
        rates = calibration.compute_validation_rates(
            patches, documents, cardholders, BIN_EDGES, threshold
        )
        return SelectedHead(
            self.snapshots,
            self._penalty,
            threshold,
            rates,
            scores.by_quality[index],
        )
