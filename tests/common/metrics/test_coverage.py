"""Coverage of confidence intervals when cardholders have unequal numbers of photos."""

import numpy as np
import pytest

from patchid_client.training.dataset import FeatureDataset
from patchid_common.metrics.evaluator import evaluate_scores
from patchid_common.metrics.intervals import compute_hoeffding_interval, count_effective_cardholders
from patchid_common.metrics.scores import Scores
from patchid_common.protocol.config import SiteOverlap
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings
from stores import create_gaussian_store, create_training_config

TRIAL_COUNT = 100


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("coverage") / "store")


@pytest.mark.parametrize("true_rate", [0.03, 0.2])
@pytest.mark.parametrize(
    "photo_counts", [[2] * 30, [60] + [1] * 29, [40] * 3 + [2] * 57, list(range(1, 13))]
)
def test_intervals_cover_true_rate_with_fully_correlated_photos(photo_counts, true_rate):
    generator = np.random.default_rng(0)
    cardholders = np.arange(len(photo_counts)).repeat(photo_counts)
    # One attack is appended to the bona fide photos, because evaluation requires both classes.
    groups = np.append(0 * cardholders, 1)
    covered_counts = np.zeros(2)
    for _ in range(TRIAL_COUNT):
        is_rejected = (generator.random(len(photo_counts)) < true_rate)[cardholders]
        values = np.append(is_rejected, 1.0)
        scores = Scores(values, groups, ("a",), np.append(cardholders, 0), None)
        rates = (
            evaluate_scores(scores, threshold=0.5).document.bpcer,
            compute_hoeffding_interval(
                is_rejected.mean(), count_effective_cardholders(cardholders)
            ),
        )
        covered_counts += [rate.interval[0] <= true_rate <= rate.interval[1] for rate in rates]
    assert covered_counts.min() >= 0.93 * TRIAL_COUNT


def test_cardholder_at_several_sites_is_counted_once(store):
    def count_cardholders(partition):
        settings = SimulationSettings(out="", partition=partition, rounds=1)
        datasets = list(settings.partition_store(store, 3).values())
        run = train_federated(datasets, settings.create_training_config(datasets), settings)
        return run.test.document.cardholders, run.trained.model.description.validation.cardholders

    iid_counts = count_cardholders("iid")
    assert count_cardholders("by-attack") == iid_counts
    assert iid_counts[0] == 6


def test_duplicated_site_does_not_narrow_intervals(store):
    dataset, settings = FeatureDataset(store, store.photos), TrainingSettings(rounds=1)
    config = create_training_config(store)
    overlap_config = config.model_copy(update={"overlap": SiteOverlap(2, 2, 2)})
    expected = train_federated([dataset], config, settings).test.document
    actual = train_federated([dataset, dataset], overlap_config, settings).test.document
    assert actual.bpcer.interval == pytest.approx(expected.bpcer.interval)
    assert actual.eer_interval == pytest.approx(expected.eer_interval)
