"""Collects the results of all methods of a simulation into a `Run`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from patchid_client.feature_store.erasure import register_model
from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.metrics.intervals import average_rates
from patchid_common.metrics.scores import sum_unassessed_counts
from patchid_common.model.model_file import MODEL_FILE, Model
from patchid_server.algorithms.results import RunResult, TrainedModel
from patchid_server.reporting.results import AblationResult, PerSiteResult, Results, SiteSummary
from patchid_server.reporting.run_directory import serialize_run, write_run
from patchid_server.reporting.summary import format_results, select_sites_with_gain
from patchid_simulations.experiments.evaluation import PooledEvaluation, has_both_test_classes
from patchid_simulations.experiments.shortcuts import check_shortcuts
from patchid_simulations.runtime.settings import SimulationSettings

type FoldModels = Sequence[TrainedModel | None]
"""One model per fold, or None for a fold whose training or validation split lacks a class."""


@dataclass(frozen=True, repr=False)
class Run:
    """The output of `simulate` or `compare`. Printing it shows the summary.

    Attributes:
        model: The federated model, from the first fold if there are several.
        results: The content of `results.json`, with its keys as attributes.
        files: The content of the run directory, by file name.
        store: The feature store that the model was trained on.
    """

    model: Model
    results: Results
    files: Mapping[str, bytes] = field(compare=False)
    store: Store = field(compare=False)

    def __repr__(self) -> str:
        return format_results(self.results)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Add the model to the store's log, and write the run directory to the path `folder`.

        Raises:
            PatchIDError: If one of the model's cardholders has since been erased from the store.
        """
        run_directory, provenance = Path(folder).expanduser(), self.model.description.origin
        assert provenance
        register_model(self.store, self.model.id, run_directory / MODEL_FILE, provenance.split)
        write_run(run_directory, self.files)


