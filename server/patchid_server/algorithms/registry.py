"""PatchID's named algorithms. Options, reports and comparisons all read this registry."""

from patchid_server.algorithms.base import Algorithm
from patchid_server.algorithms.lbfgs import FedAvgLBFGS
from patchid_server.algorithms.local_adam import LocalAdam
from patchid_server.algorithms.newton import Newton
from patchid_server.algorithms.one_step import OneStepFedAvg
from patchid_server.algorithms.strategy_spec import parse_strategy_spec

DEFAULT_ALGORITHM = "fedavg"


def _create_local_adam(name: str, description: str, strategy_spec: str) -> Algorithm:
    create_strategy = parse_strategy_spec(strategy_spec)
    return LocalAdam(
        name=name, description=description, create_strategy=create_strategy, stops_early=True
    )


ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        OneStepFedAvg(
            name=DEFAULT_ALGORITHM,
            description="FedAvg of one local Newton step, scaled to a linear discriminant",
        ),
        FedAvgLBFGS(
            name="fedavg-lbfgs",
            description="FedAvg of one whitened full-batch step, with L-BFGS at the server",
            rounds=7,
        ),
        _create_local_adam(
            "fedavg-adam", "FedAvg of local Adam epochs, with early stopping", "FedAvg"
        ),
        # Adam's steps are so small that the usual proximal weights, of 1 or less, have no effect.
        _create_local_adam(
            "fedprox", "FedProx with local Adam and early stopping", "FedProx(proximal_mu=30.0)"
        ),
        _create_local_adam("fedadam", "FedAdam with local Adam and early stopping", "FedAdam"),
        Newton(
            name="newton",
            description="damped Newton's method on summed gradients and Hessians",
            rounds=50,
        ),
    )
}
