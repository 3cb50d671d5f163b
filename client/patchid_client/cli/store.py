"""The commands `patchid prepare` and `patchid erase`, for a store directory or a site directory."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from patchid_client.cli.photos import LABELLED_INPUT_HELP, add_photo_arguments, print_skipped_photos
from patchid_client.feature_store.erasure import erase_cardholders
from patchid_client.feature_store.history import Usage
from patchid_client.feature_store.model_log import ModelRecord
from patchid_client.feature_store.reader import Store, is_emptied_store
from patchid_client.feature_store.update import PrepareResult
from patchid_client.library import update_store
from patchid_client.node.policy import find_site_directory, resolve_store_directory
from patchid_common.errors import PatchIDError
from patchid_common.io.console import format_table, logger
from patchid_common.model.model_file import Model

_USAGE_DESCRIPTIONS = {
    Usage.TRAINED: "was trained on them",
    Usage.UNKNOWN: "may have been trained on them",
    Usage.VALIDATED: "was validated on them",
    Usage.TESTED: "was only tested on them",
}


def add_prepare_arguments(parser: ArgumentParser) -> None:
    """Define the arguments of `patchid prepare`."""
    add_photo_arguments(parser, LABELLED_INPUT_HELP, "STORE")
    add_update_mode_arguments(parser)
    parser.set_defaults(run=run_prepare)


def add_update_mode_arguments(parser: ArgumentParser) -> None:
    """Define `--add` and `--erase`, which set `mode` to an `UpdateMode`, and `--readmit`."""
    group = parser.add_mutually_exclusive_group()
    help_by_mode = {
        "add": "append INPUT as a new batch, and retain all stored photos",
        "erase": "delete all stored photos that INPUT omits, regardless of their number",
    }
    for mode, help_text in help_by_mode.items():
        group.add_argument(
            f"--{mode}", dest="mode", action="store_const", const=mode, help=help_text
        )
    parser.add_argument(
        "--readmit",
        action="append",
        metavar="ID",
        help="add this erased cardholder again; repeat the option for several",
    )
    parser.set_defaults(mode="update")


def run_prepare(options: Namespace) -> None:
    """Create or update a store, and print a summary."""
    result = update_store(options.input, options.out, options.mode, vars(options))
    print_prepare_summary(result, options.out)


def print_prepare_summary(result: PrepareResult, directory: Path) -> None:
    """Print the skipped files and the photo counts of a store directory or a site directory."""
    print_skipped_photos(result.skipped)
    print(
        f"{_describe_store(resolve_store_directory(directory))} {result.added_count} added, "
        f"{result.unchanged_count} unchanged, {result.erased_count} erased, "
        f"{len(result.skipped)} skipped."
        + (f" {result.refreshed_count} refreshed." if result.refreshed_count else "")
    )


def add_erase_arguments(parser: ArgumentParser) -> None:
    """Define the arguments of `patchid erase`."""
    parser.add_argument(
        "store", type=Path, metavar="STORE", help="a store directory, or a site directory"
    )
    parser.add_argument(
        "--cardholder",
        action="append",
        required=True,
        metavar="ID",
        help="the cardholder id from the manifest; repeat the option for several",
    )
    parser.set_defaults(run=run_erase)


def run_erase(options: Namespace) -> None:
    """Erase cardholders, and print the models that used their data."""
    if site_path := find_site_directory(options.store):
        from patchid_client.node.site_directory import SiteDirectory

        site = SiteDirectory(site_path)
        store_directory, result = site.store_directory, site.erase_cardholders(options.cardholder)
        # A new instance reads the store as it is after the erasure.
        if warning := SiteDirectory(site_path).get_size_warning():
            logger.warning(warning)
    else:
        store_directory = options.store
        result = erase_cardholders(store_directory, options.cardholder)
    logger.info("`prepare` now skips these cardholders. Also erase them from photos and backups.")
    if result.affected_models:
        print("Erasure does not change existing models. Retrain, and retire these if required:")
        rows = [
            [record.model, _USAGE_DESCRIPTIONS[usage], _describe_model_location(record)]
            for record, usage in result.affected_models
        ]
        print(format_table(rows))
    else:
        print("No model in this store's model log used these cardholders.")
    print(f"Erased {result.photo_count} photo(s).\n{_describe_store(store_directory)}")


def _describe_model_location(record: ModelRecord) -> str:
    """Find a model's current path. A later run in its directory archives it under `earlier/`."""
    original_path = Path(record.path)
    archived_path = original_path.parent / "earlier" / record.model / original_path.name
    for path in (original_path, archived_path):
        with suppress(PatchIDError):
            if Model.load(path).id == record.model:
                return str(path)
    return f"no longer in {original_path.parent}"


def _describe_store(directory: Path) -> str:
    if is_emptied_store(directory):
        return f"{directory}: 0 cardholders. It retains its recipe, zones and list of erasures."
    store = Store(directory)
    attack_count = sum(photo.labels.is_attack for photo in store.photos)
    return (
        f"{directory}{' (synthetic)' if store.synthetic else ''}: "
        f"{len(store.photos) - attack_count} bona fide and {attack_count} attack photos, "
        f"{len({photo.labels.cardholder for photo in store.photos})} cardholders, "
        f"{sum(photo.patch_count for photo in store.photos)} patches."
    )
