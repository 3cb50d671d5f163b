import sys
from pathlib import Path

import pytest

from patchid_client.anonymization.ocr import EasyOCRDetector, _locate_easyocr_directory


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """An empty home directory, which EasyOCR uses by default."""
    (directory := tmp_path / "home").mkdir()
    for module_name in ("easyocr.config", "easyocr.easyocr"):
        monkeypatch.setattr(f"{module_name}.MODULE_PATH", str(directory / ".EasyOCR"))
    for variable in ("EASYOCR_MODULE_PATH", "PATCHID_WEIGHTS"):
        monkeypatch.delenv(variable, raising=False)
    return directory


def test_easyocr_leaves_home_directory_and_import_path_unchanged(home_directory):
    weights_directory = Path(pytest.importorskip("easyocr_en_models").model_dir())
    import_path = list(sys.path)
    EasyOCRDetector(weights_directory, "cpu")
    assert not list(home_directory.iterdir())
    assert sys.path == import_path


@pytest.mark.usefixtures("home_directory")
def test_easyocr_downloads_to_hugging_face_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    assert _locate_easyocr_directory(None) == tmp_path / "cache/easyocr"
