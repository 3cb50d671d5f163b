"""The `demo`, `specimens`, `simulate`, `compare` and `paper` commands."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from patchid_common.io.console import logger
from patchid_common.io.files import write_atomically
from patchid_server.reporting.run_directory import REPORT_FILE
from patchid_simulations.experiments.api import compare, simulate
from patchid_simulations.experiments.comparison import Run
from patchid_simulations.experiments.studies import STUDY_NAMES
from patchid_simulations.partitioning import DEFAULT_SITE_COUNT
from patchid_simulations.runtime.settings import SimulationSettings

OUTPUT_HELP = SimulationSettings.model_fields["out"].description


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/demo"),
        metavar="RUN",
        help=f"{OUTPUT_HELP} (default: %(default)s)",
    )
    parser.set_defaults(run=run_demo)


def run_demo(options: Namespace) -> None:
    from patchid_simulations.synthetic.dataset import prepare_specimens

    settings = SimulationSettings.from_options(vars(options))
    prepare_specimens(settings.specimen_directory, settings.store_directory)
    _print_run(simulate(settings.store_directory, out=options.out), options.out)


def add_specimens_arguments(parser: ArgumentParser) -> None:
    from patchid_simulations.synthetic.dataset import SpecimenSettings

    parser.add_argument(
        "output_directory", type=Path, metavar="DIR", help="output directory; must be empty or new"
    )
    SpecimenSettings.add_arguments(parser)
    parser.set_defaults(run=run_specimens)


def run_specimens(options: Namespace) -> None:
    from patchid_simulations.synthetic.dataset import SpecimenSettings, write_specimens

    settings = SpecimenSettings.from_options(vars(options))
    photo_count = write_specimens(options.output_directory, settings)
    print(f"{photo_count} synthetic photos, listed in {options.output_directory / 'manifest.csv'}")


def add_simulate_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument(
        "--in-process",
        dest="flwr_run",
        action="store_false",
        help="train the same model in this process, without starting `flwr run` and Ray",
    )
    parser.set_defaults(run=run_simulate)


def run_simulate(options: Namespace) -> None:
    _print_run(simulate(**_get_api_arguments(options, "flwr_run")), options.out)


def add_compare_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.add_argument(
        "--folds",
        type=int,
        default=1,
        metavar="K",
        help="number of cross-validation folds (default: 1, a single held-out test split)",
    )
    parser.add_argument(
        "--methods",
        metavar="LIST",
        help=f"comma-separated methods: {', '.join(STUDY_NAMES)}, or any strategy "
        "(default: all of these and the built-in strategies)",
    )
    parser.set_defaults(run=run_compare)


def run_compare(options: Namespace) -> None:
    _print_run(compare(**_get_api_arguments(options, "folds", "methods")), options.out)


def add_paper_arguments(parser: ArgumentParser) -> None:
    from patchid_simulations.paper.stores import PaperSettings

    parser.add_argument(
        "input", type=Path, metavar="INPUT", help="labelled photos, as for `patchid prepare`"
    )
    PaperSettings.add_arguments(parser, exclude=("zones", "ray"))
    parser.set_defaults(run=run_paper)


def run_paper(options: Namespace) -> None:
    from patchid_simulations.paper.stores import PaperSettings
    from patchid_simulations.paper.tables import PaperExperiments

    settings = PaperSettings.from_options(vars(options))
    tables = PaperExperiments(settings).render_tables()
    write_atomically(settings.out / "tables.txt", f"{tables}\n".encode())
    print(tables)


def _add_shared_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "store", type=Path, metavar="STORE", help="feature store created by `patchid prepare`"
    )
    parser.add_argument(
        "--sites",
        type=int,
        metavar="N",
        help=f"number of simulated sites (default: {DEFAULT_SITE_COUNT}, or with --partition "
        "by-site the number in the manifest)",
    )
    # Optional in Python, but required on the command line.
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help=OUTPUT_HELP)
    SimulationSettings.add_arguments(parser, exclude=("out",))


def _get_api_arguments(options: Namespace, *extra_names: str) -> dict[str, Any]:
    names = (*SimulationSettings.model_fields, "sites", *extra_names)
    return {name: getattr(options, name) for name in names}


def _print_run(run: Run, run_directory: Path) -> None:
    print(run)
    logger.info(f"Report: {run_directory / REPORT_FILE}")
