"""The options of `patchid server train` and `patchid server evaluate`."""

from pathlib import Path
from typing import ClassVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from patchid_common.config.recipe import Recipe
from patchid_common.config.settings import define_option
from patchid_common.errors import PatchIDError
from patchid_common.io.files import require_writable_directory
from patchid_common.model.model_file import MODEL_FILE, Model
from patchid_common.protocol.config import SiteOverlap, TrainingConfig
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.schedule import MAX_ROUNDS
from patchid_server.aggregation.aggregator import DEFAULT_TIMEOUT_SECONDS
from patchid_server.orchestration.settings import TrainingSettings


class DeploymentSettings(TrainingSettings):
    """The options that training and evaluation have in common."""

    is_deployment: ClassVar[bool] = True

    directory: Path
    seed: NonNegativeInt = define_option(0, "S", "split seed; must match the federation file")
    secure_aggregation: bool = define_option(True, None, "mask each site's replies (default: on)")
    timeout: PositiveFloat = define_option(
        DEFAULT_TIMEOUT_SECONDS, "SECONDS", "time limit for each communication round"
    )
    wait: NonNegativeFloat = define_option(
        60, "SECONDS", "time to wait for an unavailable site if a quorum is set"
    )
    restart: bool = define_option(False, None, "discard the checkpoint of an interrupted job")

    def create_training_config(self, federation: FederationFile, site_count: int) -> TrainingConfig:
        """Validate the settings against what sites accept, and build the training config.

        The overlap of cardholders between sites is unknown, so the default assumes the worst case:
        a cardholder may be at every site.
        """
        if site_count < (min_site_count := 2 if self.secure_aggregation else 1):
            raise PatchIDError(
                f"Too few sites are enrolled: {site_count} (minimum: {min_site_count}; secure "
                "aggregation requires 2). Add sites with `patchid server enrol`.",
                code="too-few-sites",
            )
        if "seed" in self.model_fields_set and self.seed != federation.split_seed:
            raise PatchIDError(
                f"--seed {self.seed} differs from the federation's split_seed "
                f"({federation.split_seed}), so sites would reject it. Change split_seed in the "
                "federation file, and have every site accept the new file.",
                code="split-seed-mismatch",
            )
        schedule = self.create_algorithm().schedule
        if schedule.rounds > (max_rounds := MAX_ROUNDS[schedule.step]):
            raise PatchIDError(
                f"--rounds {schedule.rounds} exceeds what sites accept for this strategy (limit: "
                f"{max_rounds}). Pass a lower value.",
                code="too-many-rounds",
            )
        overlap = min(self.sites_per_cardholder or site_count, site_count)
        return TrainingConfig(
            recipe=federation.recipe,
            species=federation.species,
            split=federation.split,
            privacy=self.create_dp_guarantee(site_count, overlap=overlap),
            overlap=SiteOverlap(overlap, overlap, overlap),
        )


class ServerSettings(DeploymentSettings):
    """The options of `patchid server train`, which are also the ServerApp's run config."""

    out: Path = define_option(..., "RUN", "output directory for the model, results and report")
    overwrite: bool = define_option(False, None, "replace an existing model in RUN")
    previous: Path | None = define_option(
        None, "MODEL", "model to compare the new one with, or none (default: the latest)"
    )

    def validate_output_directory(self) -> None:
        if (self.out / MODEL_FILE).exists() and not self.overwrite:
            raise PatchIDError(
                f"{self.out} already contains a model. Pass a different --out, or --overwrite.",
                code="output-exists",
            )
        require_writable_directory(self.out)

    def load_previous_model(self, latest_path: Path, recipe: Recipe) -> Model | None:
        """Load `previous` if it is set, or else the latest model if it uses `recipe`."""
        if self.previous:
            is_disabled = str(self.previous) == "none"
            return None if is_disabled else load_compatible_model(self.previous, recipe)
        model = Model.load(latest_path) if latest_path.exists() else None
        return model if model and model.description.recipe == recipe else None


def load_compatible_model(path: Path, recipe: Recipe) -> Model:
    """Load a model that sites can evaluate on features extracted with `recipe`."""
    model = Model.load(path)
    if differences := model.description.recipe.describe_differences(recipe):
        raise PatchIDError(
            f"The recipe of {path} differs from the federation's ({differences}), so the sites "
            "cannot evaluate it on their stores.",
            code="recipe-mismatch",
        )
    return model
