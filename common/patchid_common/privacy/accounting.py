"""Differential privacy accounting, with the cardholder as the privacy unit.

Every release is a Gaussian mechanism. With noise multiplier s it satisfies mu-Gaussian differential
privacy for mu = 1 / s, and releases compose exactly by adding mu**2 (Dong, Roth and Su, JRSS B,
2022). The conversion to epsilon is that of the analytic Gaussian mechanism (Balle and Wang, ICML
2018).
"""

import math
from collections.abc import Callable
from functools import cache

from pydantic import Field, PositiveInt
from scipy.special import log_ndtr

from patchid_common.config.settings import Settings

DEFAULT_DELTA = 1e-5


class DPGuarantee(Settings):
    epsilon: float = Field(ge=0.01, allow_inf_nan=False)
    delta: float = Field(default=DEFAULT_DELTA, ge=1e-12, le=1e-3)
    sites_per_cardholder: PositiveInt = 1
    """The guarantee covers a cardholder whose photos are at up to this many sites."""

    @property
    def site_budget_mu_squared(self) -> float:
        """What one site may spend on each split.

        The splits are disjoint, so each has the whole budget (parallel composition). A cardholder's
        sites divide it (sequential composition).
        """
        return compute_mu_squared(self.epsilon, self.delta) / self.sites_per_cardholder

    def compose(self, site_mu_squared: float, site_count: int) -> "DPGuarantee":
        """Return the guarantee after each of a cardholder's sites has spent `site_mu_squared`."""
        epsilon = round(compute_epsilon(site_count * site_mu_squared, self.delta), 6)
        return DPGuarantee(epsilon=epsilon, delta=self.delta, sites_per_cardholder=site_count)

    def describe(self) -> str:
        sites = f"{self.sites_per_cardholder} sites" if self.sites_per_cardholder > 1 else "1 site"
        return (
            f"Differentially private per cardholder, with epsilon {self.epsilon:.3g} and delta "
            f"{self.delta:g}. This covers the model and every aggregate that the server received. "
            f"It assumes that a cardholder is at no more than {sites}, under one id at each, and "
            "that those sites add their noise. Other trainings on the same cardholders add to it."
        )


@cache
def compute_mu_squared(epsilon: float, delta: float) -> float:
    """Return the largest mu**2 that satisfies (epsilon, delta)-differential privacy."""
    return _find_root(lambda mu: _compute_delta(mu, epsilon) - delta) ** 2


def compute_epsilon(mu_squared: float, delta: float) -> float:
    mu = math.sqrt(mu_squared)
    if not mu or _compute_delta(mu, 0) <= delta:
        return 0.0
    return _find_root(lambda epsilon: delta - _compute_delta(mu, epsilon))


def exceeds_budget(mu_squared: float, budget: float) -> bool:
    """Compare with a tolerance, so that rounded fractions of a budget can sum to the whole."""
    return not mu_squared <= budget * (1 + 1e-9)


def _compute_delta(mu: float, epsilon: float) -> float:
    """Return the delta of mu-GDP at `epsilon` (Dong, Roth and Su, Corollary 2.13)."""
    first, second = log_ndtr(mu / 2 - epsilon / mu), log_ndtr(-mu / 2 - epsilon / mu)
    return math.exp(first) * -math.expm1(min(epsilon + second - first, 0))


def _find_root(increasing_function: Callable[[float], float]) -> float:
    """Return the root in [1e-15, 1e15]. The search is on a logarithmic scale."""
    from scipy.optimize import brentq  # Imported lazily: only a private training needs it.

    bound = math.log(1e15)
    return math.exp(brentq(lambda x: increasing_function(math.exp(x)), -bound, bound, xtol=1e-14))
