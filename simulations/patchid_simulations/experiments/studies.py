"""Schedules the training runs of `compare`. All methods use the same splits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial

from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.recipe import Recipe
from patchid_common.config.splits import TRAIN, VALIDATION
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.protocol.config import TrainingConfig
from patchid_server.algorithms.base import warn_missing_augmentations
from patchid_server.algorithms.registry import ALGORITHMS
from patchid_server.algorithms.results import RunResult, TrainedModel
from patchid_server.orchestration.settings import TrainingSettings
from patchid_server.reporting.results import PerSiteResult
from patchid_simulations.experiments.comparison import Comparison
from patchid_simulations.experiments.per_site import evaluate_site
from patchid_simulations.runtime.executor import MapFunction, create_training_executor
from patchid_simulations.runtime.in_process import (
    train_centralized,
    train_federated,
    train_on_fixed_split,
    train_pooled,
)
from patchid_simulations.runtime.settings import SimulationSettings

STUDY_NAMES = ("federated", "centralized", "at-home", "alone", "unseen-sites", "unseen-species")
MAX_STUDIED_SITES = 12
"""A per-site study costs one training run per site, so it covers only the largest sites."""


def is_thread_safe(settings: TrainingSettings, recipe: Recipe) -> bool:
    """Return whether the algorithm gives reproducible results while other runs are in progress.

    A Flower strategy may sample sites with the global `random` generator, which all threads use.
    """
    return bool(settings.epsilon) or settings.create_algorithm().name in ALGORITHMS


def run_studies(
    settings: SimulationSettings,
    site_count: int | None,
    fold_count: int,
    methods: Sequence[str] | None,
) -> Comparison:
    """Train and evaluate `methods`, or all methods if None.

    The federated method always runs, because it is the reference for the others.

    Raises:
        PatchIDError: If the settings, `fold_count` or a method is invalid for the store.
    """
    store = Store(settings.store_directory)
    if fold_count > 1 and any(photo.labels.split for photo in store.photos):
        raise PatchIDError(
            f"--folds {fold_count} conflicts with the manifest's split column. Omit --folds, or "
            "rerun `patchid prepare` without that column.",
            code="folds-with-fixed-split",
        )
    default_methods = [*STUDY_NAMES, *(() if settings.epsilon else ALGORITHMS)]
    selected_methods = default_methods if methods is None else methods
    strategy_names = [name for name in dict.fromkeys(selected_methods) if name not in STUDY_NAMES]
    federated_settings = settings.drop_comparison_options(strategy_names)
    datasets = federated_settings.validate_and_partition(store, site_count, fold_count)
    # With --epsilon, the strategy name "fedavg" selects the private algorithm.
    federated_strategy = (
        "fedavg" if settings.epsilon else federated_settings.create_algorithm().name
    )
    settings_by_strategy = {
        name: _derive_strategy_settings(settings, name, store.recipe)
        for name in strategy_names
        if name != federated_strategy
    }
    unaugmented_count = sum(not dataset.has_augmentations for dataset in datasets.values())
    warn_missing_augmentations(store.recipe, unaugmented_count)

    # Reading an uncached store already uses all cores.
    parallel = store.is_cached and all(
        is_thread_safe(run_settings, store.recipe)
        for run_settings in (federated_settings, *settings_by_strategy.values())
    )
    with create_training_executor(parallel=parallel) as map_runs:
        runner = _StudyRunner(federated_settings, datasets, fold_count, map_runs)
        comparison = runner.run_methods(selected_methods, settings_by_strategy)

    reported_options = comparison.results.settings
    reported_options["folds"] = fold_count
    if methods is not None:
        reported_options["methods"] = ",".join(methods)
    for strategy_settings in settings_by_strategy.values():
        options = strategy_settings.model_dump(include={"whiten", "learning_rate", "local_epochs"})
        reported_options |= {
            name.replace("_", "-"): value for name, value in options.items() if value
        }
    return comparison


def _derive_strategy_settings(
    settings: TrainingSettings, strategy_name: str, recipe: Recipe
) -> TrainingSettings:
    """Return validated settings for a strategy that `--methods` lists."""
    if settings.epsilon:
        raise PatchIDError(
            f"Method {strategy_name} does not support differential privacy. Remove it from "
            "--methods, or omit --epsilon.",
            code="method-not-private",
        )
    strategy_settings = settings.derive_for_strategy(strategy_name)
    try:
        strategy_settings.create_algorithm()
    except PatchIDError as error:
        raise PatchIDError(
            f"{error} --methods also accepts {', '.join(STUDY_NAMES)}.", code=error.code
        ) from None
    return strategy_settings


class _StudyRunner:
    """Trains each method once per fold.

    Each federated run gets a deep copy of the settings, because a strategy object is stateful.
    """

    def __init__(
        self,
        settings: SimulationSettings,
        datasets: Mapping[str, FeatureDataset],
        fold_count: int,
        map_runs: MapFunction,
    ) -> None:
        self._settings = settings
        self._datasets = datasets
        self._map_runs = map_runs
        self._store = next(iter(datasets.values())).store
        self._fold_configs = [
            settings.create_config_with_split(datasets.values(), fold_count, fold_index)
            for fold_index in range(fold_count)
        ]

    def run_methods(
        self, methods: Sequence[str], settings_by_strategy: Mapping[str, TrainingSettings]
    ) -> Comparison:
        """Submit all independent runs before reading any result, so that no worker is idle."""
        sites_by_size = sorted(self._datasets, key=lambda name: -len(self._datasets[name].photos))
        site_names = [name for name in self._datasets if name in sites_by_size[:MAX_STUDIED_SITES]]

        federated = self._submit_folds("federated", partial(self._train_federated, self._settings))
        centralized = (
            self._submit_folds("centralized", partial(train_pooled, self._store, self._settings))
            if "centralized" in methods
            else ()
        )
        strategy_runs = {
            name: self._submit_folds(name, partial(self._train_federated, settings))
            for name, settings in settings_by_strategy.items()
        }

        def submit_ablation(
            method: str,
            names: Sequence[str],
            title_template: str,
            train: Callable[[str, TrainingConfig], TrainedModel | None],
        ) -> dict[str, Iterator[TrainedModel | None]]:
            return {
                name: self._submit_folds(title_template.format(name), partial(train, name))
                for name in names
                if method in methods
            }

        single_site_runs = submit_ablation("alone", site_names, "only {}", self._train_single_site)
        unseen_site_runs = submit_ablation(
            "unseen-sites", site_names, "without {}", self._train_without_site
        )
        unseen_species_runs = submit_ablation(
            "unseen-species", self._store.species, "without {}", self._train_without_species
        )

        federated_results = list(federated)
        federated_models = [result.trained for result in federated_results]
        evaluated_sites = site_names if "at-home" in methods else []
        site_results = self._map_runs(
            partial(self._evaluate_site, federated_models), evaluated_sites
        )

        comparison = Comparison(
            self._settings, self._datasets, federated_results, list(centralized)
        )
        for name, fold_results in strategy_runs.items():
            comparison.add_strategy(name, list(fold_results))
        for add_ablation, runs in (
            (comparison.add_single_site, single_site_runs),
            (comparison.add_unseen_site, unseen_site_runs),
            (comparison.add_unseen_species, unseen_species_runs),
        ):
            for name, fold_models in runs.items():
                add_ablation(name, list(fold_models))
        comparison.add_per_site_results(dict(zip(evaluated_sites, site_results, strict=True)))
        return comparison

    def _submit_folds[R](self, title: str, train: Callable[[TrainingConfig], R]) -> Iterator[R]:
        def train_fold(config: TrainingConfig) -> R:
            if config.split.fold == 0:
                logger.info(f"Training: {title}")
            return train(config)

        return self._map_runs(train_fold, self._fold_configs)

    def _train_federated(
        self, settings: TrainingSettings, fold_config: TrainingConfig
    ) -> RunResult:
        """Run the full protocol, as a deployment does. It selects the split of `fold_config`."""
        datasets, split = list(self._datasets.values()), fold_config.split
        config = self._settings.create_training_config(datasets, split.folds, split.fold)
        return train_federated(datasets, config, deepcopy(settings))

    def _evaluate_site(
        self, federated_models: Sequence[TrainedModel], site_name: str
    ) -> PerSiteResult:
        logger.info(f"Training: local and personalized models of {site_name}")
        return evaluate_site(site_name, self._datasets[site_name], federated_models)

    def _train_single_site(self, site_name: str, config: TrainingConfig) -> TrainedModel | None:
        """Train on one site, but validate on all, since a site may have no validation photos."""
        pooled_dataset = FeatureDataset(self._store, self._store.photos)
        photos = [
            *self._datasets[site_name].get_split_photos(TRAIN, config.split),
            *pooled_dataset.get_split_photos(VALIDATION, config.split),
        ]
        dataset = FeatureDataset(self._store, photos)
        return train_centralized(dataset, config.allow_float32(), self._settings)

    def _train_without_site(self, site_name: str, config: TrainingConfig) -> TrainedModel | None:
        datasets = [dataset for name, dataset in self._datasets.items() if name != site_name]
        return train_on_fixed_split(datasets, config.allow_float32(), deepcopy(self._settings))

    def _train_without_species(self, species: str, config: TrainingConfig) -> TrainedModel | None:
        datasets = [
            dataset.filter_photos(lambda photo: photo.labels.species != species)
            for dataset in self._datasets.values()
        ]
        return train_on_fixed_split(datasets, config.allow_float32(), deepcopy(self._settings))
