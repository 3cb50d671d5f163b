"""Evaluates the local, federated and personalized models of a site on its local test photos."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.personalization import personalize_model, train_local_baseline
from patchid_common.config.splits import TEST
from patchid_common.metrics.evaluator import BootstrapEvaluator
from patchid_common.metrics.intervals import Rate, compute_unseen_fraction_bound
from patchid_common.metrics.scores import Scores
from patchid_server.algorithms.results import TrainedModel
from patchid_server.reporting.results import LocalMetrics, PerSiteResult
from patchid_simulations.experiments.evaluation import compute_test_scores, has_both_test_classes

LOCAL_BASELINE_THRESHOLD = 0.5

type FoldScores = dict[int, tuple[Scores, float | None]]
"""Patch scores and the decision threshold, by fold index."""


def evaluate_site(
    site_name: str, dataset: FeatureDataset, federated_models: Sequence[TrainedModel]
) -> PerSiteResult:
    """Train the local and personalized models as a deployed site does, and evaluate all three.

    Folds in which the site's test split lacks a class are skipped.
    """
    dataset = replace(dataset)  # A new instance, so that its cached batches are freed on return.
    local: FoldScores = {}
    federated: FoldScores = {}
    personalized: FoldScores = {}
    personalized_fold_count = 0
    for fold_index, trained in enumerate(federated_models):
        config = trained.config.model_copy(
            update={"species": dataset.store.species, "privacy": None}
        )
        if not has_both_test_classes(dataset, config.split):
            continue
        personalized_model = personalize_model(dataset, config, trained.model, site_name).model
        personalized_fold_count += personalized_model is not trained.model
        for fold_scores, model in ((federated, trained.model), (personalized, personalized_model)):
            scores = compute_test_scores(dataset, config, model)
            fold_scores[fold_index] = scores, model.description.threshold
        if (local_head := train_local_baseline(dataset, config)) is not None:
            (scores,) = dataset.compute_scores(TEST, config, local_head[None])
            local[fold_index] = scores, LOCAL_BASELINE_THRESHOLD
    if not federated:
        return PerSiteResult()

    federated_documents = _create_document_evaluator(federated.values())
    personalized_documents = _create_document_evaluator(personalized.values())
    result = PerSiteResult(
        federated=_compute_local_metrics(federated, federated_documents),
        tuned=_compute_local_metrics(personalized, personalized_documents),
        folds_tuned=personalized_fold_count,
        tuning_gain=_compute_gain(federated_documents, personalized_documents),
    )
    if local:
        local_documents = _create_document_evaluator(local.values())
        paired_documents = _create_document_evaluator(personalized[index] for index in local)
        result.alone = _compute_local_metrics(local, local_documents)
        result.gain = _compute_gain(local_documents, paired_documents)
    return result


def _create_document_evaluator(folds: Iterable[tuple[Scores, float | None]]) -> BootstrapEvaluator:
    return BootstrapEvaluator([(scores.fuse_patches(), threshold) for scores, threshold in folds])


def _compute_local_metrics(
    fold_scores: FoldScores, document_evaluator: BootstrapEvaluator
) -> LocalMetrics:
    return LocalMetrics(
        patch=BootstrapEvaluator(list(fold_scores.values())).compute_metrics(),
        document=document_evaluator.compute_metrics(),
    )


def _compute_gain(baseline: BootstrapEvaluator, candidate: BootstrapEvaluator) -> Rate:
    """Compute the EER reduction from `baseline` to `candidate`, with a paired interval.

    As for an error rate, the interval is widened to cover a subpopulation that is absent from the
    site's few test cardholders.
    """
    gain = baseline.compute_eer_difference(candidate)
    unseen_fraction = compute_unseen_fraction_bound(gain.cardholders or 0)
    observed_gain = gain.value * (1 - unseen_fraction)
    lower = min(gain.interval[0], observed_gain - unseen_fraction)
    upper = max(gain.interval[1], observed_gain + unseen_fraction)
    return replace(gain, interval=(lower, upper))
