"""What each site must be sent, so that it holds the server's model bit for bit.

A site that holds the model gets nothing, one that holds the model before gets a patch, and any
other gets the whole. The server may be wrong about what a site holds. The site then says so, and
gets the whole in the same round.

Under a handshake, a model that is the last round's mean goes as that round's own patch, so that the
sites can check it.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from .._aggregator.collector import Collector, patch_without_aux
from .._values.base import Snapshot
from .._values.coding import PatchEntry
from .._values.patch import Patch, write_patch
from .._values.patch_making import exact_entries, whole_entries
from .._values.result import Result, entries_of
from .._values.sizes import UNSIZED_VALUES
from .steps import log

_NOTABLE_BYTES = 2**20

# Whether a round's patch takes the first model to the second.
Gives = Callable[[Patch, Snapshot, Snapshot], bool]


class ModelFeed:
    """One run's last two models. `bits` is the width of the run's words, if it has sized rounds."""

    def __init__(self, bits: int | None) -> None:
        self._bits = bits
        self._previous: Snapshot | None = None
        self._current: Snapshot | None = None
        self._patch: bytes | None = None
        self._known: dict[str, PatchEntry] = {}
        self._held: dict[Hashable, bytes] = {}
        self._has_advised = False
        self._last_sum: Collector | None = None
        self._last_sum_gives: Gives | None = None
        self._has_warned_of_checks = False

    def publish(self, model: Any) -> Snapshot:
        """Make a copy of `model` the current one, and return that."""
        new, old = Snapshot.copy_of(model), self._current
        if old is not None and not _have_one_form(old, new):
            # A digest ignores the order of tensors and their ties, and a patch keeps its base's.
            self._held.clear()
            old = None
        if old is not None and old.digest == new.digest:
            return old
        self._previous, self._current = old, new
        self._patch = self._checkable_patch(new, old)
        return new

    def learn(self, result: Result) -> None:
        """Note a round's sum. If its mean becomes the next model, it travels in those words."""
        self._known |= {entry.name: entry for entry in entries_of(result)}

    def learn_checkable(self, collector: Collector, gives: Gives | None = None) -> None:
        """Note a finished round whose sum has tags, and is of the whole current model.

        `gives` is for a round whose tensors are not named and arranged as the model's are.
        """
        self._last_sum, self._last_sum_gives = collector, gives

    def patch_for(self, site: Hashable) -> bytes | None:
        """No bytes if the site holds the current model, and None if it needs the whole."""
        assert self._current is not None
        held = self._held.get(site)
        if held == self._current.digest:
            return b""
        if self._previous is None or held != self._previous.digest:
            return None
        if self._patch is None:
            entries = exact_entries(self._current, self._previous, self._bits, self._known)
            self._patch, self._known = write_patch(held, entries, None), {}
            self._advise(entries)
        return self._patch

    def whole(self) -> bytes:
        """The current model, as a patch that needs no base."""
        assert self._current is not None
        return write_patch(b"", whole_entries(self._current), None)

    def delivered(self, site: Hashable) -> None:
        """The site has answered a request that came with the current model."""
        assert self._current is not None
        self._held[site] = self._current.digest

    def forget(self, site: Hashable) -> None:
        self._held.pop(site, None)

    def _checkable_patch(self, model: Snapshot, base: Snapshot | None) -> bytes | None:
        collector, self._last_sum = self._last_sum, None
        if collector is None:
            return None
        if base is not None:
            patch, gives = patch_without_aux(collector), self._last_sum_gives or _gives
            opened = Patch(patch)
            if opened.has_proof and gives(opened, base, model):
                self._known = {}
                return patch
        if not self._has_warned_of_checks:
            self._has_warned_of_checks = True
            log.warning(
                "secagg: the sites cannot check this model, as it is not the last round's mean "
                "with the same tensors and ties. Their uploads stay protected"
            )
        return None

    def _advise(self, entries: list[PatchEntry]) -> None:
        if self._bits is None or self._has_advised:
            return
        sizes = [(math.prod(entry.shape), entry.coding.word_bytes) for entry in entries]
        narrow = sum(count for count, _ in sizes) * self._bits // 8
        sent = sum(count * width for count, width in sizes if count > UNSIZED_VALUES)
        if sent > max(1.5 * narrow, _NOTABLE_BYTES):
            self._has_advised = True
            log.warning(
                "secagg: this model is not the last round's mean, so the sites get it at full "
                "width. For small downloads after a server's own step, go on from "
                "apply_patch(make_patch(stepped, base=model, bits=%d), base=model)",
                self._bits,
            )


def _gives(patch: Patch, base: Snapshot, model: Snapshot) -> bool:
    if patch.base_digest not in (b"", base.digest):
        return False
    patched = patch.applied_to(base) if patch.base_digest else patch.whole()
    return patched.first_names == model.first_names and patched.digest == model.digest


def _have_one_form(one: Snapshot, other: Snapshot) -> bool:
    same_tensors = list(one.infos.items()) == list(other.infos.items())
    return same_tensors and one.first_names == other.first_names
