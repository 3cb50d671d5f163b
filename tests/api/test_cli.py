import pydoc
import subprocess
import sys

import pytest

import patchid
from patchid import cli
from stores import create_gaussian_store


def get_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_command_prints_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"usage: patchid {command}" in capsys.readouterr().out


def test_create_parser_loads_every_command_by_default():
    parser = cli.create_parser()
    assert parser.parse_args(["evaluate", "scores.csv", "--json"]).json
    assert parser.parse_args(["prepare", "photos", "--out", "store"]).run


def test_module_entry_point_prints_version():
    output = subprocess.check_output([sys.executable, "-m", "patchid", "--version"], text=True)
    assert output == f"patchid {patchid.__version__}\n"


def test_evaluate_imports_no_flower_torch_or_pydantic():
    modules = get_imported_modules("from patchid.cli import main; main(['evaluate', 'absent.csv'])")
    assert "numpy" in modules
    assert not modules & {"flwr", "torch", "pydantic"}


def test_flower_apps_import_no_torch_or_imaging_library():
    modules = get_imported_modules(
        "import patchid_simulations.server_app, patchid_simulations.client_app"
    )
    assert {"patchid_client.training.dispatch", "patchid_server.orchestration.run"} <= modules
    assert not modules & {"torch", "cv2", "PIL"}


def test_missing_extra_error_gives_install_command(run_cli_expect_error, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    error = run_cli_expect_error("prepare", "photos", "--out", "store")
    assert error.code == "extra-missing"
    assert '".[client]"' in str(error)


def test_server_init_requires_client_extra_only_for_timm_backbone(
    run_cli, run_cli_expect_error, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "timm", None)
    arguments = "server", "init", tmp_path / "server", "--address", "localhost:1", "--backbone"
    assert run_cli_expect_error(*arguments, "resnet50").code == "extra-missing"
    run_cli(*arguments, "resnet18")


def test_simulate_requires_ray_only_for_flwr_run(
    run_cli, run_cli_expect_error, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "ray", None)
    store = create_gaussian_store(tmp_path / "store", cardholder_count=12).directory
    assert "Centralized" in run_cli("simulate", store, "--out", tmp_path / "run", "--in-process")
    error = run_cli_expect_error("simulate", store, "--out", tmp_path / "flower")
    assert error.code == "extra-missing"
    assert '".[simulation]"' in str(error)


def test_api_help_renders_without_client_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    text = pydoc.plain(pydoc.render_doc(patchid))
    assert "evaluate(" in text
    assert "class Detector" not in text


@pytest.mark.parametrize(
    ("option", "value", "expected_code", "expected_text"),
    [
        ("--max-patches", 0, "settings-invalid", "max-patches"),
        ("--backbone", "vgg", "backbone-unknown", "dinov2, resnet18, vit-b16"),
    ],
)
def test_prepare_rejects_invalid_option(
    run_cli_expect_error, tmp_path, option, value, expected_code, expected_text
):
    error = run_cli_expect_error("prepare", tmp_path, "--out", tmp_path / "store", option, value)
    assert error.code == expected_code
    assert expected_text in str(error)
