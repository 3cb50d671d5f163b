"""The training options of `simulate`, `compare`, `server train` and Flower's run config."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar, Self

from flwr.serverapp.strategy import QFedAvg, Strategy
from pydantic import InstanceOf, NonNegativeInt, PositiveInt

from patchid_common.config.settings import Settings, define_option
from patchid_common.errors import PatchIDError
from patchid_common.model.metadata import PRIVATE_STRATEGY
from patchid_common.privacy.accounting import DEFAULT_DELTA, DPGuarantee
from patchid_common.protocol.config import (
    LEARNING_RATE,
    MAX_EPOCHS,
    WHITENED_LEARNING_RATE,
    LocalTrainingConfig,
)
from patchid_server.algorithms import dp_gradient_descent, local_adam, strategy_spec
from patchid_server.algorithms.base import Algorithm
from patchid_server.algorithms.local_adam import LocalAdam
from patchid_server.algorithms.registry import ALGORITHMS, DEFAULT_ALGORITHM

_DEFAULT_ROUNDS = ", ".join(f"{entry.rounds} for {name}" for name, entry in ALGORITHMS.items())


class TrainingSettings(Settings):
    has_both_classes: ClassVar[bool] = False
    """Whether both classes are known to be present before round 1, as in a simulation."""
    is_deployment: ClassVar[bool] = False

    strategy: str | InstanceOf[Strategy] | None = define_option(
        None,
        "S",
        f"{', '.join(ALGORITHMS)}, a Flower strategy such as 'FedTrimmedAvg(beta=0.3)', or in a "
        "simulation module:Class (default: fedavg)",
    )
    rounds: PositiveInt | None = define_option(
        None,
        "N",
        f"maximum training rounds (default: {_DEFAULT_ROUNDS}, {local_adam.DEFAULT_ROUNDS} for a "
        f"Flower strategy or {local_adam.WHITENED_ROUNDS} with --whiten, "
        f"{dp_gradient_descent.DEFAULT_ROUNDS} with --epsilon)",
    )
    whiten: bool = define_option(False, None, "run a Flower strategy in whitened coordinates")
    learning_rate: float | None = define_option(
        None,
        "R",
        f"learning rate of local Adam (default: {LEARNING_RATE}, or {WHITENED_LEARNING_RATE} with "
        "--whiten)",
        gt=0,
        le=10,
    )
    local_epochs: PositiveInt | None = define_option(
        None, "N", "local Adam epochs per round (default: 1)", le=MAX_EPOCHS
    )
    seed: NonNegativeInt = define_option(0, "S", "seed of the cardholder split")
    secure_aggregation: bool = define_option(
        False, None, "mask each site's replies, as in a deployment"
    )
    epsilon: float | None = define_option(
        None, "E", "train with cardholder-level differential privacy", le=100
    )
    delta: float | None = define_option(
        None, "D", f"delta for --epsilon (default: {DEFAULT_DELTA})"
    )
    sites_per_cardholder: PositiveInt | None = define_option(
        None,
        "K",
        "maximum number of sites that hold one cardholder (default: all, or as partitioned)",
    )

    def create_algorithm(self) -> Algorithm:
        """Build the selected algorithm, and reject the options that do not apply to it."""
        strategy = self._get_strategy()
        default_rate = WHITENED_LEARNING_RATE if self.whiten else LEARNING_RATE
        local_config = LocalTrainingConfig(
            self.learning_rate or default_rate, self.local_epochs or 1
        )
        algorithm = ALGORITHMS.get(strategy) if isinstance(strategy, str) else None
        if algorithm is None:
            algorithm = self._wrap_flower_strategy(strategy)
        elif self.whiten:
            raise PatchIDError(
                f"--whiten applies to Flower strategies such as FedAvg, not to {strategy}.",
                code="whiten-unsupported",
            )
        if isinstance(algorithm, LocalAdam):
            algorithm = replace(algorithm, local_config=local_config)
        elif self.learning_rate or self.local_epochs:
            raise PatchIDError(
                f"{strategy} has no learning rate or local epochs. Use a strategy with local Adam, "
                "such as fedavg-adam or FedAvg.",
                code="local-options-unsupported",
            )
        if self.epsilon is not None:
            algorithm = dp_gradient_descent.DPGradientDescent(
                has_both_classes=self.has_both_classes
            )
        return replace(algorithm, rounds=self.rounds or algorithm.rounds)

    def derive_for_strategy(self, strategy: str) -> TrainingSettings:
        """Return settings for a compared strategy, with the options that apply to it."""
        names = self._list_applicable_options(strategy) | {"secure_aggregation"}
        names |= set() if strategy in ALGORITHMS else {"rounds"}
        return TrainingSettings(strategy=strategy, **{name: getattr(self, name) for name in names})

    def drop_comparison_options(self, other_strategies: Iterable[str]) -> Self:
        """Reset the options that apply only to `other_strategies`."""
        names = set().union(*map(self._list_applicable_options, other_strategies))
        names -= self._list_applicable_options(self._get_strategy())
        fields = type(self).model_fields
        return self.model_copy(update={name: fields[name].default for name in names})

    def create_dp_guarantee(self, site_count: int, *, overlap: int) -> DPGuarantee | None:
        """`overlap` is the default for `sites_per_cardholder`."""
        if self.epsilon is None:
            if self.delta is not None or self.strategy == PRIVATE_STRATEGY:
                raise PatchIDError(
                    "Differential privacy requires --epsilon.", code="epsilon-missing"
                )
            return None
        if self.strategy not in (None, DEFAULT_ALGORITHM, PRIVATE_STRATEGY):
            name = self.strategy if isinstance(self.strategy, str) else type(self.strategy).__name__
            raise PatchIDError(
                f"{name} cannot bound a cardholder's influence. With --epsilon, omit --strategy.",
                code="strategy-not-private",
            )
        overlap = min(self.sites_per_cardholder or overlap, site_count)
        return DPGuarantee.from_options(dict(self) | {"sites_per_cardholder": overlap})

    def get_reported_options(self, site_count: int) -> dict[str, str | int | float | bool]:
        """Return the options that reproduce the run."""
        options = {name: getattr(self, name) for name in TrainingSettings.model_fields}
        options = {"sites": site_count, **options, "strategy": self.create_algorithm().name}
        return {
            name.replace("_", "-"): value
            for name, value in options.items()
            if value is not None and value is not False
        }

    def _wrap_flower_strategy(self, strategy: str | Strategy) -> LocalAdam:
        if self.is_deployment and (self.whiten or strategy_spec.is_custom_strategy(str(strategy))):
            raise PatchIDError(
                "--whiten and module:Class are available in simulations only.",
                code="simulation-only",
            )
        create_strategy = (
            strategy_spec.parse_strategy_spec(strategy, ALGORITHMS)
            if isinstance(strategy, str)
            else lambda: strategy
        )
        instance = create_strategy()
        class_name = type(instance).__name__
        relays_messages = not self.is_deployment and not self.secure_aggregation
        if self.secure_aggregation and strategy_spec.requires_individual_replies(instance):
            raise PatchIDError(
                f"{class_name} needs each site's reply, which secure aggregation hides. Use an "
                "averaging strategy, or train without secure aggregation.",
                code="individual-replies-required",
            )
        if not relays_messages and isinstance(instance, QFedAvg):
            raise PatchIDError(
                "QFedAvg needs each site's loss, which deployed sites do not send.",
                code="simulation-only",
            )
        if not relays_messages and getattr(instance, "fraction_train", 1) < 1:
            raise PatchIDError(
                f"{class_name} samples sites, but with secure aggregation or in a deployment all "
                "sites participate in every round. Set fraction_train=1.",
                code="sampling-unsupported",
            )
        coordinates = " in whitened coordinates" if self.whiten else ""
        return LocalAdam(
            name=strategy if isinstance(strategy, str) else class_name,
            description=f"{class_name} with local Adam{coordinates}, keeping the last round's head",
            rounds=local_adam.WHITENED_ROUNDS if self.whiten else local_adam.DEFAULT_ROUNDS,
            create_strategy=create_strategy,
            whiten=self.whiten,
            relays_messages=relays_messages,
        )

    def _list_applicable_options(self, strategy: str | Strategy) -> set[str]:
        if not isinstance(strategy, str) or strategy not in ALGORITHMS:
            return {"whiten", "learning_rate", "local_epochs"}
        uses_adam = isinstance(ALGORITHMS[strategy], LocalAdam) and not self.whiten
        return {"learning_rate", "local_epochs"} if uses_adam else set()

    def _get_strategy(self) -> str | Strategy:
        if not self.strategy or self.strategy == PRIVATE_STRATEGY:
            return DEFAULT_ALGORITHM
        return self.strategy
