"""Shared fixtures. Heavy imports are local, so that `pytest --light` needs no torch or browser."""

import logging
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from patchid.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None)
settings.load_profile("seeded")

TESTS_DIRECTORY = Path(__file__).parent
LIGHT_DIRECTORIES = (
    "common",
    "server",
    "client/datasets",
    "client/feature_store",
    "client/node",
    "client/training",
)
HEAVY_SUFFIXES = ("_browser.py", "_photos.py")
HEAVY_FIXTURES = {"specimen_directory", "browser"}

# EasyOCR reads this on import. It then finds the packaged weights, and verifies their hash.
if find_spec("easyocr_en_models"):
    import easyocr_en_models

    EASYOCR_HOME = tempfile.TemporaryDirectory()
    Path(EASYOCR_HOME.name, "model").symlink_to(easyocr_en_models.model_dir())
    os.environ["EASYOCR_MODULE_PATH"] = EASYOCR_HOME.name


def pytest_addoption(parser):
    parser.addoption("--light", action="store_true", help="skip tests that need torch or a browser")


def pytest_ignore_collect(collection_path, config):
    if not config.getoption("--light") or not collection_path.match("test_*.py"):
        return None
    is_light = any(collection_path.is_relative_to(TESTS_DIRECTORY / d) for d in LIGHT_DIRECTORIES)
    return True if not is_light or collection_path.name.endswith(HEAVY_SUFFIXES) else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--light"):
        items[:] = [item for item in items if HEAVY_FIXTURES.isdisjoint(item.fixturenames)]


@pytest.fixture(scope="session")
def specimen_directory(tmp_path_factory):
    from patchid_simulations.synthetic.dataset import SpecimenSettings, write_specimens

    directory = tmp_path_factory.mktemp("data") / "specimens"
    write_specimens(directory, SpecimenSettings(cardholders=12, seed=1))
    return directory


@pytest.fixture(scope="session")
def specimen_store(specimen_directory):
    from patchid import prepare

    directory = specimen_directory.with_name("store")
    prepare(specimen_directory, directory, max_patches=24)
    return directory


@pytest.fixture(scope="session")
def specimen_run(specimen_store):
    """A run directory, as `simulate` writes it."""
    from patchid import simulate

    simulate(specimen_store, sites=2, out=(directory := specimen_store.with_name("run")))
    return directory


@pytest.fixture(scope="session")
def model_file(specimen_run):
    return specimen_run / "model.safetensors"


@pytest.fixture(scope="session")
def detector(model_file):
    from patchid import Detector

    return Detector.load(str(model_file))


@pytest.fixture
def run_cli(capsys):
    """Run a command that must succeed, and return its standard output."""

    def run(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_code == 0, captured.err
        return captured.out

    return run


@pytest.fixture
def run_cli_expect_error(capsys):
    """Run a command that must fail with a one-line message, and return its PatchIDError."""
    errors = []

    def capture_error(record):
        errors.extend([record.error] if hasattr(record, "error") else [])
        return True

    def run(*arguments):
        errors.clear()
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_code == 1
        assert captured.out == ""
        *progress, message = captured.err.strip().splitlines()
        assert all("%|" not in line and "Traceback" not in line for line in progress)
        assert message.startswith("patchid: ")
        (error,) = errors
        assert error.code != "error", f"no error code: {error}"
        return error

    logging.getLogger("patchid").addFilter(capture_error)
    yield run
    logging.getLogger("patchid").removeFilter(capture_error)


@pytest.fixture(scope="module")
def browser():
    from browser import launch_chromium

    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A script error or a Content Security Policy violation fails the test."""
    with browser.new_context(ignore_https_errors=True) as context:
        new_page, errors = context.new_page(), []
        new_page.on("pageerror", lambda error: errors.append(error))
        new_page.on(
            "console", lambda line: "Security Policy" in line.text and errors.append(line.text)
        )
        yield new_page
    assert errors == []
