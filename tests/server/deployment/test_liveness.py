"""The heartbeat timeout, with simulated monotonic and wall clocks."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from patchid_common.protocol.session import Heartbeat, PolicySummary
from patchid_server.deployment import liveness
from patchid_server.deployment.liveness import HEARTBEAT_TIMEOUT_SECONDS, LivenessMonitor

DAY_SECONDS = 24 * 3600


class FakeClock:
    def __init__(self):
        self.monotonic_seconds, self.wall_time = 0.0, datetime(2026, 1, 1, tzinfo=UTC)

    def advance_time(self, seconds):
        self.monotonic_seconds += seconds
        self.step_wall_clock(seconds)

    def step_wall_clock(self, seconds):
        self.wall_time += timedelta(seconds=seconds)


@pytest.fixture
def clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(liveness, "time", SimpleNamespace(monotonic=lambda: fake.monotonic_seconds))
    monkeypatch.setattr(liveness, "datetime", SimpleNamespace(now=lambda _: fake.wall_time))
    return fake


@pytest.fixture
def monitor(clock):
    monitor = LivenessMonitor()
    monitor.record_activity("bank")
    return monitor


def is_online(monitor):
    monitor.expire_inactive_sites()
    return monitor.get_sites()["bank"].online


@pytest.mark.parametrize(
    ("inactive_seconds", "expected"),
    [
        (HEARTBEAT_TIMEOUT_SECONDS - 0.1, True),
        (HEARTBEAT_TIMEOUT_SECONDS, False),
        (DAY_SECONDS + 1, False),
    ],
)
def test_site_is_online_only_within_timeout(monitor, clock, inactive_seconds, expected):
    clock.advance_time(inactive_seconds)
    assert is_online(monitor) is expected


@pytest.mark.parametrize("step_seconds", [-1, -3600, 3600])
def test_wall_clock_step_does_not_affect_timeout(monitor, clock, step_seconds):
    clock.step_wall_clock(step_seconds)
    assert is_online(monitor)
    clock.advance_time(HEARTBEAT_TIMEOUT_SECONDS)
    assert not is_online(monitor)


def test_activity_restores_site_and_keeps_last_heartbeat(monitor, clock):
    policy = PolicySummary(budget=None, min_cardholders=3, trainings_a_day=1, allow_unmasked=False)
    heartbeat = Heartbeat(release="1", protocol=4, accepted="", halted=False, terms=policy)
    monitor.record_activity("bank", heartbeat)
    clock.advance_time(HEARTBEAT_TIMEOUT_SECONDS)
    assert not is_online(monitor)
    monitor.record_activity("bank")
    assert is_online(monitor)
    assert monitor.get_sites()["bank"].greeting == heartbeat
    assert monitor.get_sites()["bank"].last_seen == clock.wall_time
