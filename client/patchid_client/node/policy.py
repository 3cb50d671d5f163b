"""A site's policy, which it enforces on every request."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from patchid_client.node.cohorts import CohortLimits
from patchid_common.config.settings import TomlSettings, define_option
from patchid_common.io.tables import DecimalParser
from patchid_common.privacy.accounting import DEFAULT_DELTA
from patchid_common.protocol.config import MIN_GROUP_SIZE

POLICY_FILE = "policy.toml"
MIN_CARDHOLDERS = 20
"""A fifth are test and a sixth validation cardholders. With fewer, those aggregates would often
describe three people or fewer, and the other sites could subtract their replies from the total."""


class Policy(TomlSettings):
    header_comment = (
        "# `budget` limits what this site's replies reveal in differentially private trainings.\n"
        "# It does not cover earlier trainings without differential privacy, and the budgets of a\n"
        "# cardholder's other sites add to it. See `patchid client status`.\n"
    )

    format: Literal[1, 2, 3] = 3
    store: Path
    """Absolute, or relative to the site directory."""
    min_cardholders: PositiveInt = define_option(
        MIN_CARDHOLDERS, "N", "minimum cardholder count required to participate"
    )
    trainings_a_day: PositiveInt = define_option(20, "N", "maximum trainings per 24 hours")
    allow_unmasked: bool = define_option(False, None, "allow replies without secure aggregation")
    allow_adaptive: bool = define_option(
        False,
        None,
        "allow iterative strategies without noise, from which features can be recovered",
    )
    budget: float | None = define_option(
        None,
        "EPSILON",
        "require differential privacy, with this lifetime budget for this site's replies",
        ge=0.01,
        le=1000,
    )
    max_epsilon: float = Field(default=10, ge=0.01, le=1000)
    """The maximum epsilon per private training, if there is no `budget`."""
    max_total_epsilon: float = Field(default=50, ge=0.01, le=1000)
    """Over all private trainings, if there is no `budget`. Repetition would average noise away."""
    max_evaluations_per_cardholder: PositiveInt = 64
    """The different models that may score a cardholder without noise. Each reveals one direction
    of their features."""
    min_group_size: PositiveInt | None = None
    """The default is a quarter of `min_cardholders`, and from 2 to `MIN_GROUP_SIZE`."""
    max_bpcer: float | None = Field(default=None, gt=0, lt=1)
    """If set, the site's bona fide photos determine the threshold of each personalized model."""
    delta: float = Field(default=DEFAULT_DELTA, ge=1e-12, le=1e-3)

    @property
    def cohort_limits(self) -> CohortLimits:
        group_size = self.min_group_size or min(max(self.min_cardholders // 4, 2), MIN_GROUP_SIZE)
        return CohortLimits(group_size, cohort_size=2 * group_size)

    @field_validator("max_bpcer", mode="before")
    @classmethod
    def _parse_percentage(cls, value: object) -> object:
        return DecimalParser().parse(value.replace(" ", "")) if isinstance(value, str) else value


def resolve_store_directory(directory: Path) -> Path:
    """Return the store of a site directory. Any other path is returned unchanged."""
    if not (directory / POLICY_FILE).is_file():
        return directory
    return directory / Policy.load(directory / POLICY_FILE).store.expanduser()


def find_site_directory(directory: Path) -> Path | None:
    """Return `directory` if it is a site directory, or its parent if it is that site's store."""
    if (directory / POLICY_FILE).is_file():
        return directory
    parent = directory.resolve().parent
    is_site_store = resolve_store_directory(parent).resolve() == directory.resolve() != parent
    return parent if is_site_store else None
