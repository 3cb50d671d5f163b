"""Append the generated references to docs/cli.md and docs/python.md. `mkdocs build` runs this."""

from argparse import ArgumentParser, HelpFormatter, _SubParsersAction
from collections.abc import Iterator
from functools import partial

import mkdocs_gen_files

import patchid
from patchid.cli import create_parser

HELP_WIDTH = 88
PUBLIC_MEMBERS = {
    "Detector": ["load", "score"],
    "Model": ["load", "id"],
    "Result": ["to_dict"],
    "Run": ["save"],
    "Store": ["species", "synthetic", "to_arrays"],
}
"""The supported members of the classes that also have internal ones."""


def format_command_sections(parser: ArgumentParser) -> Iterator[str]:
    """Yield a Markdown section with the help of each subcommand of `parser`, recursively."""
    for action in parser._actions:
        if not isinstance(action, _SubParsersAction):
            continue
        for subparser in action.choices.values():
            subparser.color = False
            subparser.formatter_class = partial(HelpFormatter, width=HELP_WIDTH)
            heading = "#" * len(subparser.prog.split())
            yield f"{heading} {subparser.prog}\n\n```text\n{subparser.format_help()}```\n"
            yield from format_command_sections(subparser)


def format_api_sections() -> Iterator[str]:
    """Yield a mkdocstrings directive for each public name, functions first."""
    for name in sorted(dir(patchid), key=str.islower, reverse=True):
        yield f"::: {getattr(patchid, name).__module__}.{name}"
        if name in PUBLIC_MEMBERS:
            yield f"    options:\n      members: {PUBLIC_MEMBERS[name]}"


for page, sections in {
    "cli.md": format_command_sections(create_parser()),
    "python.md": format_api_sections(),
}.items():
    with mkdocs_gen_files.open(page, "a") as file:
        print("", *sections, sep="\n", file=file)
