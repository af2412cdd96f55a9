"""A round's warnings in a runtime's own log, which is where its operator looks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._values import advice


class WarningLog:
    """Passes each of secagg's warnings to `write`, once a run. Any other goes its usual way."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._written: set[str] = set()

    @contextmanager
    def catching(self, *, steps_from_change: bool = False) -> Iterator[None]:
        """With `steps_from_change`, the caller loses nothing by the cast to a 16-bit dtype."""
        show_others = warnings.showwarning

        def show(message: Any, category: Any, filename: str, *rest: Any, **options: Any) -> None:
            if filename != advice.__file__:
                show_others(message, category, filename, *rest, **options)
            elif (text := f"secagg: {message}") not in self._written:
                self._written.add(text)
                self._write(text)

        with warnings.catch_warnings():
            if steps_from_change:
                warnings.simplefilter("ignore", advice.ErasedChangeWarning)
            warnings.showwarning = show
            yield
