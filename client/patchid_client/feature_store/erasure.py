"""Erases cardholders from a store, and ensures that every model that used them is reported."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from patchid_client.feature_store.history import History, Usage
from patchid_client.feature_store.model_log import ModelRecord, record_model
from patchid_client.feature_store.reader import Store, is_store, read_store_recipe
from patchid_client.feature_store.schema import connect_database, read_format_version
from patchid_client.feature_store.writer import open_store_writer
from patchid_common.config.labels import normalize_cardholder_id
from patchid_common.config.splits import SplitRule
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.tables import InvalidCellError


@dataclass(frozen=True)
class ErasureResult:
    """The outcome of `erase_cardholders`."""

    photo_count: int
    affected_models: list[tuple[ModelRecord, Usage]]
    """Each model that used an erased cardholder, with its most severe usage of any of them."""


def normalize_cardholder_ids(cardholders: Collection[str], option_name: str) -> dict[str, str]:
    """Map the stored form of each id to the form that the option `option_name` was given."""
    try:
        return {normalize_cardholder_id(value): value for value in cardholders}
    except InvalidCellError as error:
        raise PatchIDError(f"Invalid {option_name}: {error}", code=error.code) from None


def erase_cardholders(directory: Path, cardholders: Collection[str]) -> ErasureResult:
    """Delete the features, labels and file names of `cardholders`. Their photos are not needed.

    The function is idempotent: a repeated call completes an interrupted one, and reports the models
    again.

    Raises:
        PatchIDError: If any id is invalid or was never in the store. No one is erased in that case.
    """
    input_by_id = normalize_cardholder_ids(cardholders, "--cardholder")
    with open_store_writer(directory, read_store_recipe(directory), directory) as writer:
        # Features of an unknown cardholder could be those of the ids that are reported as unknown.
        if orphan_count := writer.discard_uncommitted_photos(retain_staged=True):
            logger.warning(
                f"Deleted the features of {orphan_count} photo(s) that an earlier release left "
                "after an interrupted or rejected update. Their cardholders are unknown."
            )
        keys_by_id = writer.read_cardholder_keys(input_by_id)
        absent_ids = [name for name in input_by_id if not keys_by_id[name]]
        if unknown_ids := [
            input_by_id[name]
            for name in absent_ids
            if not writer.history.is_former_cardholder(name)
        ]:
            raise PatchIDError(
                f"Erasure aborted: the store {directory} has no cardholder "
                f"{', '.join(map(repr, unknown_ids))}. Use the id from the manifest.",
                code="unknown-cardholder",
            )
        for name in absent_ids:
            logger.warning(
                f"The photos of {input_by_id[name]!r} were already removed. If that id was "
                "corrected, also erase the current one."
            )
        records, digests = writer.list_records(), writer.read_pixel_digests()
        stored_keys = digests.keys() | {record.key for record in records}
        erased_keys = stored_keys & set[str]().union(*keys_by_id.values())
        retained = [record for record in records if record.labels.cardholder not in input_by_id]
        writer.commit_index(writer.source, retained, erased_keys_by_id=keys_by_id)
        # The log is read after the commit. `register_model` relies on that order.
        affected_models = writer.history.find_affected_models(input_by_id)
    return ErasureResult(len({digests.get(key, key) for key in erased_keys}), affected_models)


def register_model(store: Store, model_id: str, model_path: Path, split_rule: SplitRule) -> None:
    """Add a model of `store` to the model log. Call this before the model is written.

    Raises:
        PatchIDError: If one of the cardholders of `store` was erased after it was opened. That
            erasure could not report the model, so it must not be written.
    """
    _check_no_erasure(store)
    try:
        record_model(store.directory, model_id, model_path, store.revision, split_rule)
    except OSError:
        logger.warning(
            f"{store.directory} is read-only, so `patchid erase` will not list this model."
        )
    # A concurrent erasure has either committed by now, or will read the new record.
    _check_no_erasure(store)


def _check_no_erasure(store: Store) -> None:
    if not is_store(store.directory):
        return
    with connect_database(store.directory) as database:
        if read_format_version(database) < 4:
            return
        if History(database, store.directory).has_erased_cardholder_in_revision(store.revision):
            raise PatchIDError(
                f"The model was not saved: it uses a cardholder who was erased from "
                f"{store.directory} after the training started. Train again.",
                code="cardholder-erased",
            )
