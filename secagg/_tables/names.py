"""Which column a name means."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from .._base.errors import UsageError
from .cells import clean, quoted
from .limits import MAX_COLUMNS

_BETWEEN_DIGITS = re.compile(r"(?<=\d)[ _]+(?=\d)")
_NEGATIVE_CHOICE = re.compile(r"____(?=\d)")


@lru_cache(maxsize=MAX_COLUMNS)
def column_key(name: str) -> str:
    """Return what stays of a column's name whatever its letter case, spaces and underscores.

    Those that change a number stay, as a tab, which no clean name has: q1_1 is not q11, and REDCap
    writes the choices 1 and -1 of a checkbox as pain___1 and pain____1.
    """
    folded = unicodedata.normalize("NFKC", clean(name)).casefold()
    marked = _BETWEEN_DIGITS.sub("\t", _NEGATIVE_CHOICE.sub("_\t", folded))
    return re.sub(r"[ _]", "", marked)


def sort_key(name: str) -> tuple[str, str, str]:
    """The order of a model's columns. A run resumes only in the order that it began with."""
    key = column_key(name)
    return key.replace("\t", ""), key, name


class ColumnNames:
    """Finds a name as it is written, or else the only one with the same key."""

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self._source, self._names = source, names
        self._by_key: dict[str, list[str]] = {}
        for name in dict.fromkeys(names):
            self._by_key.setdefault(column_key(name), []).append(name)

    def alike(self, name: str) -> list[str]:
        return self._by_key.get(column_key(name), [])

    def find(self, name: str) -> str:
        """Raises UsageError if no name fits, or several fit equally well."""
        alike = self.alike(name)
        if not alike:
            raise no_such_column(self._source, name, self._names)
        if clean(name) in alike:
            return clean(name)
        if len(alike) > 1:
            raise UsageError(
                f"{quoted(name)} may mean {' or '.join(map(quoted, alike))} in {self._source}; "
                "write the name exactly"
            )
        return alike[0]


def lookalike(name: str, names: Sequence[str]) -> str | None:
    """Return another name with the same letters and digits, as body.mass is for "body mass"."""
    wanted = _letters_and_digits(name)
    return next((each for each in names if _letters_and_digits(each) == wanted), None)


def _letters_and_digits(name: str) -> str:
    return re.sub(r"\W", "", column_key(name))


def no_such_column(source: str, name: str, names: Sequence[str]) -> UsageError:
    shown = ", ".join(map(quoted, names[:30])) + (", ..." if len(names) > 30 else "")
    return UsageError(f"{source} has no column {quoted(name)}; its columns are {shown}")
