"""`simulate` and `compare`, as called by both the Python API and the commands."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import TypedDict, Unpack

from flwr.serverapp.strategy import Strategy

from patchid_client.feature_store.reader import Store
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_server.algorithms.base import warn_missing_augmentations
from patchid_simulations.experiments.comparison import Comparison, Run
from patchid_simulations.experiments.studies import is_thread_safe, run_studies
from patchid_simulations.partitioning import PartitionScheme
from patchid_simulations.runtime.executor import create_training_executor
from patchid_simulations.runtime.flower_run import train_with_flwr_run
from patchid_simulations.runtime.in_process import train_federated, train_pooled
from patchid_simulations.runtime.settings import SimulationSettings


class SimulationOptions(TypedDict, total=False):
    """The fields of `SimulationSettings` as keyword arguments. None selects the default.

    Type checkers cannot unpack a pydantic model into keywords, so a test keeps the two in sync.
    """

    out: str | os.PathLike[str] | None
    partition: PartitionScheme
    alpha: float | None
    strategy: str | Strategy | None
    rounds: int | None
    whiten: bool
    learning_rate: float | None
    local_epochs: int | None
    seed: int
    secure_aggregation: bool
    epsilon: float | None
    delta: float | None
    sites_per_cardholder: int | None


def simulate(
    store: Store | str | os.PathLike[str],
    *,
    sites: int | None = None,
    flwr_run: bool = False,
    **options: Unpack[SimulationOptions],
) -> Run:
    """Train a federated model on simulated sites, and a centralized baseline on the same split.

    Args:
        store: The feature store to partition, or its directory.
        sites: The number of sites. The default is 4, or the number in the manifest for
            `partition="by-site"`.
        flwr_run: Train through `flwr run` and Ray instead of in this process. The model is the
            same.
        **options: The options of `patchid simulate`, with `_` for `-`. If `out` is set, the run is
            saved there. A `strategy` object is used directly, so it keeps its state afterwards.

    Raises:
        PatchIDError: If an option is invalid for the store, or the training fails.
    """
    settings = _create_settings(store, options)
    store = Store(settings.store_directory)
    datasets_by_site = settings.validate_and_partition(store, sites)
    datasets = list(datasets_by_site.values())
    can_run_concurrently = flwr_run or is_thread_safe(settings, store.recipe)
    with create_training_executor(parallel=store.is_cached and can_run_concurrently) as map_runs:
        baseline_config = settings.create_config_with_split(datasets)
        centralized = map_runs(partial(train_pooled, store, settings), [baseline_config])
        if flwr_run:
            result = train_with_flwr_run(settings, len(datasets))
            store.require_unchanged()
        else:
            unaugmented_count = sum(not dataset.has_augmentations for dataset in datasets)
            warn_missing_augmentations(store.recipe, unaugmented_count)
            logger.info("Training: federated and centralized")
            result = train_federated(datasets, settings.create_training_config(datasets), settings)
        comparison = Comparison(settings, datasets_by_site, [result], list(centralized))
    return _finalize_run(comparison, settings)


def compare(
    store: Store | str | os.PathLike[str],
    *,
    sites: int | None = None,
    folds: int = 1,
    methods: str | Sequence[str] | None = None,
    **options: Unpack[SimulationOptions],
) -> Run:
    """Compare federated training with other strategies, baselines and ablations, in this process.

    Args:
        store: The feature store to partition, or its directory.
        sites: The number of sites, as for `simulate`.
        folds: The number of cross-validation folds. 1 uses a single held-out test split.
        methods: Study and strategy names, as a sequence or a comma-separated string. The default
            is all studies and all built-in strategies.
        **options: As for `simulate`, except that each training run deep-copies a `strategy` object.

    Raises:
        PatchIDError: If an option or method is invalid for the store, or a training run fails.
    """
    if isinstance(methods, str):
        # A comma inside parentheses separates a strategy's arguments, not two methods.
        methods = [name.strip() for name in re.split(r",(?![^(]*\))", methods) if name.strip()]
    if methods is not None and not methods:
        raise PatchIDError(
            "--methods is empty. List at least one method, or omit the option to run all.",
            code="no-methods",
        )
    settings = _create_settings(store, options)
    return _finalize_run(run_studies(settings, sites, folds, methods), settings)


def _create_settings(
    store: Store | str | os.PathLike[str], options: SimulationOptions
) -> SimulationSettings:
    store_directory = store.directory if isinstance(store, Store) else store
    return SimulationSettings.from_config({**options, "store": store_directory})


def _finalize_run(comparison: Comparison, settings: SimulationSettings) -> Run:
    """Create the run, and save it if `settings.out` is set."""
    run = comparison.create_run()
    if settings.out:
        run.save(settings.out)
    return run
