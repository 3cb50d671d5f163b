"""`patchid client`: the commands of a site's operator."""

import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from patchid_client.cli.accept import print_budget_notes, run_accept, validate_store
from patchid_client.cli.store import add_update_mode_arguments, print_prepare_summary
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.feature_store.reader import Store, is_store
from patchid_client.feature_store.zones import require_store_zones
from patchid_client.library import update_store
from patchid_client.node.connection_state import acquire_node_lock, read_connection_state
from patchid_client.node.local_report import finalize_new_runs, finalize_run, get_run_warnings
from patchid_client.node.policy import POLICY_FILE, Policy
from patchid_client.node.request_handler import clear_feature_cache
from patchid_client.node.site_directory import PUBLIC_KEY_FILE, SiteDirectory
from patchid_client.preprocessing.prepare import prepare_store
from patchid_common.cli import create_action_adder
from patchid_common.errors import PatchIDError
from patchid_common.io.console import configure_logging, escape_unprintable, logger
from patchid_common.io.files import create_private_directory, require_empty_directory
from patchid_common.io.tables import parse_fraction
from patchid_common.model.model_file import BEST_MODEL_FILE, Model
from patchid_common.privacy.accounting import compute_epsilon, compute_mu_squared
from patchid_common.protocol.federation_file import FEDERATION_FILE, FederationFile
from patchid_common.protocol.roster import compute_fingerprint, validate_site_name

DEFAULT_STORE_DIRECTORY = Path("store")
"""Where `init` prepares photos, relative to the site directory."""


def add_client_arguments(parser: ArgumentParser) -> None:
    add_action = create_action_adder(parser, "the site directory")
    init = add_action("init", _run_init, "Generate the site's keys, and prepare photos if given.")
    init.add_argument("federation", type=Path, metavar="FEDERATION", help=FEDERATION_FILE)
    init.add_argument("data", type=Path, metavar="DATA", help="a store, or photos as for prepare")
    init.add_argument("--name", help="site name on the roster (default: the name of DIR)")
    init.add_argument(
        "--backbone", metavar="NAME", help="consent to downloading the federation's custom backbone"
    )
    Policy.add_arguments(init)

    accept = add_action("accept", run_accept, "Accept the server's roster, or a federation file.")
    accept.add_argument(
        "federation",
        type=Path,
        nargs="?",
        metavar="FEDERATION",
        help=f"{FEDERATION_FILE} (default: fetch it from the server)",
    )
    accept.add_argument(
        "--fingerprint",
        nargs="+",
        metavar="F",
        help="expected fingerprint of the whole roster, as confirmed with the other sites",
    )

    accept.add_argument(
        "--split-seed", type=int, metavar="S", help="confirm that the split changes to this seed"
    )

    prepare = add_action("prepare", _run_prepare, "Update the site's store from its photos.")
    prepare.add_argument("data", type=Path, metavar="INPUT", help="all photos, or a batch")
    add_update_mode_arguments(prepare)
    for action_parser in (init, prepare):
        PhotoOptions.add_arguments(action_parser)

    add_action("start", _run_start, "Run the SuperNode, which reconnects automatically.")
    add_action("status", _run_status, "Show the connection, roster, model and privacy budget.")
    tune = add_action("tune", _run_tune, "Personalize the latest model on the current store.")
    tune.add_argument(
        "--max-bpcer",
        type=parse_fraction,
        metavar="FRACTION",
        help="set the threshold for this BPCER on the site's bona fide photos, such as 2%%",
    )


def _run_init(options: Namespace) -> None:
    site_path: Path = options.directory
    federation = FederationFile.load(options.federation)
    try:
        site_name = validate_site_name(options.name or site_path.resolve().name)
    except ValueError as error:
        raise PatchIDError(f"{error} Pass a different --name.", code="invalid-site-name") from None
    is_prepared, custom_weights = is_store(options.data), federation.recipe.other_weights
    if custom_weights and not is_prepared and options.backbone != custom_weights.timm_name:
        raise PatchIDError(
            "The federation uses a backbone that PatchID does not pin: huggingface.co/timm/"
            f"{custom_weights.timm_name} at {custom_weights.revision}. To consent to its download, "
            f"pass --backbone {custom_weights.timm_name}",
            code="backbone-consent-required",
        )
    store_setting = options.data.absolute() if is_prepared else DEFAULT_STORE_DIRECTORY
    store_directory = site_path / store_setting
    policy = Policy.from_options(vars(options) | {"store": store_setting})
    # The store of an interrupted `init` may exist already, and is reused.
    if not site_path.is_dir() or list(site_path.iterdir()) != [site_path / DEFAULT_STORE_DIRECTORY]:
        require_empty_directory(site_path)
    if is_prepared and options.zones:
        require_store_zones(store_directory, Path(options.zones))
    if not is_prepared:
        create_private_directory(site_path)
        result = prepare_store(
            options.data,
            store_directory,
            federation.recipe,
            PhotoOptions.from_options(vars(options)),
            template_anchor=site_path,
        )
        print_prepare_summary(result, store_directory)
    validate_store(Store(store_directory), federation, policy)
    # A store that was transferred from another machine may have lost its permissions.
    if store_directory.stat().st_mode & 0o077:
        create_private_directory(store_directory)
    site = SiteDirectory.create(site_path, site_name, federation, policy)
    print(f"Send {site_path / PUBLIC_KEY_FILE} to the coordinator.")
    print(f"The fingerprint of {site_name} is {compute_fingerprint(site.keys.public.encoded)}")
    print_budget_notes(site)


