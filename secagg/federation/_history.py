"""What the aggregator remembers of past rounds."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from .._base.checks import text, whole
from .._base.errors import UsageError

AGGREGATOR = "aggregator"

Tags = Iterable[str] | str


@dataclass(frozen=True, eq=False)
class Entry:
    """One value in the `History`, with its key."""

    name: str
    round: int
    origin: str
    tags: frozenset[str]
    value: torch.Tensor | float = field(repr=False)


class History:
    """Numbers and tensors of the last `keep` rounds, keyed by name, round, origin and tags.

    With `keep=None` it forgets nothing.
    """

    def __init__(self, keep: int | None) -> None:
        self._keep = math.inf if keep is None else whole("the number of rounds to keep", keep, 1)
        self._round = 0
        self._entries: dict[tuple[str, int, str, frozenset[str]], Entry] = {}

    def store(
        self,
        name: str,
        value: object,
        *,
        round: int | None = None,
        origin: str = AGGREGATOR,
        tags: Tags = (),
    ) -> None:
        """Keep a copy of a number, array or tensor, by default under the current round.

        Raises:
            UsageError: the value is no number or tensor, or a name is no text.
        """
        when = self._round if round is None else whole("round", round, 0, self._round)
        key = text("name", name, 1024), when, text("origin", origin), _as_tags(tags)
        self._entries[key] = Entry(*key, _copied(value))

    def search(
        self,
        *,
        name: str | None = None,
        round: int | None = None,
        origin: str | None = None,
        tags: Tags = (),
    ) -> list[Entry]:
        """The entries that match every given field and carry all given tags, oldest first."""
        wanted = _as_tags(tags)
        found = (
            entry
            for entry in self._entries.values()
            if name in (None, entry.name)
            and round in (None, entry.round)
            and origin in (None, entry.origin)
            and wanted <= entry.tags
        )
        return sorted(found, key=lambda entry: entry.round)

    def retrieve(
        self, name: str, *, round: int | None = None, origin: str = AGGREGATOR, tags: Tags = ()
    ) -> torch.Tensor | float | None:
        """A copy of the one matching value, by default the latest; None if there is none.

        Raises:
            UsageError: several entries match equally.
        """
        wanted = _as_tags(tags)
        found = self.search(name=name, round=round, origin=origin, tags=wanted)
        latest = [entry for entry in found if entry.round == found[-1].round]
        latest = [entry for entry in latest if entry.tags == wanted] or latest
        if len(latest) > 1:
            raise UsageError(f"{len(latest)} entries are named {name!r}; tell them apart by tags")
        return _copied(latest[0].value) if latest else None


class RunHistory(History):
    """The history as the experiment holds it: only the experiment moves it on."""

    def begin(self, round: int) -> None:
        self._round = round
        oldest = round - self._keep
        self._entries = {key: each for key, each in self._entries.items() if each.round >= oldest}


def _as_tags(tags: Tags) -> frozenset[str]:
    several = isinstance(tags, Iterable) and not isinstance(tags, str)
    return frozenset(text("a tag", tag) for tag in (tags if several else [tags]))


def _copied(value: object) -> torch.Tensor | float:
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    raise UsageError(f"the history holds numbers, arrays and tensors, not {type(value).__name__}")
