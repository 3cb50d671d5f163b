"""The model log: the models that were trained from a store. It contains no cardholder ids.

It is a separate file, because training opens the database for reading only.
"""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from patchid_client.feature_store.schema import MODEL_LOG_FILE, compute_checksum
from patchid_common.config.settings import Settings
from patchid_common.config.splits import SplitRule


class ModelRecord(Settings):
    """One line of the model log. The field names are stored keys.

    A personalized model has one record for its own training, and one for that of its base model.
    """

    model: str
    """The model id."""
    path: str
    """The path at which the model was first saved."""
    edition: int | None
    """The store's revision at training time, or None if that is unknown."""
    split: SplitRule | None
    """None if the rule is unknown."""

    @property
    def training_key(self) -> str:
        """A stored key, which is equal for all models that used the same photos in the same way."""
        rule = self.split and (self.split.seed, self.split.folds, self.split.fold, self.split.draw)
        return compute_checksum(repr((self.edition, rule)).encode())

    def is_within_revisions(self, first_revision: int, last_revision: int) -> bool:
        """Check whether the model may have been trained on a revision in this inclusive range."""
        return self.edition is None or first_revision <= self.edition <= last_revision


def read_model_log(store_directory: Path) -> list[ModelRecord]:
    """Read the models that were trained from a store."""
    records = []
    with suppress(FileNotFoundError):
        for line in (store_directory / MODEL_LOG_FILE).read_bytes().splitlines():
            with suppress(ValidationError):  # A crash can leave a truncated line.
                records.append(ModelRecord.model_validate_json(line))
    return records


def record_model(
    store_directory: Path,
    model_id: str,
    model_path: Path,
    revision: int | None,
    split_rule: SplitRule | None,
) -> None:
    """Append a model to the store's model log, unless the log already has the same record.

    Raises:
        OSError: If `store_directory` is read-only.
    """
    unicode_path = os.fsencode(model_path.resolve()).decode(errors="replace")
    record = ModelRecord(model=model_id, path=unicode_path, edition=revision, split=split_rule)
    if record not in read_model_log(store_directory):
        log_path = store_directory / MODEL_LOG_FILE
        log_path.touch(mode=0o600)
        with log_path.open("a", encoding="utf-8") as file:
            file.write(f"\n{record.model_dump_json()}")
            file.flush()
            os.fsync(file.fileno())
