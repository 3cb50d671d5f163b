"""Tests of the checkout as a Flower app. They start a real SuperLink and Ray."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from patchid_simulations.runtime.bundle import APP_COMPONENTS
from patchid_simulations.runtime.settings import SimulationSettings
from patchid_simulations.runtime.superlink import start_private_superlink
from stores import create_gaussian_store

CHECKOUT = Path(__file__).parents[3]


def run_flower_app(app_directory, run_config):
    """Run `flwr run .` in `app_directory` on a private SuperLink, and return its output."""
    command = ["flwr", "run", ".", "--stream", "--run-config", run_config]
    with start_private_superlink() as superlink:
        return subprocess.check_output(
            command, cwd=app_directory, env=superlink.environment, text=True
        )


def test_flwr_run_trains_from_checkout(tmp_path):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=12)
    run_config = f"store='{store.directory}' out='{tmp_path}/run' strategy='fedavg-adam' rounds=2"
    assert "Centralized" in run_flower_app(CHECKOUT, run_config)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["methods"]["federated"]["strategy"] == "fedavg-adam"
    assert len(results["sites"]) == 2


@pytest.mark.slow
def test_flwr_run_stops_if_checkout_differs_from_installation(tmp_path):
    checkout = tmp_path / "checkout"
    for package in ("common", "client", "server", "simulations"):
        shutil.copytree(CHECKOUT / package, checkout / package)
    shutil.copy(CHECKOUT / "pyproject.toml", checkout)
    edited_path = "common/patchid_common/model/head.py"
    with (checkout / edited_path).open("a") as file:
        file.write("EDITED = True\n")
    assert edited_path in run_flower_app(checkout, f"out='{tmp_path}/run'")
    assert not (tmp_path / "run").exists()


def test_pyproject_matches_app_components_and_default_settings():
    app = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    assert app["components"] == APP_COMPONENTS
    config_keys = {key.replace("-", "_") for key in app["config"]}
    assert config_keys == SimulationSettings.model_fields.keys()
    assert SimulationSettings.from_options(app["config"]) == SimulationSettings(out="runs/flwr")
