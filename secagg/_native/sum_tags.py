"""Sum tags: a linear hash of a message's parts, hidden by a one-time pad for each node and part.

The tags of several nodes add up as their words do, so whoever has the key can check a sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.errors import UsageError
from .base import Buffer, Run, check, ffi, lib, options, pointer, secret_buffer, seed_pointer

NARROW_TAG_BYTES: int = lib.SECAGG_NARROW_TAG_BYTES  # for words of up to 4 bytes
WIDE_TAG_BYTES: int = lib.SECAGG_WIDE_TAG_BYTES


class Span(NamedTuple):
    """The part that some words belong to, and the number of their first word in that part."""

    part: int
    first: int


class TagHash:
    """The hash of each part of one message, from zero. It is wiped when it is collected.

    If a call that adds words fails midway, as on a value out of range, every later call raises.
    """

    def __init__(self, key: bytes, tag_bytes: Sequence[int]) -> None:
        self._tag_bytes = list(tag_bytes)
        opened, address = ffi.new("secagg_sum_hash **"), pointer(key, lib.SECAGG_KEY_BYTES)
        check(lib.secagg_sum_hash_open(opened, address, self._tag_bytes, len(self._tag_bytes)))
        self.handle = ffi.gc(opened[0], lib.secagg_sum_hash_close)

    def add(self, span: Span, words: Buffer, run: Run) -> None:
        """Add plain words to their part's hash."""
        address = pointer(words, run.size)
        check(lib.secagg_sum_hash_add(options(), self.handle, [span], address, [run]))

    def tags(
        self, position: int, nodes: int, random: Sequence[bool], *, seed: bytes | None = None
    ) -> bytes:
        """Return the tags of all parts, end to end, for one of `nodes` nodes to mask and send.

        A part whose secret entry in `random` is set gets a uniform word. `seed` is fresh unless it
        is given.
        """
        flags = pointer(bytes(map(bool, random)), len(self._tag_bytes))
        with secret_buffer(sum(self._tag_bytes)) as tags:
            output, key = pointer(tags, len(tags)), seed_pointer(seed)
            check(lib.secagg_sum_tags_write(output, self.handle, position, nodes, flags, key))
            return bytes(tags)

    def matches(self, part: int, tag: Buffer, positions: Sequence[int]) -> bool:
        """Return whether the part's words and `tag` are the sums of those that `positions` sent.

        A list that is empty, or that repeats a position, never matches.
        """
        if not 0 <= part < len(self._tag_bytes):
            raise UsageError(f"this message has {len(self._tag_bytes)} parts, and no part {part}")
        address, rising = pointer(tag, self._tag_bytes[part]), sorted(positions)
        status = lib.secagg_sum_tag_check(self.handle, part, address, rising, len(rising))
        if status == lib.SECAGG_NOT_AUTHENTIC:
            return False
        check(status)
        return True


class Hashing(NamedTuple):
    """Asks an encoder to hash its plain words. There is a span for each of its tensors."""

    hash: TagHash
    spans: Sequence[Span]


def hash_arguments(hashing: Hashing | None, tensor_count: int) -> tuple[Any, Any]:
    """Return the hash and the spans, as the C encoders take them."""
    if hashing is None:
        return ffi.NULL, ffi.NULL
    if len(hashing.spans) != tensor_count:
        raise UsageError(f"expected a span for each of {tensor_count} tensors")
    return hashing.hash.handle, ffi.new("secagg_span[]", list(hashing.spans))
