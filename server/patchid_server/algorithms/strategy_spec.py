"""Parses a strategy spec such as `FedTrimmedAvg(beta=0.3)` or `my_module:MyStrategy`."""

import ast
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from flwr.serverapp import strategy as flower

from patchid_common.errors import PatchIDError
from patchid_server.algorithms.strategy_runner import capture_flower_logs

_AVERAGING_STRATEGIES = (
    flower.FedAvg,
    flower.FedAvgM,
    flower.FedAdagrad,
    flower.FedAdam,
    flower.FedYogi,
)
FLOWER_STRATEGIES: dict[str, type[flower.Strategy]] = {
    strategy_class.__name__: strategy_class
    for strategy_class in (
        *_AVERAGING_STRATEGIES,
        *(flower.FedProx, flower.FedMedian, flower.FedTrimmedAvg),
        *(flower.Krum, flower.MultiKrum, flower.Bulyan, flower.QFedAvg),
    )
}
CALLER_DIRECTORY_ENV = "PATCHID_CALLER_DIRECTORY"
"""Set for a ServerApp whose working directory is not that of the command."""
# Flower's defaults would wait for a second site, and add an evaluation to every round.
_DEFAULT_ARGUMENTS = {"min_train_nodes": 1, "min_available_nodes": 1, "min_evaluate_nodes": 1}
_DEFAULT_ARGUMENTS |= {"fraction_evaluate": 0}


def is_custom_strategy(spec: str) -> bool:
    return ":" in spec.partition("(")[0]


def parse_strategy_spec(
    spec: str, other_names: Iterable[str] = ()
) -> Callable[[], flower.Strategy]:
    """Return a factory, since strategies are stateful. Arguments must be literals.

    Args:
        spec: A class name or `module:Class`, with optional keyword arguments.
        other_names: Further valid names, for the error message.
    """
    name, parenthesis, remainder = (part.strip() for part in spec.partition("("))
    try:
        call = ast.parse(f"f({remainder if parenthesis else ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError
        arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except SyntaxError, ValueError:
        raise PatchIDError(
            f"Cannot parse the arguments in {spec!r}. Write them as in FedTrimmedAvg(beta=0.3).",
            code="strategy-syntax",
        ) from None
    is_custom = is_custom_strategy(name)
    strategy_class = _load_custom_class(name) if is_custom else _find_class(name, other_names)
    parameters = inspect.signature(strategy_class).parameters
    defaults = {key: value for key, value in _DEFAULT_ARGUMENTS.items() if key in parameters}

    def create_strategy() -> flower.Strategy:
        try:
            with capture_flower_logs():
                return strategy_class(**defaults | arguments)
        except (TypeError, ValueError) as error:
            raise PatchIDError(
                f"Invalid arguments for {name}: {error}", code="strategy-arguments"
            ) from None

    return create_strategy


def requires_individual_replies(strategy: flower.Strategy) -> bool:
    """Return False only for Flower's aggregations that start from the weighted average."""
    averaging_methods = {averaging.aggregate_train for averaging in _AVERAGING_STRATEGIES}
    return type(strategy).aggregate_train not in averaging_methods


def _find_class(name: str, other_names: Iterable[str]) -> type[flower.Strategy]:
    for class_name, strategy_class in FLOWER_STRATEGIES.items():
        if class_name.casefold() == name.casefold():
            return strategy_class
    raise PatchIDError(
        f"Unknown strategy {name!r}. Use one of {', '.join([*other_names, *FLOWER_STRATEGIES])}, "
        "or module:Class.",
        code="strategy-unknown",
    )


def _load_custom_class(name: str) -> type[flower.Strategy]:
    """The module may be a file path, and may be in the working directory."""
    module, _, attribute = name.rpartition(":")
    directory = Path(os.environ.get(CALLER_DIRECTORY_ENV) or Path.cwd())
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    try:
        loaded: Any = (
            runpy.run_path(str(directory / module))[attribute]
            if module.endswith(".py")
            else resolve_name(name)
        )
    except (ImportError, OSError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise PatchIDError(
            f"Cannot load {name}: {error}. Check the module and class names.",
            code="strategy-import-failed",
        ) from None
    if not (isinstance(loaded, type) and issubclass(loaded, flower.Strategy)):
        raise PatchIDError(
            f"{name} is not a subclass of flwr.serverapp.strategy.Strategy.",
            code="not-a-strategy",
        )
    return loaded
