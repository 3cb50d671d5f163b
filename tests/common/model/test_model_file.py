import shutil
from pathlib import Path

import pytest

from patchid_common.errors import PatchIDError
from patchid_common.model.model_file import MODEL_FILE, Model

RELEASED_MODEL_PATH = min((Path(__file__).parents[2] / "released").rglob(MODEL_FILE))


@pytest.mark.parametrize("path", ["~/run", f"~/run/{MODEL_FILE}", Path("~/run")])
def test_load_expands_home_directory(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run").mkdir()
    shutil.copy(RELEASED_MODEL_PATH, tmp_path / "run")
    assert Model.load(path).id == Model.load(RELEASED_MODEL_PATH).id


@pytest.mark.parametrize("path", ["~/missing", "~unknown-user/run"])
def test_load_reports_missing_file(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(PatchIDError) as raised:
        Model.load(path)
    assert raised.value.code == "model-not-found"
