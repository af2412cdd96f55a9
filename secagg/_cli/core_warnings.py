"""The library's warnings as notes, with flags where they name Python's arguments."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent
_ARGUMENT = re.compile(r"\b(bits|format_version)=(\d+)")
_REWORDED = {
    " (see error_bounds)": "",
    "this result's scales": "the .scales file of this mean as --scales",
    # `aggregate` keeps no optimizer from one round to the next.
    ", or have the nodes train and send float32 weights, and add up result.change": "",
    # Fixed words take no float32 in place of a 16-bit dtype.
    "or train and send float32": "or give --like and every checkpoint in float32",
}


@contextmanager
def warnings_to(note: Callable[[str], None]) -> Iterator[None]:
    """Those of other code, such as a training plan's, are shown as Python shows them."""
    with warnings.catch_warnings():
        show_as_usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], file: str, *rest: Any) -> None:
            if issubclass(category, RuntimeWarning) and _PACKAGE in Path(file).parents:
                note(_with_flags(str(message)))
            else:
                show_as_usual(message, category, file, *rest)

        warnings.filterwarnings("always", category=RuntimeWarning, module=r"secagg\.")
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _with_flags(message: str) -> str:
    for phrase, ours in _REWORDED.items():
        message = message.replace(phrase, ours)
    return _ARGUMENT.sub(lambda found: f"--{found[1].replace('_', '-')} {found[2]}", message)