class Comparison:
    """Evaluates each method against the federated one. Every sequence has one entry per fold."""

    def __init__(
        self,
        settings: SimulationSettings,
        datasets: Mapping[str, FeatureDataset],
        federated_results: Sequence[RunResult],
        centralized_models: Sequence[TrainedModel] | None,
    ) -> None:
        self._datasets = datasets
        self._store = store = next(iter(datasets.values())).store
        self._pooled_dataset = FeatureDataset(store, store.photos)
        self._federated_models = [result.trained for result in federated_results]

        federated = PooledEvaluation(self._federated_models, self._pooled_dataset)
        self._evaluations = {"federated": federated}
        centralized = None
        if centralized_models:
            centralized = PooledEvaluation(centralized_models, self._pooled_dataset)
            self._evaluations["centralized"] = centralized
        methods = {"federated": federated.summarize_federated(federated_results, centralized)}
        if centralized:
            methods["centralized"] = centralized.summarize()

        # Prefer the manifest's sites: they are the photos' sources, unlike a random partition.
        has_site_labels = any(photo.labels.site for photo in store.photos)
        simulated_site_by_key = {
            photo.key: name for name, dataset in datasets.items() for photo in dataset.photos
        }
        photo_sites = [
            photo.labels.site if has_site_labels else simulated_site_by_key[photo.key]
            for photo in store.photos
        ]
        self._model = _set_roster(self._federated_models[0].model, tuple(datasets))
        self.results = Results(
            model=self._model.id,
            origin=self._model.description.origin,
            input=store.directory.resolve().name,
            synthetic=store.synthetic,
            methods=methods,
            settings=settings.get_reported_options(len(datasets)),
            recipe=store.recipe,
            privacy=self._model.description.privacy,
            cannot_assess=sum_unassessed_counts(
                *(result.test.unassessed for result in federated_results)
            ),
            changed=federated.compute_augmented_rates(),
            sites={name: _summarize_site(dataset) for name, dataset in datasets.items()},
            shortcuts=check_shortcuts(
                store.photos, photo_sites, simulated_sites=not has_site_labels
            ),
        )

    def create_run(self) -> Run:
        """Serialize the model, the results and each method's test scores."""
        score_files = {
            name: evaluation.serialize_scores() for name, evaluation in self._evaluations.items()
        }
        files = serialize_run(self._model, self.results, score_files)
        return Run(self._model, self.results, files, self._store)

    def add_strategy(self, strategy_name: str, fold_results: Sequence[RunResult]) -> None:
        """Add a federated run with another strategy."""
        fold_models = [result.trained for result in fold_results]
        evaluation = PooledEvaluation(fold_models, self._pooled_dataset)
        self._evaluations[strategy_name] = evaluation
        self.results.methods[strategy_name] = evaluation.summarize_federated(
            fold_results, self._evaluations.get("centralized")
        )

    def add_single_site(self, site_name: str, fold_models: FoldModels) -> None:
        """Add models trained on one site, and test them on all sites."""
        self.results.alone[site_name] = self._evaluate_ablation(fold_models, self._pooled_dataset)

    def add_per_site_results(self, site_results: Mapping[str, PerSiteResult]) -> None:
        """Add each site's results on its local test photos, and their mean gain."""
        self.results.at_home.update(site_results)
        sites_with_gain = select_sites_with_gain(self.results).values()
        if gains := [result.gain for result in sites_with_gain if result.gain]:
            self.results.gain = average_rates(gains, self._federated_models[0].config.overlap.any)

    def add_unseen_species(self, species: str, fold_models: FoldModels) -> None:
        """Add models trained without `species`, and test them on it and on bona fide photos."""
        test_dataset = self._pooled_dataset.filter_photos(
            lambda photo: photo.labels.species in ("", species)
        )
        self.results.unseen_species[species] = self._evaluate_ablation(fold_models, test_dataset)

    def add_unseen_site(self, site_name: str, fold_models: FoldModels) -> None:
        """Add models trained without a site, and test them on it.

        If the site lacks a class, the other sites' test photos of that class are used.
        """
        site_photos = self._datasets[site_name].photos
        site_keys = {photo.key for photo in site_photos}
        site_classes = {photo.labels.is_attack for photo in site_photos}
        test_dataset = self._pooled_dataset.filter_photos(
            lambda photo: photo.key in site_keys or photo.labels.is_attack not in site_classes
        )
        self.results.unseen_sites[site_name] = self._evaluate_ablation(fold_models, test_dataset)

    def _evaluate_ablation(
        self, fold_models: FoldModels, test_dataset: FeatureDataset
    ) -> AblationResult | None:
        """Compare with the federated models, on the folds with a model and both test classes."""
        model_pairs = [
            (ablated, federated)
            for ablated, federated in zip(fold_models, self._federated_models, strict=True)
            if ablated and has_both_test_classes(test_dataset, ablated.config.split)
        ]
        if not model_pairs:
            return None
        ablated, federated = (
            PooledEvaluation(models, test_dataset) for models in zip(*model_pairs, strict=True)
        )
        if test_dataset is self._pooled_dataset and len(model_pairs) == len(fold_models):
            federated = self._evaluations["federated"]  # Equivalent, and its scores are cached.
        return ablated.compare_with_federated(federated)


def _set_roster(model: Model, site_names: tuple[str, ...]) -> Model:
    """Record the site names in the model's provenance. Flower knows only their node ids."""
    metadata = model.description
    assert metadata.origin
    provenance = metadata.origin.model_copy(update={"roster": site_names})
    return replace(model, description=metadata.model_copy(update={"origin": provenance}))


def _summarize_site(dataset: FeatureDataset) -> SiteSummary:
    species_counts = Counter(photo.labels.species for photo in dataset.photos)
    return SiteSummary(
        cardholders=len(dataset.cardholders),
        patches=sum(photo.patch_count for photo in dataset.photos),
        bona_fide=species_counts.pop("", 0),
        attacks=dict(sorted(species_counts.items())),
    )
