"""Where a study stands after so many sums. All honest parties hold the same bits of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._base.checks import instance, whole
from .._base.errors import PeerError
from .._codec import wire
from .._codec.container import decoding, pack, unpack_views
from .._codec.kinds import Kind
from .._link.messages import bound_tickets
from .._native.base import Buffer
from .._protocol.session import Terms
from .._values.base import Snapshot
from .._values.patch import Patch, write_patch
from .._values.patch_making import whole_entries

# The stages of a study, in their order. Each has a chain of states of its own.
STAGES = ANALYSES, TRAINING, CALIBRATION = "analyses", "training", "calibration"


@dataclass(frozen=True, eq=False, repr=False)
class StudyState:
    """`step` counts the sums that led to it. `facts` are JSON values, and `arrays` all else."""

    step: int
    facts: Mapping[str, Any]
    arrays: Snapshot

    @classmethod
    def of(cls, step: int, facts: Mapping[str, Any], parts: Mapping[str, Snapshot]) -> "StudyState":
        """From the named `parts` of its arrays. Nothing is copied or hashed again."""
        places = [(f"{part}/{n}", each, n) for part, each in parts.items() for n in each.infos]
        return cls(step, facts, _renamed(places))

    def part(self, part: str) -> Snapshot:
        start = f"{part}/"
        names = (name for name in self.arrays.infos if name.startswith(start))
        return _renamed([(name.removeprefix(start), self.arrays, name) for name in names])

    @cached_property
    def digest(self) -> bytes:
        fields = json.dumps([self.step, self.facts], sort_keys=True)
        return wire.sha256(b"secagg study state", wire.text(fields), self.arrays.digest)

    def to_bytes(self) -> bytes:
        arrays = write_patch(b"", whole_entries(self.arrays), None)
        return pack(Kind.STUDY_STATE, {"step": self.step, "facts": self.facts}, arrays)

    @classmethod
    def from_bytes(cls, message: Buffer) -> "StudyState":
        """Only a comparison of its `digest` shows that it is whole."""
        with decoding("the study's state", PeerError):
            fields, (arrays,) = unpack_views(Kind.STUDY_STATE, message)
            instance("its facts", fields["facts"], dict)
            return cls(whole("its step", fields["step"]), fields["facts"], Patch(arrays).whole())


def statement(terms: Terms, stage: str, digest: bytes) -> bytes:
    """What a site signs to say that it holds that state, of that stage, under these terms."""
    return Kind.STUDY_STATE.prefix() + bytes.fromhex(terms.fingerprint) + wire.text(stage) + digest


def bound_to(state: StudyState, tickets: Mapping[str, str]) -> bytes:
    """Each request binds this, so masks cancel only among sites that hold the same state."""
    return bound_tickets(tickets) + state.digest


def _renamed(places: list[tuple[str, Snapshot, str]]) -> Snapshot:
    """Each place is a new name, a snapshot, and the tensor's name there."""
    return Snapshot(
        {new: source.infos[old] for new, source, old in places},
        {new: source.array(old) for new, source, old in places},
        {new: source.tensor_digest(old) for new, source, old in places},
    )