def _run_prepare(options: Namespace) -> None:
    site = SiteDirectory(options.directory)
    result = update_store(options.data, site.path, options.mode, vars(options))
    print_prepare_summary(result, site.path)
    if note := site.get_withholding_note():
        logger.warning(note)


def _run_tune(options: Namespace) -> None:
    site = SiteDirectory(options.directory)
    if not (run_directories := site.runs.list_directories()):
        raise PatchIDError(
            f"{site.path} contains no model. Complete a training run first.", code="no-model"
        )
    print(finalize_run(site, run_directories[-1], options.max_bpcer))


def _run_start(options: Namespace) -> None:
    from patchid_client.node.supernode import run_supernode

    def report_new_runs() -> None:
        try:
            for report in finalize_new_runs(SiteDirectory(options.directory)):
                print(report, flush=True)
        except Exception:
            logger.exception("Failed to personalize the model or to compute the local metrics")
        # The features of a cardholder who is erased later must not remain in this process.
        clear_feature_cache()

    # Fail at start-up on a problem that would otherwise fail every request.
    site = SiteDirectory(options.directory)
    validate_store(site.dataset.store, site.federation, site.policy)
    if site.keys.public.encoded not in site.federation.roster.values():
        logger.warning("No roster has been accepted yet. Run `patchid client accept`.")
    with acquire_node_lock(options.directory):
        configure_logging(timestamps=True)
        print_budget_notes(site)
        del site  # It references the loaded store, which `clear_feature_cache` must release.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        report_new_runs()
        run_supernode(options.directory, on_idle=report_new_runs)


def _run_status(options: Namespace) -> None:
    site = SiteDirectory(options.directory)
    federation, policy, spending = site.federation, site.policy, site.read_spending()
    spent_mu_squared = spending.earlier_mu_squared + spending.latest_mu_squared
    lines = [
        f"Server: {federation.address}",
        f"Connection: {read_connection_state(site.path)}",
        f"Site fingerprint: {compute_fingerprint(site.keys.public.encoded)}",
        f"Store: {site.dataset.store.directory}, {len(site.dataset.cardholders)} cardholders",
        f"Policy: {site.path / POLICY_FILE}",
        f"Training runs: {spending.training_count}, of which {spending.non_private_count} without "
        "differential privacy",
        "Privacy loss of this site's private replies: epsilon "
        f"{compute_epsilon(spent_mu_squared, policy.delta):.3g}, delta {policy.delta}",
    ]
    if run_directories := site.runs.list_directories():
        lines += _describe_latest_run(run_directories[-1])
    lines += filter(
        None, [site.get_expiry_warning(), site.get_size_warning(), site.get_withholding_note()]
    )
    if site.halt_file.exists():
        lines.append(f"Halted: see {site.halt_file}")
    if policy.budget:
        budget_mu_squared = compute_mu_squared(policy.budget, policy.delta)
        max_epsilon = compute_epsilon(max(budget_mu_squared - spent_mu_squared, 0), policy.delta)
        lines.append(
            f"Budget: {policy.budget:g}. The remainder allows --epsilon {max_epsilon:.3g} with one "
            "site per cardholder, and a higher value with several."
        )
    print("\n".join(map(escape_unprintable, lines + site.get_budget_notes(spending))))
    print()
    print(federation.format_roster_table() if federation.roster else "No roster has been accepted.")


def _describe_latest_run(run_directory: Path) -> list[str]:
    best_path = run_directory / BEST_MODEL_FILE
    model = Model.load(best_path if best_path.exists() else run_directory)
    personalization = model.description.tuning
    federated_id = personalization.base if personalization else model.id
    return [
        f"Latest model: {federated_id}, in {run_directory}",
        *([f"Personalized model: {model.id}, in {best_path}"] if personalization else []),
        *get_run_warnings(run_directory),
    ]
