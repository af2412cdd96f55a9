"""Which rows of a table sum up the others, judged by the word that they start with."""

import re
from collections import Counter
from collections.abc import Sequence

_TOTAL = re.compile(r"(grand )?(totals?|totale|sum|summe|gesamt|average|mean|median):?")
# Alone, each of these could be a name or a place.
_STATISTIC = re.compile(r"(n|count|sd|std|stdev|min|max|minimum|maximum):?")
_SUBTOTAL = re.compile(r"(?:sub)?total:? (.+)|(.+) (?:(?:sub)?total|average|ergebnis)")


def is_total(text: str) -> bool:
    return bool(_TOTAL.fullmatch(text.lower().removeprefix("sub")))


def total_rows(rows: Sequence[Sequence[str]]) -> set[int]:
    """Return the indices of totals below the table, and of subtotals such as "North Total".

    The word must be the only one of its kind in its column, or it is a value like any other.
    """
    starts = [_start(cells) for cells in rows]
    found = set()
    for index in reversed(range(1, len(rows))):
        column, word = starts[index]
        is_summary = _TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word)
        if not is_summary or _counts(rows, column)[word] > 1:
            break
        found.add(index)
    # Rows above the first word that leaves no doubt are data.
    while found and not _TOTAL.fullmatch(starts[min(found)][1]):
        found.remove(min(found))

    counts: dict[int, Counter[str]] = {}
    for index, (column, word) in enumerate(starts):
        if subtotal := _SUBTOTAL.fullmatch(word):
            if column not in counts:
                counts[column] = _counts(rows, column)
            group = subtotal[1] or subtotal[2]
            follows_its_rows = index > 0 and starts[index - 1] == (column, group)
            if follows_its_rows and counts[column][word] == 1:
                found.add(index)
    return found


def _start(cells: Sequence[str]) -> tuple[int, str]:
    """The first cell that holds anything: its column, and its text in small letters."""
    return next(((column, cell.lower()) for column, cell in enumerate(cells) if cell), (0, ""))


def _counts(rows: Sequence[Sequence[str]], column: int) -> Counter[str]:
    return Counter(cells[column].lower() for cells in rows if column < len(cells))
