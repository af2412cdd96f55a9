"""Showing a party's progress, wherever its program puts its messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress_to(handler: logging.Handler, party: str) -> Iterator[None]:
    """Give the handler the library's warnings, and the INFO lines of the logger named `party`."""
    library, progress = logging.getLogger("secagg"), logging.getLogger(party)
    level = progress.level
    progress.setLevel(logging.INFO)
    library.addHandler(handler)
    try:
        yield
    finally:
        library.removeHandler(handler)
        progress.setLevel(level)
