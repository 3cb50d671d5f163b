"""`patchid server`: the coordinator's commands."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid
from pydantic_core import to_json

from patchid_common.cli import create_action_adder
from patchid_common.config.labels import STANDARD_SPECIES
from patchid_common.config.recipe import RecipeOptions
from patchid_common.errors import PatchIDError
from patchid_common.io.console import configure_logging, logger
from patchid_common.io.files import create_private_directory, require_empty_directory
from patchid_common.io.tables import normalize_identifier
from patchid_common.privacy.accounting import DPGuarantee
from patchid_common.protocol.federation_file import FederationFile, parse_address
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.schedule import MAX_ROUNDS
from patchid_server.app import app
from patchid_server.deployment.certificates import (
    Certificates,
    issue_certificates,
    load_certificates,
)
from patchid_server.deployment.job import open_job, run_with_sites
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.deployment.settings import (
    DeploymentSettings,
    ServerSettings,
    load_compatible_model,
)
from patchid_server.deployment.status import get_federation_status
from patchid_server.orchestration.run import evaluate_models
from patchid_server.reporting.comparison import compare_models
from patchid_server.reporting.results import ModelComparison
from patchid_server.reporting.run_directory import REPORT_FILE
from patchid_server.reporting.summary import format_evaluation

_TRAINING_ONLY_OPTIONS = "strategy", "rounds", "whiten", "learning_rate", "local_epochs", "seed"


def add_server_arguments(parser: ArgumentParser) -> None:
    add_action = create_action_adder(parser, "the server directory")
    init = add_action("init", _run_init, "Create a federation: certificates and federation file.")
    _add_certificate_arguments(init, is_address_required=True)
    init.add_argument(
        "--species",
        nargs="+",
        default=STANDARD_SPECIES,
        metavar="NAME",
        help=f"attack species to report by name (default: {' '.join(STANDARD_SPECIES)})",
    )
    init.add_argument(
        "--split-seed", type=int, metavar="S", help="split seed of all training runs (default: 0)"
    )
    init.add_argument(
        "--quorum", type=int, metavar="N", help="minimum number of sites per run (default: all)"
    )
    RecipeOptions.add_arguments(init)

    enrol = add_action("enrol", _run_enrol, "Add a site to the roster by its public key.")
    enrol.add_argument("key_path", type=Path, metavar="KEY", help="the site's public-key.txt")
    enrol.add_argument("--name", help="site name (default: the name in KEY)")
    remove = add_action("remove", _run_remove, "Remove a site from the roster.")
    remove.add_argument("name", metavar="NAME", help="site name")
    quorum = add_action("quorum", _run_quorum, "Allow training with a subset of the sites.")
    quorum.add_argument("quorum", metavar="N", help="minimum number of sites per run, or off")

    certify = add_action("certify", _run_certify, "Renew the certificate, or change the address.")
    _add_certificate_arguments(certify, is_address_required=False)

    start = add_action("start", _run_start, "Run the SuperLink that the sites connect to.")
    start.add_argument(
        "--listen", metavar="HOST:PORT", help="address to bind (default: the federation's port)"
    )

    train = add_action("train", _run_train, "Train with the sites, or resume an interrupted run.")
    ServerSettings.add_arguments(train, exclude=("whiten",))

    evaluate = add_action("evaluate", _run_evaluate, "Evaluate models on the sites' test splits.")
    evaluate.add_argument(
        "models", type=Path, nargs="+", metavar="MODEL", help="models; the first is the baseline"
    )
    DeploymentSettings.add_arguments(evaluate, exclude=_TRAINING_ONLY_OPTIONS)
    status = add_action("status", _run_status, "Show each site's connection state and policy.")
    for action_parser in (evaluate, status):
        action_parser.add_argument("--json", action="store_true", help="print JSON")


def _add_certificate_arguments(parser: ArgumentParser, *, is_address_required: bool) -> None:
    parser.add_argument(
        "--address",
        required=is_address_required,
        metavar="HOST:PORT",
        help="address at which sites reach the server",
    )
    for option, help_text in (
        ("--certificate", "existing server certificate, with its chain (default: generate one)"),
        ("--private-key", "unencrypted private key of --certificate"),
        ("--ca", "certificate of the authority that issued --certificate"),
    ):
        parser.add_argument(option, type=Path, metavar="PEM", help=help_text)


def _parse_address_option(address: str) -> tuple[str, int]:
    try:
        return parse_address(address)
    except ValueError as error:
        raise PatchIDError(f"{error}.", code="invalid-address") from None


def _load_or_issue_certificates(options: Namespace, address: str) -> Certificates:
    host, _ = _parse_address_option(address)
    paths = options.certificate, options.private_key, options.ca
    if any(paths) and not all(paths):
        raise PatchIDError(
            "Pass all of --certificate, --private-key and --ca, or none of them.",
            code="incomplete-certificate-options",
        )
    return load_certificates(host, *paths) if all(paths) else issue_certificates(host)


def _print_roster(directory: ServerDirectory) -> None:
    print(directory.load_federation().format_roster_table())
    print("\nWhen the roster is complete, every site must run `patchid client accept`.")


def _run_init(options: Namespace) -> None:
    require_empty_directory(options.directory)
    certificates = _load_or_issue_certificates(options, options.address)
    species = {normalize_identifier(name) for names in options.species for name in names.split(",")}
    recipe_options = RecipeOptions.from_options(vars(options))
    federation = FederationFile.from_options(
        {
            "address": options.address,
            "authority": certificates.authority,
            "species": sorted(species - {""}),
            "split_seed": options.split_seed,
            "quorum": options.quorum,
            "recipe": recipe_options.resolve(describe_backbone=options.describe_backbone),
        }
    )
    create_private_directory(options.directory)
    directory = ServerDirectory.create(options.directory, federation, certificates.identity)
    print(f"Send {directory.federation_path} to each site, and enrol the public key it returns.")


def _run_enrol(options: Namespace) -> None:
    directory = ServerDirectory(options.directory)
    directory.enrol_site(options.key_path, options.name)
    _print_roster(directory)


def _run_remove(options: Namespace) -> None:
    directory = ServerDirectory(options.directory)
    directory.remove_site(options.name)
    _print_roster(directory)


def _run_quorum(options: Namespace) -> None:
    directory = ServerDirectory(options.directory)
    if options.quorum != "off" and not options.quorum.isdecimal():
        raise PatchIDError(
            f"Invalid quorum {options.quorum!r}: expected a number of sites, or off.",
            code="invalid-quorum",
        )
    directory.set_quorum(None if options.quorum == "off" else int(options.quorum))
    _print_roster(directory)


def _run_certify(options: Namespace) -> None:
    directory = ServerDirectory(options.directory)
    address = options.address or directory.load_federation().address
    directory.replace_certificates(address, _load_or_issue_certificates(options, address))
    print(
        f"Restart the server, and send {directory.federation_path} to every site to accept. If the "
        "address is unchanged, sites can instead fetch the file from the server before the restart."
    )


def _run_start(options: Namespace) -> None:
    from patchid_server.deployment.superlink import run_superlink

    configure_logging(timestamps=True)
    directory = ServerDirectory(options.directory)
    run_superlink(directory, _parse_address_option(options.listen) if options.listen else None)


def _run_train(options: Namespace) -> None:
    settings = ServerSettings.from_options(vars(options))
    directory = ServerDirectory(options.directory)
    settings.validate_output_directory()
    # An invalid --previous is reported before waiting for the server or for any site.
    settings.load_previous_model(directory.latest_link, directory.load_federation().recipe)
    run_config = settings.model_dump(mode="json", exclude_unset=True)

    def run_server_app(grid: Grid) -> None:
        app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), run_config))

    configure_logging(timestamps=True)
    run_with_sites(settings, run_server_app)
    logger.info(f"Report: {settings.out / REPORT_FILE}")


def _run_evaluate(options: Namespace) -> None:
    settings = DeploymentSettings.from_options(vars(options))
    recipe = ServerDirectory(options.directory).load_federation().recipe
    models = [load_compatible_model(path, recipe) for path in options.models]
    if len(models) > (max_model_count := MAX_ROUNDS[RequestType.GIVEN_MODEL]):
        raise PatchIDError(
            f"Too many models: {len(models)} (sites evaluate at most {max_model_count} per job). "
            "Pass fewer models.",
            code="too-many-models",
        )
    job_options = {"evaluate": " ".join(model.id for model in models)}

    def evaluate_on_sites(grid: Grid) -> tuple[list[ModelComparison], DPGuarantee | None]:
        with open_job(grid, settings, job_options) as (aggregator, config):
            evaluations = evaluate_models(aggregator, config, models)
            return compare_models(evaluations, config.split), config.privacy

    configure_logging(timestamps=True)
    comparisons, privacy = run_with_sites(settings, evaluate_on_sites)
    is_synthetic = any(model.description.synthetic for model in models)
    if options.json:
        fields = {"models": comparisons, "privacy": privacy, "synthetic": is_synthetic}
        print(to_json(fields, indent=2).decode())
    else:
        print(format_evaluation(comparisons, privacy, is_synthetic=is_synthetic))


def _run_status(options: Namespace) -> None:
    directory = ServerDirectory(options.directory)
    status = get_federation_status(directory)
    directory.log_expiry_warning()
    print(status.model_dump_json(indent=2) if options.json else status.to_text())
