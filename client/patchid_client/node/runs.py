"""A site's models: `runs/N` for its Nth training, with symlinks by model id and to the latest.

The site numbers the directories and computes the ids, so no path contains input from the server.
"""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from patchid_client.feature_store.model_log import record_model
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import create_private_directory, symlink_atomically, write_atomically
from patchid_common.model.model_file import BEST_MODEL_FILE, MODEL_FILE, Model
from patchid_common.protocol.config import TrainingConfig

CONFIG_FILE, _REVISION_FILE = "plan.json", "edition.txt"


class RunRegistry:
    def __init__(self, site_directory: Path) -> None:
        self._runs_directory = site_directory / "runs"
        self._models_directory = site_directory / "models"
        self.latest = site_directory / "latest"
        self.lock = FileLock(site_directory / "runs.lock", mode=0o600)
        """Held during personalization, so that a concurrent erasure reports the new model."""

    def list_directories(self) -> list[Path]:
        """List the run directories, oldest first."""
        models = self._runs_directory.glob(f"*/{MODEL_FILE}")
        directories = (path.parent for path in models if path.parent.name.isdecimal())
        return sorted(directories, key=lambda directory: int(directory.name))

    def save_run(
        self, training_number: int, store_revision: int, config: TrainingConfig, model: Model
    ) -> None:
        # A recreated site counts from 1 again, and may have restored its earlier runs.
        number = max([training_number, *(int(run.name) + 1 for run in self.list_directories())])
        create_private_directory(self._runs_directory)
        create_private_directory(directory := self._runs_directory / str(number))
        write_atomically(directory / _REVISION_FILE, str(store_revision).encode())
        config_json = config.model_dump_json(exclude={"model", "previous_model"})
        write_atomically(directory / CONFIG_FILE, config_json.encode())
        write_atomically(directory / MODEL_FILE, model.to_bytes())
        self._link_model(directory, model)
        symlink_atomically(self.latest, directory)

    def save_best_model(self, run_directory: Path, model: Model) -> None:
        """Link the model that the site should use: a personalized one, or the delivered one."""
        name = f"tuned-{model.id}.safetensors" if model.description.tuning else MODEL_FILE
        if not (path := run_directory / name).exists():
            write_atomically(path, model.to_bytes())
        symlink_atomically(run_directory / BEST_MODEL_FILE, path)

    def record_models(self, store_directory: Path) -> None:
        """Link each model by its id, and add it to the store's model log."""
        directories = self.list_directories()
        if directories and not self.latest.exists():
            symlink_atomically(self.latest, directories[-1])
        for directory in directories:
            for path in (directory / MODEL_FILE, *sorted(directory.glob("tuned-*.safetensors"))):
                self._record_model(store_directory, path)

    def _record_model(self, store_directory: Path, path: Path) -> None:
        try:
            model = Model.load(path)
        except PatchIDError as error:
            logger.warning(error)
            return
        # A model is recorded even if its run's other files are corrupt, so that erasure reports it.
        split_rule, revision = None, None
        with suppress(PatchIDError):
            split_rule = load_training_config(path.parent).split
        with suppress(OSError, ValueError):
            revision_path = path.with_name(_REVISION_FILE)
            revision = int(revision_path.read_text()) if revision_path.exists() else 0
        # A personalized model also contains what its base model learned from that revision.
        record_model(store_directory, model.id, path, revision, split_rule)
        if personalization := model.description.tuning:
            record_model(store_directory, model.id, path, personalization.edition, split_rule)
        else:
            self._link_model(path.parent, model)

    def _link_model(self, run_directory: Path, model: Model) -> None:
        create_private_directory(self._models_directory)
        symlink_atomically(self._models_directory / model.id, run_directory)
        if not (run_directory / BEST_MODEL_FILE).exists():
            self.save_best_model(run_directory, model)


def load_training_config(run_directory: Path) -> TrainingConfig:
    path = run_directory / CONFIG_FILE
    try:
        return TrainingConfig.model_validate(json.loads(path.read_bytes()) | {"model": None})
    except OSError, TypeError, ValueError:
        raise PatchIDError(
            f"{path} is missing or corrupt. Restore it, or train again.", code="run-corrupt"
        ) from None
