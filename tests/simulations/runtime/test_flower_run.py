"""Tests of `patchid simulate` through `flwr run`. They start a real SuperLink and Ray."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import patchid
from patchid_client.feature_store.reader import Store
from patchid_common.model.model_file import Model
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings
from stores import create_gaussian_store

PATCHID_EXECUTABLE = Path(sys.executable).with_name("patchid")
RUN_TIMEOUT_SECONDS = 300
SAMPLING_INTERVAL_SECONDS = 0.3
CUSTOM_STRATEGY_SOURCE = """
from flwr.serverapp.strategy import FedMedian

class Sampled(FedMedian):
    def __init__(self, fraction):
        super().__init__(fraction_train=fraction)
"""


class MonitoredCommand:
    """A `patchid` process whose descendants and their remote addresses are recorded."""

    def __init__(self, *arguments, cwd):
        self.process = psutil.Popen(
            [PATCHID_EXECUTABLE, *map(str, arguments)],
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.descendants, self.remote_hosts, self.process_names = set(), set(), set()

    def monitor_until(self, condition=lambda: False):
        """Sample the process tree until the command exits or `condition()` is true."""
        deadline = time.monotonic() + RUN_TIMEOUT_SECONDS
        while self.process.poll() is None and not condition():
            assert time.monotonic() < deadline
            with suppress(psutil.NoSuchProcess):
                for child in self.process.children(recursive=True):
                    self.descendants.add(child)
                    self.process_names.add(child.name())
                    addresses = (connection.raddr for connection in child.net_connections())
                    self.remote_hosts |= {address.ip for address in addresses if address}
            time.sleep(SAMPLING_INTERVAL_SECONDS)

    def get_running_descendants(self):
        _, alive = psutil.wait_procs(self.descendants, timeout=5)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_simulate_matches_in_process_model_and_terminates_descendants(specimen_store, tmp_path):
    store_name, run_directory = 'it\'s a "store"', tmp_path / "my run"
    (tmp_path / store_name).symlink_to(specimen_store)
    options = ("--out", "my run", "--partition", "by-attack", "--secure-aggregation", "--seed", 1)
    command = MonitoredCommand("simulate", store_name, *options, cwd=tmp_path)
    command.monitor_until()
    stdout, stderr = command.process.communicate()
    assert command.process.returncode == 0, stderr
    assert "raylet" in command.process_names
    assert not command.get_running_descendants()
    assert {host.removeprefix("::ffff:") for host in command.remote_hosts} == {"127.0.0.1"}

    results = json.loads((run_directory / "results.json").read_text())
    assert results["synthetic"]
    assert stdout.startswith("Synthetic")
    assert "Synthetic" in (run_directory / "report.html").read_text()
    assert results["methods"]["federated"]["exchanges"] <= 10
    for method in ("federated", "centralized"):
        assert f"{results['methods'][method]['patch']['eer']:.1%}" in stdout
        # Chance is 50%. The patch EER has finer resolution, since only eight photos are tested.
        assert results["methods"][method]["patch"]["eer"] < 0.15
        assert results["methods"][method]["document"]["eer"] <= 0.25
    assert "5 of at most 5: test" in stderr

    settings = SimulationSettings(
        out=tmp_path, partition="by-attack", seed=1, secure_aggregation=True
    )
    datasets = list(settings.partition_store(Store(specimen_store), 4).values())
    expected = train_federated(datasets, settings.create_training_config(datasets), settings)
    model = Model.load(run_directory / "model.safetensors")
    assert model.description.synthetic
    assert model.id == expected.trained.model.id


@pytest.mark.slow
def test_site_failure_fails_run_and_preserves_previous_results(tmp_path):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=12)
    with closing(sqlite3.connect(store.directory / "store.sqlite", autocommit=True)) as database:
        database.execute("UPDATE features SET vectors = x'00' WHERE key LIKE '%screen'")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/results.json").write_text("previous")
    command = MonitoredCommand(
        "simulate", "store", "--out", "run", "--partition", "by-attack", cwd=tmp_path
    )
    _, stderr = command.process.communicate(timeout=RUN_TIMEOUT_SECONDS)
    assert command.process.returncode == 1
    assert "site-error" in stderr.splitlines()[-1]
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["previous"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_terminates_all_descendants(tmp_path, signal_number):
    create_gaussian_store(tmp_path / "store", cardholder_count=12)
    command = MonitoredCommand("simulate", "store", "--out", "run", cwd=tmp_path)
    command.monitor_until(lambda: "raylet" in command.process_names)
    os.killpg(command.process.pid, signal_number)
    _, stderr = command.process.communicate(timeout=30)
    assert command.process.returncode in (130, -signal.SIGKILL)
    assert "Traceback" not in stderr
    assert not command.get_running_descendants()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["Krum(num_malicious_nodes=1)", "sampling_strategy:Sampled(fraction=0.6)"]
)
def test_flower_strategy_head_matches_in_process_head(run_cli, tmp_path, monkeypatch, strategy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sampling_strategy.py").write_text(CUSTOM_STRATEGY_SOURCE)
    store = create_gaussian_store(tmp_path / "store")
    options = ("--out", "run", "--sites", 5, "--rounds", 3, "--strategy", strategy)
    run_cli("simulate", store.directory, *options)
    expected = patchid.simulate(store, sites=5, rounds=3, strategy=strategy).model
    assert Model.load("run").head == pytest.approx(expected.head, abs=1e-9)
