"""All that a collector has gathered, and the file that holds it."""

import json
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

from .._base.limits import MAX_NODES
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer, allocate
from .._values import tree
from .._values.result import Template


class Phase(IntEnum):
    UPLOADS = 0
    SIGNATURES = 1
    SHARES = 2
    CLOSED = 3


REPLY_PHASES = {
    Kind.UPLOAD: Phase.UPLOADS,
    Kind.SIGNATURE_REPLY: Phase.SIGNATURES,
    Kind.SHARES_REPLY: Phase.SHARES,
}


@dataclass(repr=False)
class Inbox:
    """One phase's messages, by roster position."""

    fingerprints: dict[int, bytes] = field(default_factory=dict)
    contents: dict[int, bytes] = field(default_factory=dict)  # of an upload, its sealed shares


@dataclass(repr=False)
class CollectorState:
    request: bytes
    template: Template
    total: memoryview
    phase: Phase = Phase.UPLOADS
    inboxes: list[Inbox] = field(default_factory=lambda: [Inbox() for _ in REPLY_PHASES])

    @staticmethod
    def file_start(request: bytes) -> bytes:
        return Kind.COLLECTOR.prefix() + wire.blob(request)

    def file_parts(self) -> list[bytes | memoryview]:
        parts: list[bytes | memoryview] = [
            self.file_start(self.request),
            wire.text(json.dumps(asdict(self.template))),
            wire.uint(self.phase, 1),
        ]
        for inbox in self.inboxes:
            parts.append(wire.uint(len(inbox.contents), 4))
            for node, content in sorted(inbox.contents.items()):
                start = wire.uint(node, 4) + inbox.fingerprints[node] + wire.uint(len(content), 4)
                parts += [start, content]
        parts += [wire.uint(len(self.total), 8), self.total]
        return [*parts, wire.sha256(*parts)]

    @classmethod
    def parse(cls, data: Buffer) -> "CollectorState":
        reader = wire.open_checksummed(data, Kind.COLLECTOR)
        request, template = reader.blob(), _read_template(reader)
        phase = Phase(reader.uint(1, Phase.CLOSED, "the phase"))
        inboxes = [Inbox() for _ in REPLY_PHASES]
        for inbox in inboxes:
            for _ in range(reader.uint(4, MAX_NODES, "the number of messages")):
                node = reader.uint(4)
                inbox.fingerprints[node] = reader.raw(DIGEST_BYTES)
                inbox.contents[node] = reader.blob()
        stored = reader.take(reader.uint(8))
        reader.end()
        total = allocate(len(stored))[1]
        total[:] = stored
        return cls(request, template, total, phase, inboxes)


def _read_template(reader: wire.Reader) -> Template:
    def check_leaf(name: Any) -> None:
        if not isinstance(template.libraries[name], str):
            raise TypeError

    try:
        template = Template(**json.loads(reader.blob()))
        tree.rebuild(template.values, check_leaf)
        if template.aux is not None:
            tree.rebuild(template.aux, check_leaf)
        if not isinstance(template.libraries, dict):
            raise TypeError
    except (ValueError, TypeError, LookupError, RecursionError):
        raise reader.damaged("its outline of the values cannot be read") from None
    return template
