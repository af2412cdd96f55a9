"""The header of uploads, asks and replies, and the encrypted form of the last two.

A header names its message's kind, request and node. It travels in the clear, so that the receiver
can find the key, and it is authenticated along with the content. Until then, nothing in it is
trusted for more than finding that key and wording an error. Each message has a fresh random nonce,
so two messages under one key do not share one.
"""

import os
import struct
from dataclasses import dataclass, field, replace

from .._base.errors import PeerError
from .._base.limits import MAX_NAME_BYTES
from .._codec import wire
from .._codec.kinds import PROTOCOL_PREFIX_BYTES, Kind
from .._codec.wire import DIGEST_BYTES
from .keys import NONCE_BYTES, RoundKeys
from .request import ASPECTS, MARK_BYTES, Request

_FIELDS = struct.Struct(
    f"<{DIGEST_BYTES}s{MAX_NAME_BYTES}sQ{MARK_BYTES * len(ASPECTS)}s{NONCE_BYTES}s4x"
)
HEADER_BYTES = PROTOCOL_PREFIX_BYTES + _FIELDS.size  # a multiple of 16, which aligns the payload
MAX_SEALED_BYTES = 2**23  # 255 holders' shares of 256 seeds take a quarter of this


def _fresh_nonce() -> bytes:
    return os.urandom(NONCE_BYTES)


@dataclass(frozen=True)
class Header:
    kind: Kind
    digest: bytes
    node: str  # the sender, or an ask's recipient
    round: int
    marks: bytes  # the request's, to say how two requests differ
    nonce: bytes = field(default_factory=_fresh_nonce)

    @classmethod
    def new(cls, kind: Kind, request: Request, node: str) -> "Header":
        return cls(kind, request.digest, node, request.round, request.marks)

    @classmethod
    def parse(cls, message: memoryview, *kinds: Kind) -> "Header":
        reader = wire.open_message(message, *kinds)
        digest, padded_name, round_number, marks, nonce = _FIELDS.unpack(reader.take(_FIELDS.size))
        # A name that is not UTF-8 loses bytes here, and so fails the comparison below.
        name = padded_name.rstrip(b"\0").decode(errors="ignore")
        header = cls(reader.kind, digest, name, round_number, marks, nonce)
        if header.to_bytes() != message[:HEADER_BYTES]:
            raise reader.damaged("its header is not in canonical form")
        return header

    def to_bytes(self) -> bytes:
        fields = (self.digest, self.node.encode(), self.round, self.marks, self.nonce)
        return self.kind.prefix() + _FIELDS.pack(*fields)

    def reply(self, kind: Kind) -> "Header":
        return replace(self, kind=kind, nonce=_fresh_nonce())

    def check_belongs_to(self, request: Request) -> None:
        if self.digest == request.digest:
            return
        differing = []
        if self.round != request.round:
            differing.append(f"round ({self.round}, not {request.round})")
        for index, aspect in enumerate(ASPECTS):
            mark = slice(index * MARK_BYTES, (index + 1) * MARK_BYTES)
            if self.marks[mark] != request.marks[mark]:
                differing.append(aspect)
        what = ", ".join(differing) or "nonce (was the round opened twice?)"
        raise PeerError(
            f"the {self.kind.label} from {self.node!r} answers another request, which differs in "
            f"its {what}; the node must join this collector's request"
        )

    def seal(self, keys: RoundKeys, recipient: int, content: bytes) -> bytes:
        header = self.to_bytes()
        return header + keys.encrypt(self.kind, recipient, self.nonce, content, header)

    def unseal(
        self, keys: RoundKeys, sender: int, message: memoryview, most: int = MAX_SEALED_BYTES
    ) -> bytes:
        """The content of a message that starts with this header, and has at most `most` bytes."""
        if len(message) > most:
            raise self.not_authentic()
        sealed = message[HEADER_BYTES:]
        content = keys.decrypt(self.kind, sender, self.nonce, sealed, self.to_bytes())
        if content is None:
            raise self.not_authentic()
        return content

    def not_authentic(self) -> PeerError:
        return PeerError(
            f"the {self.kind.label} of {self.node!r} is damaged or forged; have it sent again"
        )
