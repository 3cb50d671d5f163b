"""The `patchid` command. Only the module of the selected subcommand is imported."""

import atexit
import gc
import io
import os
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from patchid import _get_required_extra
from patchid_common.errors import PatchIDError
from patchid_common.installation import get_release, require_extra
from patchid_common.io.console import configure_logging, logger

if TYPE_CHECKING:
    from patchid_common.config.recipe import BackboneWeights

# A shell reports 128 + the signal number for a process that a signal terminated.
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141

COMMANDS = {
    "demo": ("patchid_simulations.cli", "Run the whole pipeline on synthetic specimens."),
    "specimens": ("patchid_simulations.cli", "Generate synthetic ID photos and attacks."),
    "anonymize": ("patchid_client.cli.photos", "Mask personal data in photos, for review."),
    "export": ("patchid_client.cli.photos", "Export anonymized, shuffled patches."),
    "prepare": ("patchid_client.cli.store", "Extract features from labelled photos into a store."),
    "erase": ("patchid_client.cli.store", "Delete a cardholder's data and list affected models."),
    "simulate": ("patchid_simulations.cli", "Simulate federated training on a store with Flower."),
    "compare": ("patchid_simulations.cli", "Compare federated, centralized and local training."),
    "paper": ("patchid_simulations.cli", "Run the paper's experiments and print its tables."),
    "score": ("patchid_client.cli.scoring", "Classify photos as real, fake or cannot-assess."),
    "serve": ("patchid_client.cli.scoring", "Serve a model over HTTP, with a page for reviewers."),
    "server": ("patchid_server.cli", "Coordinate a federation of institutions."),
    "client": ("patchid_client.cli.site", "Participate in a federation as a site."),
    "model": ("patchid_common.cli", "Print a model card."),
    "evaluate": ("patchid_common.cli", "Compute error rates from a score file."),
}
"""Each command's summary, and the module that defines `add_<command>_arguments(parser)`."""


def create_parser(loaded_commands: Container[str] = COMMANDS) -> ArgumentParser:
    """Create the argument parser.

    Args:
        loaded_commands: The commands whose modules are imported and whose arguments are added.
            The others appear only with their summary.

    Raises:
        PatchIDError: If a loaded command requires an extra that is not installed.
    """
    parser = ArgumentParser(
        prog="patchid",
        description="Train one fake-ID detector across institutions without pooling ID photos.",
    )
    parser.add_argument(
        "--version", action="store_true", default=SUPPRESS, help="print the version and exit"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command_parser = subparsers.add_parser(name, help=summary, description=summary)
        if name in loaded_commands:
            require_extra(f"patchid {name}", _get_required_extra(module_name))
            resolve_name(f"{module_name}:add_{name}_arguments")(command_parser)
    # The server package must not import the client package, so the timm lookup is injected here.
    subparsers.choices["server"].set_defaults(describe_backbone=_describe_backbone)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `arguments` defaults to `sys.argv[1:]`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_logging()
    try:
        _run_command(arguments)
    except PatchIDError as error:
        return _report_error(error)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout, or the flush at exit fails.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = f"{prefix}{error.strerror or error}. Check the path and its permissions."
        return _report_error(PatchIDError(message, code="os-error"))
    except KeyboardInterrupt:
        logger.error("Interrupted.")
        return EXIT_INTERRUPTED
    return 0


def _run_command(arguments: Sequence[str] | None) -> None:
    is_entry_point = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--version" in arguments[:1]:
        # argparse's version action would look up the release for every command, which is slow.
        print(f"patchid {get_release()}")
        return
    with _skip_garbage_collection() if is_entry_point else nullcontext():
        parser = create_parser(arguments[:1])
    options = parser.parse_args(arguments)
    options.run(options)


@contextmanager
def _skip_garbage_collection() -> Iterator[None]:
    """Exempt the block's imports and the interpreter's exit from cyclic garbage collection.

    Scanning the imported modules frees almost nothing, and takes a third of a short command's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _describe_backbone(name: str, min_input_size: int) -> tuple[BackboneWeights, int]:
    from patchid_client.backbones.recipes import describe_backbone

    return describe_backbone(name, min_input_size)


def _report_error(error: PatchIDError) -> int:
    configure_logging()  # Resets the format, in case the command enabled timestamps.
    logger.error(f"patchid: {error}", extra={"error": error})
    return 1
