"""What the commands that read tables share: their files' options, and where their notes go."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from .._base.errors import UsageError
from .arguments import Parser
from .core_warnings import warnings_to
from .terminal import warn

if TYPE_CHECKING:
    from .._tables.reader import FileOptions
    from .._tables.roles import MissingCode


def add_file_options(parser: Parser, *, with_missing_codes: bool = False) -> None:
    add = parser.add_argument_group("the files").add_argument
    add("--no-header", action="store_true", help="columns have no names, and are 1, 2, ...")
    add("--encoding", help="such as cp1251 (default: found out)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',' (default: found out)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one with the columns)")
    if with_missing_codes:
        add(
            "--missing-code",
            action="append",
            default=[],
            metavar="[COLUMN=]CODE",
            help="a value that means missing, such as age=999, or -9999 in any column; repeatable",
        )


def has_file_options(arguments: Namespace) -> bool:
    return any((arguments.no_header, arguments.encoding, arguments.decimal, arguments.sheet))


def file_options(arguments: Namespace) -> "FileOptions":
    return {
        "header": not arguments.no_header,
        "encoding": arguments.encoding,
        "decimal": arguments.decimal,
        "sheet": arguments.sheet,
    }


def missing_codes(arguments: Namespace) -> "list[MissingCode]":
    from .._tables.roles import MissingCode

    codes = []
    for text in arguments.missing_code:
        # The last sign, since a column may be called "Pain (choice=Head)".
        column, _, code = text.rpartition("=")
        if not code.strip():
            raise UsageError(f"--missing-code {text!r} has no code; write it as in age=999")
        codes.append(MissingCode(column or None, code.strip()))
    return codes


class Notes:
    """Says each note once, on standard error, and keeps them in `said`."""

    def __init__(self) -> None:
        self.said: dict[str, None] = {}  # a set that keeps its order

    def __call__(self, note: str) -> None:
        if note not in self.said:
            self.said[note] = None
            warn(f"note: {note}")


class _Forward(logging.Handler):
    def __init__(self, note: Callable[[str], None], muted: str | None) -> None:
        super().__init__(logging.WARNING)
        self._note, self._muted = note, muted

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != self._muted:
            self._note(record.getMessage())


@contextmanager
def beside_the_result(note: Callable[[str], None], *, muted: str | None = None) -> Iterator[None]:
    """Make notes of the library's warnings, and keep what a plan prints off standard output."""
    logger, handler = logging.getLogger("secagg"), _Forward(note, muted)
    logger.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr), warnings_to(note):
            yield
    finally:
        logger.removeHandler(handler)
