"""All that a collector has gathered, and the file that holds it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from .._base.files import PathLike, starts_with
from .._base.limits import MAX_NODES
from .._codec import wire
from .._codec.file_reader import FileReader
from .._codec.kinds import Kind
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._values import tree
from .._values.result import ResultForm
from .phases import PHASE_OF_REPLY, Phase
from .spool import Inbox

# The keys of `totals`. An incomplete group's is `FIRST_GROUP` plus its index in the cohort.
FIRST_SUM, SECOND_SUM, FIRST_GROUP = range(3)
_PHASES_IN_FORMAT_1 = 3


@dataclass(repr=False)
class CollectorState:
    request: bytes
    template: ResultForm
    phase: Phase = Phase.UPLOADS
    totals: dict[int, memoryview] = field(default_factory=dict)  # none while nothing is added
    inboxes: dict[Phase, Inbox] = field(
        default_factory=lambda: {phase: Inbox() for phase in PHASE_OF_REPLY.values()}
    )

    def is_saved_in(self, path: PathLike) -> bool:
        """Whether a file is an earlier save of this round."""
        return starts_with(path, *map(self._start, Kind.COLLECTOR.versions))

    def file_parts(self) -> Iterator[Buffer]:
        return wire.checksummed(self._fields())

    @classmethod
    def read(cls, file: BinaryIO) -> "CollectorState":
        reader = FileReader(file, Kind.COLLECTOR)
        state = cls(reader.blob(), _read_template(reader))
        last = Phase.CLOSED if reader.version == 1 else Phase.SECOND_SUM
        state.phase = Phase(reader.uint(1, last, "the phase"))
        for inbox in state._stored_inboxes(reader.version):
            for _ in range(reader.uint(4, MAX_NODES, "the number of messages")):
                inbox.put(reader.uint(4), reader.raw(DIGEST_BYTES), reader.blob())
        if reader.version == 1:
            state.totals[FIRST_SUM] = reader.take(reader.uint(8))
        else:
            for _ in range(reader.uint(4, MAX_NODES, "the number of sums")):
                key = reader.uint(4)
                state.totals[key] = reader.take(reader.uint(8))
        reader.end()
        return state

    def _fields(self) -> Iterator[Buffer]:
        is_old = self.request.startswith(Kind.REQUEST.prefix(1)) and set(self.totals) == {FIRST_SUM}
        version = 1 if is_old else 2
        yield self._start(version)
        yield wire.text(json.dumps(vars(self.template)))
        yield wire.uint(self.phase, 1)
        for inbox in self._stored_inboxes(version):
            yield wire.uint(len(inbox), 4)
            for node in sorted(inbox):
                yield wire.uint(node, 4) + inbox.fingerprints[node] + wire.blob(inbox[node])
        if not is_old:
            yield wire.uint(len(self.totals), 4)
        for key, total in sorted(self.totals.items()):
            yield (b"" if is_old else wire.uint(key, 4)) + wire.uint(len(total), 8)
            yield total

    def _start(self, version: int) -> bytes:
        return Kind.COLLECTOR.prefix(version) + wire.blob(self.request)

    def _stored_inboxes(self, version: int) -> list[Inbox]:
        return list(self.inboxes.values())[: _PHASES_IN_FORMAT_1 if version == 1 else None]


def _read_template(reader: wire.Reader) -> ResultForm:
    def check_leaf(name: Any) -> None:
        if not isinstance(template.libraries[name], str):
            raise TypeError

    try:
        template = ResultForm(**json.loads(reader.blob()))
        tree.rebuild(template.values, check_leaf)
        if template.aux is not None:
            tree.rebuild(template.aux, check_leaf)
        if not isinstance(template.libraries, dict):
            raise TypeError
    except (ValueError, TypeError, LookupError, RecursionError):
        raise reader.damaged("its outline of the values cannot be read") from None
    return template
