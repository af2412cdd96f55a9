"""The largest table that is read. Limits are checked before the memory is taken, where we can."""

from .._base.errors import UsageError

MAX_BYTES = 500_000_000  # of a file, or of a workbook's unpacked parts
MAX_CELLS = 50_000_000  # of a table, and of the rows times the features made from it
MAX_COLUMNS = 25_000  # and as many features
MAX_CATEGORIES = 1000  # of one column
MAX_CLASSES = 100
MAX_SITES = 500


def check_limit(subject: str, count: int, limit: int, things: str, way_out: str) -> None:
    if count > limit:
        raise UsageError(f"{subject} has {count:,} {things}, and the limit is {limit:,}; {way_out}")


def check_cells(source: str, count: int) -> None:
    check_limit(source, count, MAX_CELLS, "cells or more", "keep fewer rows or columns")


def check_bytes(source: str, count: int) -> None:
    check_limit(source, count, MAX_BYTES, "bytes", "keep fewer rows or columns")
