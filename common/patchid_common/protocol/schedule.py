"""The order and number of a training's requests. The server announces it and sites enforce it."""

from typing import NamedTuple, Self

from pydantic import PositiveInt, model_validator

from patchid_common.config.settings import Settings
from patchid_common.protocol.requests import RequestType

MAX_ROUNDS = {
    RequestType.LOCAL_STEP: 1,
    RequestType.WHITENED_STEP: 50,
    RequestType.NEWTON_TERMS: 50,
    RequestType.ADAM_EPOCH: 300,
    RequestType.NOISY_STEP: 1000,
    RequestType.GIVEN_MODEL: 10,
    RequestType.NOISY_GIVEN_MODEL: 10,
}
"""The limits of a deployed site."""
MAX_CLASS_RECOUNTS = 2
ADAPTIVE_STEPS = RequestType.WHITENED_STEP, RequestType.NEWTON_TERMS, RequestType.ADAM_EPOCH
"""Their replies are nonlinear functions of heads that the server chooses, without noise."""


class Stage(NamedTuple):
    request_type: RequestType
    min_count: int = 1
    max_count: int = 1


class Schedule(Settings):
    step: RequestType
    """The request that each training round repeats. It determines the other stages."""
    rounds: PositiveInt
    evaluates_previous: bool = False
    """Whether a private training has a separate round for the previous model."""
    has_setup: bool = False
    """Whether the schedule includes the setup request, which no deployed site accepts."""

    @model_validator(mode="after")
    def _validate_step(self) -> Self:
        if self.step not in MAX_ROUNDS:
            raise ValueError(f"no algorithm repeats the request {self.step}")
        return self

    @property
    def stages(self) -> list[Stage]:
        # These algorithms validate a step's result in the next round.
        extra_round = self.step in (RequestType.ADAM_EPOCH, RequestType.NEWTON_TERMS)
        steps = Stage(self.step, 1, self.rounds + extra_round)
        statistics, preflight = Stage(RequestType.CENSUS), Stage(RequestType.CONSENT)
        test = Stage(RequestType.TEST)
        match self.step:
            case RequestType.LOCAL_STEP:
                moments = Stage(RequestType.GROUP_MOMENTS)
                return [statistics, moments, steps, Stage(RequestType.VALIDATION), test]
            case RequestType.GIVEN_MODEL:
                return [statistics, steps]
            case RequestType.NOISY_GIVEN_MODEL:
                return [preflight, steps]
            case RequestType.NOISY_STEP:
                return [
                    preflight,
                    Stage(RequestType.NOISY_CENSUS),
                    Stage(RequestType.NOISY_CLASSES, 0, MAX_CLASS_RECOUNTS),
                    Stage(RequestType.NOISY_MOMENTS, 0),
                    Stage(RequestType.NOISY_LOCAL_STEP, 0),
                    steps,
                    Stage(RequestType.NOISY_VALIDATION),
                    Stage(RequestType.NOISY_GIVEN_MODEL, 0, self.evaluates_previous),
                    Stage(RequestType.NOISY_TEST),
                ]
            case RequestType.WHITENED_STEP:
                return [statistics, Stage(RequestType.MOMENTS), steps, test]
            case _:
                return [statistics, steps, Stage(RequestType.MOMENTS, 0), test]

    @property
    def max_round_count(self) -> int:
        return sum(stage.max_count for stage in self.stages) + self.has_setup

    def is_valid_prefix(self, request_types: list[RequestType]) -> bool:
        """Return whether a training can begin with `request_types`."""
        remaining = request_types
        for request_type, min_count, max_count in self.stages:
            mismatches = (index for index, other in enumerate(remaining) if other != request_type)
            count = next(mismatches, len(remaining))
            remaining = remaining[count:]
            if count > max_count or (remaining and count < min_count):
                return False
        return not remaining
