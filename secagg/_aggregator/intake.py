"""Reading and authenticating a node's message, from memory or from a stream."""

import hmac
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._base.errors import PeerError
from .._codec import wire
from .._codec.streams import read_up_to
from .._native import gmac
from .._native.base import Buffer
from .._protocol.header import HEADER_BYTES, MAX_SEALED_BYTES, Header
from .._protocol.keys import RoundKeys
from .._protocol.roster import AGGREGATOR
from .._protocol.tags import BLOCK_BYTES, Tagger
from .._protocol.upload import UploadFormat
from .phases import PHASE_OF_REPLY
from .spool import Spool


class Authentic(NamedTuple):
    fingerprint: bytes
    content: bytes  # of an upload, its sealed shares
    payload: Callable[[], Iterable[tuple[Buffer, int]]] = tuple  # its parts, with their starts


class Incoming:
    """A message of which only the header has been read, and nothing believed."""

    def __init__(self, message: Any) -> None:
        if isinstance(message, list | tuple):
            message = b"".join(map(wire.as_bytes, message))
        # A memory map has `read` too, but is best used in place.
        is_stream = hasattr(message, "read") and not hasattr(message, "madvise")
        self._stream: Any = message if is_stream else None
        self._view = wire.as_bytes(read_up_to(message, HEADER_BYTES) if is_stream else message)
        self.header = Header.parse(self._view, *PHASE_OF_REPLY)

    def unseal(self, keys: RoundKeys, node: int) -> Authentic:
        view = self._view
        if self._stream is not None:
            view = memoryview(bytes(view) + read_up_to(self._stream, MAX_SEALED_BYTES))
        return Authentic(wire.sha256(view), self.header.unseal(keys, node, view))

    def verify(self, format: UploadFormat, keys: RoundKeys, node: int) -> Authentic:
        key = keys.message_key(format.kind, node, AGGREGATOR)
        if self._stream is not None:
            return self._verify_stream(format, key)
        view = self._view
        if len(view) != format.size:
            raise self._wrong_size(f"{len(view):,}", format)
        tags = view[format.tags]
        if not gmac.is_authentic(tags, view[format.authenticated], key, self.header.nonce):
            raise self.header.not_authentic()
        fingerprint = wire.sha256(view[format.header], tags)
        return Authentic(
            fingerprint, bytes(view[format.shares]), lambda: [(view[format.payload], 0)]
        )

    def _verify_stream(self, format: UploadFormat, key: bytes) -> Authentic:
        """The tags come last, so the message waits in a file of our own until they are checked."""
        spool, tagger = Spool(), Tagger(key, self.header.nonce)
        part, size = bytes(self._view), 0
        while part:
            spool.append(part)
            tagger.update(part)
            size += len(part)
            part = read_up_to(self._stream, min(BLOCK_BYTES, format.tags.start - size))
        tags = read_up_to(self._stream, format.size - format.tags.start + 1)
        size += len(tags)
        if size > format.size:
            raise self._wrong_size(f"{size:,} or more", format)
        if size < format.size:
            raise self._wrong_size(f"{size:,}", format)
        if not hmac.compare_digest(tags, tagger.finish()):
            raise self.header.not_authentic()
        return Authentic(
            wire.sha256(self._view, tags),
            spool.read(format.shares.start, format.shares.stop - format.shares.start),
            lambda: (
                (spool.read(HEADER_BYTES + window.start, window.stop - window.start), window.start)
                for window in format.scheme.windows
            ),
        )

    def _wrong_size(self, size: str, format: UploadFormat) -> PeerError:
        return PeerError(
            f"the {format.kind.label} from {self.header.node!r} has {size} bytes, not "
            f"{format.size:,}; have it sent again, whole or as a list of all its parts"
        )
