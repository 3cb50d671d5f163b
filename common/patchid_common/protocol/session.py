"""What a site and the server exchange outside of training rounds. None of it comes from a store.

The URL paths, field names and bundle components are part of the wire format.
"""

from pydantic import BaseModel, Field

HEARTBEAT_URL_PATH = "/v1/patchid/greeting"
FEDERATION_URL_PATH = "/v1/patchid/federation"
HEARTBEAT_INTERVAL_SECONDS = 2

BUNDLE_COMPONENTS = {"serverapp": "patchid_server.app:app", "clientapp": "patchid_client.app:app"}
"""The components of the Flower app bundle that identifies a deployed run.

These strings are hashed and never imported: each side runs the PatchID that it installed. A site
rejects a run whose bundle hash differs from its own, so a change here is a protocol change.
"""


class PolicySummary(BaseModel):
    """The fields of a site's policy that determine which training runs it accepts.

    Attributes:
        budget: The site's total epsilon, or None if it does not require differential privacy.
        min_cardholders: The minimum number of cardholders that the site's store must contain.
        trainings_a_day: The maximum number of training runs per day.
        allow_unmasked: Whether the site replies without secure aggregation.
        allow_adaptive: Whether the site participates in adaptive strategies without noise.
    """

    budget: float | None = Field(allow_inf_nan=False)
    min_cardholders: int
    trainings_a_day: int
    allow_unmasked: bool
    allow_adaptive: bool = False


class Heartbeat(BaseModel):
    """A site's periodic status message. Unknown fields are ignored, because releases may differ.

    Attributes:
        release: The site's PatchID version.
        protocol: The site's protocol version.
        accepted: The digest of the federation file that the site has accepted.
        halted: Whether the site rejects all requests until its operator intervenes.
        terms: A summary of the site's policy.
    """

    release: str = Field(max_length=64)
    protocol: int
    accepted: str = Field(max_length=64)
    halted: bool
    terms: PolicySummary
