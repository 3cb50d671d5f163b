"""The schema of `results.json`. Field names are its keys, and rates are fold-averaged fractions."""

import datetime

from pydantic import BaseModel

from patchid_common.config.recipe import Recipe
from patchid_common.metrics.augmentations import AugmentationRates
from patchid_common.metrics.evaluator import ErrorMetrics
from patchid_common.metrics.intervals import PairedComparison, Rate
from patchid_common.metrics.scores import UnassessedCount
from patchid_common.model.metadata import Provenance
from patchid_common.privacy.accounting import DPGuarantee


class ProgressPoint(BaseModel):
    """The test patch EER that results if training stops at the given communication cost."""

    exchanges: int
    bytes: int
    patch_eer: float


class MethodResult(BaseModel):
    """A training method's test metrics, at the threshold selected on the validation split."""

    patch: ErrorMetrics
    document: ErrorMetrics
    exchanges: int
    """The number of communication rounds, as the maximum over the folds."""
    bytes: int
    """The total size of the arrays sent to and from one site."""
    strategy: str
    algorithm: str = ""
    penalty: float
    # The remaining fields require pooled scores, so only a simulation sets them.
    above_centralized: dict[str, Rate] = {}
    """For "patch" and "document", the EER minus the centralized EER, with a paired interval."""
    histogram_eer: dict[str, float] = {}
    det: dict[str, list[tuple[float, float]]] = {}
    progress: list[ProgressPoint] = []
    exchanges_to_match: int | None = None
    """The rounds, including the test, after which the EER stays within 0.005 of centralized."""


class SiteSummary(BaseModel):
    """The size of a site's dataset. `bona_fide` and `attacks` count photos."""

    cardholders: int
    patches: int
    bona_fide: int
    attacks: dict[str, int]


class AblationResult(BaseModel):
    """A head trained on a subset of the photos, and the federated head, on the same test set."""

    patch_eer: Rate
    document_eer: Rate
    federated_document_eer: Rate
    patch_difference: Rate


class ShortcutResult(BaseModel):
    """How well one metadata attribute of a photo predicts its label, without the pixels."""

    eer: Rate
    gives_label_away: bool
    simulated: bool = False
    """Whether the simulation assigned the attribute, so that it has no effect on the pixels."""


class ModelComparison(BaseModel):
    """The metrics of one of several models that were evaluated on the same test cardholders."""

    model: str
    date: datetime.date | None
    patch: ErrorMetrics
    document: ErrorMetrics
    changed: dict[str, AugmentationRates]
    cannot_assess: dict[str, UnassessedCount]
    against_first: PairedComparison | None
    flattered: bool
    """Whether test data may have leaked into training, because the model used a different split."""


class LocalMetrics(BaseModel):
    """A head's metrics on the test split of a single site."""

    patch: ErrorMetrics
    document: ErrorMetrics


class PerSiteResult(BaseModel):
    """The local, federated and personalized heads on one site's test split.

    A field is None if the site has too few photos to train or to evaluate that head.
    """

    alone: LocalMetrics | None = None
    federated: LocalMetrics | None = None
    tuned: LocalMetrics | None = None
    """The personalized head, or the federated head in folds where validation preferred that."""
    folds_tuned: int = 0
    gain: Rate | None = None
    """The document EER of the local head minus that of `tuned`, with a paired interval."""
    tuning_gain: Rate | None = None
    """The document EER of the federated head minus that of `tuned`, with a paired interval."""


class Results(BaseModel):
    """The contents of `results.json`."""

    format: int = 1
    model: str | None = None
    """The id of the run's model."""
    input: str = ""
    """The name of the store, or the federation's address."""
    origin: Provenance | None = None
    synthetic: bool
    methods: dict[str, MethodResult]
    settings: dict[str, str | bool | int | float]
    recipe: Recipe
    privacy: DPGuarantee | None = None
    """The privacy loss of the federated training."""
    cannot_assess: dict[str, UnassessedCount] = {}
    """Test photos with the verdict cannot-assess. Those with a score are included in the rates."""
    changed: dict[str, AugmentationRates] = {}
    """The federated model's error rates on augmented test photos, by augmentation type."""
    sites: dict[str, SiteSummary] = {}
    shortcuts: dict[str, ShortcutResult] = {}
    compared: list[ModelComparison] = []
    """The previous model, followed by this run's model."""
    at_home: dict[str, PerSiteResult] = {}
    gain: Rate | None = None
    """The mean gain over the sites that have enough test cardholders."""
    # A value is None if no fold had both classes in both the training and the test split.
    alone: dict[str, AblationResult | None] = {}
    unseen_species: dict[str, AblationResult | None] = {}
    unseen_sites: dict[str, AblationResult | None] = {}
