"""What the commands' parsers have in common."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any, NoReturn, TypeAlias, get_args

from .._base.errors import UsageError
from .._base.system import system
from .._node.accounting import Unit
from .._schemes.registry import SCHEMES
from .terminal import warn

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

_DELTA = 1e-5


class _Files(argparse.Action):
    def __call__(
        self, parser: object, arguments: argparse.Namespace, words: Any, option: object = None
    ) -> None:
        setattr(arguments, self.dest, system.expand_wildcards(words))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in a script would break when a later release adds an option.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        warn(f"error: {message}; see `{self.prog} --help`")
        self.exit(2)

    def add_file(self, option: str, help: str) -> None:
        self.add_argument(option, required=True, metavar="FILE", help=help)

    def add_files(self, name: str, metavar: str, help: str, *, required: bool = False) -> None:
        """A list of files, among which wildcards work on every system."""
        count = "+" if required else "*"
        self.add_argument(name, nargs=count, action=_Files, metavar=metavar, help=help)

    def add_output(self, help: str, *, required: bool = True, metavar: str = "FILE") -> None:
        self.add_argument("-o", "--out", required=required, metavar=metavar, help=help)
        self.add_argument("--force", action="store_true", help="replace outputs that exist")

    def add_scheme(self) -> None:
        self.add_argument(
            "--scheme",
            choices=list(SCHEMES),
            help="how uploads are protected (default: lom, low-overhead masking)",
        )

    def add_key(self) -> None:
        self.add_argument("--key", help="the entry of a .pt file that holds the state dict")

    def add_privacy(self, epsilon: str) -> Callable[..., object]:
        """Returns the call that adds further options to their group."""
        add = self.add_argument_group("differential privacy").add_argument
        add("--epsilon", type=float, metavar="E", help=epsilon)
        add("--delta", type=float, metavar="D", help=f"with --epsilon (default: {_DELTA:g})")
        add("--unit", choices=get_args(Unit), help="what --epsilon protects (default: row)")
        return add


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None], summary: str
) -> Parser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run, parser=parser)
    return parser


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that were given. The others keep the library's own defaults."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def privacy_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Epsilon, delta and the unit, from the options of `add_privacy`; or nothing."""
    chosen = given(arguments, "epsilon", "delta", "unit")
    if chosen and "epsilon" not in chosen:
        raise UsageError("--delta and --unit go with --epsilon")
    return chosen and {"epsilon": None, "delta": _DELTA, "unit": "row"} | chosen


def whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def fraction(text: str) -> Fraction:
    try:
        return Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction like 2/3 or 0.7") from None


def weight(text: str) -> Fraction:
    with suppress(ValueError, ZeroDivisionError):
        if "/" in text or math.isfinite(float(text)):  # else 1e999999999 would fill the memory
            number = Fraction(text) if "/" in text or float(text) else Fraction()
            if number >= 0:
                return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, 0 or more, like 120, 0.3 or 1/3")
