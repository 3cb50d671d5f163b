import pytest
from flwr.serverapp.strategy import FedAvgM

import patchid
from patchid.cli import main
from patchid_simulations.experiments.api import SimulationOptions
from patchid_simulations.runtime.settings import SimulationSettings
from stores import create_gaussian_store


def test_simulation_options_match_settings_fields():
    option_names = SimulationOptions.__annotations__.keys()
    assert option_names == SimulationSettings.model_fields.keys() - {"store"}


def test_in_process_command_matches_python_api_without_subprocess(tmp_path, monkeypatch, capsys):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=14)
    monkeypatch.setattr(
        "subprocess.Popen.__init__", lambda *_, **__: pytest.fail("Unexpected subprocess")
    )
    arguments = ["simulate", str(store.directory), "--out", str(tmp_path / "run"), "--in-process"]
    assert main(arguments) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "augmentation" in line]
    assert len(warnings) == 1
    run = patchid.simulate(store)
    assert patchid.Model.load(tmp_path / "run").id == run.model.id
    assert list(run.results.methods) == ["federated", "centralized"]
    assert not {"folds", "methods"} & run.results.settings.keys()


def test_simulate_uses_strategy_object_without_copying(tmp_path):
    strategy = FedAvgM(server_momentum=0.5, fraction_evaluate=0)
    store = create_gaussian_store(tmp_path / "store", cardholder_count=14)
    patchid.simulate(store, sites=2, strategy=strategy, rounds=2)
    assert strategy.momentum_vector is not None


@pytest.mark.parametrize(
    ("store_options", "options", "expected_code"),
    [
        ({"species": ("print", "screen")}, (), "class-missing"),
        ({"cardholder_count": 2}, (), "too-few-cardholders"),
        ({"cardholder_count": 8}, ("--sites", 9), "too-few-cardholders-for-sites"),
        ({"cardholder_count": 8}, ("--sites", 0), "invalid-site-count"),
        ({"cardholder_count": 8}, ("--seed", -1), "settings-invalid"),
        ({"cardholder_count": 8}, ("--alpha", 1), "alpha-without-dirichlet"),
        (None, (), "store-not-found"),
    ],
)
def test_simulate_rejects_invalid_input_before_starting_flower(
    run_cli_expect_error, tmp_path, store_options, options, expected_code
):
    if store_options:
        create_gaussian_store(tmp_path / "store", **store_options)
    run_directory = tmp_path / "run"
    error = run_cli_expect_error("simulate", tmp_path / "store", "--out", run_directory, *options)
    assert error.code == expected_code
    assert not run_directory.exists()
