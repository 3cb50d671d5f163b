"""Logging and terminal output. Logs go to standard error; only results go to standard output."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

logger = logging.getLogger("patchid")

LOG_RELAY_ENV = "PATCHID_LOG_RELAY"
"""Environment variable with the file to which a child process appends its log records."""


class _ConsoleHandler(logging.Handler):
    """Writes records to standard error, or to the parent's relay file as JSON lines."""

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if relay_path := os.environ.get(LOG_RELAY_ENV):
            with Path(relay_path).open("a") as relay_file:
                print(json.dumps([record.levelno, message]), file=relay_file)
        else:
            # A message can contain user input, so only a traceback may span lines.
            lines = message.splitlines() if record.exc_info else [message]
            print(*map(escape_unprintable, lines), sep="\n", file=sys.stderr, flush=True)


def configure_logging(*, timestamps: bool = False) -> None:
    """Send PatchID's log to the console.

    Only commands and Flower apps call this. A program that imports PatchID configures `logging`.
    """
    handler = _ConsoleHandler()
    if timestamps:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that user input cannot inject terminal escape sequences."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of equal length as left-aligned columns, with control characters escaped."""
    rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, column_widths)).rstrip() for row in rows)
