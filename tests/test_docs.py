"""The manual's links and commands agree with the files and the parser."""

import re
import shlex
from pathlib import Path

import pytest

from patchid.cli import COMMANDS, create_parser

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^(?:\$ )?|&& |/bin/)patchid ([^\n#>|&\[]+)", re.MULTILINE)
"""Arguments end at a comment, a shell operator, or the optional part of a synopsis."""


def find_block_commands(text):
    """Return the arguments of each `patchid` command in the shell blocks of `text`."""
    return [
        shlex.split(command)
        for language, block in FENCED_BLOCK.findall(text)
        if language in ("sh", "console")
        for command in COMMAND.findall(block.replace("\\\n", " "))
    ]


def find_inline_commands(text):
    """Return the arguments of each `patchid` command in the inline code of `text`."""
    commands = re.findall(r"`patchid ([a-z][^`]*)`", FENCED_BLOCK.sub("", text))
    return [shlex.split(command) for command in commands]


@pytest.fixture(scope="module")
def parser():
    return create_parser()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            prose = FENCED_BLOCK.sub("", target.read_text())
            headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page, parser):
    text = page.read_text()
    for arguments in find_block_commands(text):
        assert callable(parser.parse_args(arguments).run), arguments
    for arguments in find_inline_commands(text):
        # Prose may name a command or an action without its required arguments.
        name_length = 2 if arguments[0] in ("client", "server") else 1
        if len(arguments) > name_length:
            assert callable(parser.parse_args(arguments).run), arguments
        else:
            with pytest.raises(SystemExit, match="0"):
                parser.parse_args([*arguments, "--help"])


def test_every_command_has_an_example():
    commands = [arguments for page in PAGES for arguments in find_block_commands(page.read_text())]
    assert {arguments[0] for arguments in commands} == COMMANDS.keys()
