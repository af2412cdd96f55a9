"""Joye and Libert's scheme (2013), for callers who hold long-term keys from a trusted dealer.

Each node protects one vector of integers per time period. The aggregator learns the sum over all
the nodes. For models, dropouts or no dealer, use `Session(..., scheme="jl")`.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._base.checks import whole
from ._base.errors import DropoutError, PeerError, RangeError, UsageError
from ._base.limits import MAX_INTEGER
from ._codec import wire
from ._codec.kinds import Kind
from ._native import vectors
from ._native.base import Buffer, allocate, secret_buffer
from ._native.vectors import Run, Source
from ._schemes.jl.cipher import VectorCipher
from ._schemes.jl.keys import Key, dealt_part, generate_keys
from ._schemes.jl.modulus import RSA_2048, generate_modulus
from ._schemes.scheme import Progress, no_progress

__all__ = ["RSA_2048", "Key", "aggregate", "generate_keys", "generate_modulus", "protect"]

# After the prefix: key set, sender, period, bytes per word, number of values.
_HEADER = struct.Struct("<16sIQHQ")
_PREFIX = Kind.JOYE_LIBERT_MESSAGE.prefix()


def protect(
    key: Key,
    period: int,
    values: ArrayLike,
    *,
    word_bits: int = 64,
    progress: Progress | None = None,
) -> bytes:
    """Encrypt a node's vector of integers, each at most (2^(word_bits - 1) - 1) / nodes in size.

    Two messages for one period reveal their difference, so a key takes rising periods only. To
    keep that guard across restarts, save the key again before the message leaves.

    Raises:
        UsageError: the key is not a node's, it has protected this period or a later one, or the
            values are not a vector of integers.
        RangeError: a value is too large for the sum to fit.
    """
    if not isinstance(key, Key) or key.index == 0:
        raise UsageError("protect needs a node's key, from generate_keys or Key.load")
    period = whole("period", period, 0, MAX_INTEGER)
    if not isinstance(word_bits, int) or word_bits not in (32, 64):
        raise UsageError(f"word_bits must be 32 or 64, not {word_bits!r}")
    integers = _integer_vector(values)
    run = Run(word_bits // 8, integers.size)
    cipher = _cipher(key, period, run)
    dealt = dealt_part(key)
    with dealt.lock, secret_buffer(run.size) as words, secret_buffer(cipher.size) as pads:
        if period < key.next_period:
            raise UsageError(
                f"this key has protected period {key.next_period - 1}; use a later one, since "
                "two messages for one period reveal the difference of their values"
            )
        source = Source(integers, integers.dtype.name, run.word_bytes, 0, 1, key.nodes)
        try:
            vectors.encode(words, [source])
        except vectors.OutOfRange:
            limit = (2 ** (word_bits - 1) - 1) // key.nodes
            way_out = " or use word_bits=64" if word_bits < 64 else ""
            raise RangeError(
                f"{key.nodes} nodes with {word_bits}-bit words can sum values up to {limit:,} in "
                f"size; scale the values down{way_out}"
            ) from None
        cipher.make_pads(pads, dealt.secret, progress or no_progress)
        with secret_buffer(cipher.size // 2) as plaintexts:
            cipher.pack(plaintexts, words)
            cipher.group.encrypt(pads, plaintexts)
        key.next_period = period + 1
        return _PREFIX + _HEADER.pack(dealt.key_set, key.index, period, *run) + pads


def aggregate(
    key: Key, period: int, messages: Iterable[Buffer], *, progress: Progress | None = None
) -> NDArray[np.int64]:
    """Return the sum of the nodes' vectors, given one message from each node, in any order.

    Raises:
        UsageError: the key is not the aggregator's, or an argument has the wrong type.
        PeerError: a message is damaged, repeated, or for another period or set of keys.
        DropoutError: a node's message is missing.
    """
    if not isinstance(key, Key) or key.index != 0:
        raise UsageError("aggregate needs the aggregator's key, from generate_keys or Key.load")
    period = whole("period", period, 0, MAX_INTEGER)
    if isinstance(messages, Buffer | str) or not isinstance(messages, Iterable):
        raise UsageError("messages must be a list of what protect returned, one from each node")
    dealt = dealt_part(key)
    run, product = _multiply_all(key, period, messages)
    cipher = _cipher(key, period, run)
    words, plaintexts = allocate(run.size)[1], allocate(cipher.size // 2)[1]
    cipher.decrypt(plaintexts, product, dealt.secret, progress or no_progress)
    cipher.group.unpack(words, plaintexts, run)
    return np.frombuffer(words, f"<i{run.word_bytes}").astype(np.int64)


def _multiply_all(key: Key, period: int, messages: Iterable[Buffer]) -> tuple[Run, memoryview]:
    silent = set(range(1, key.nodes + 1))
    layout = None
    for message in messages:
        sender, run, ciphertexts = _parse(key, period, message)
        if sender not in silent:
            raise PeerError(f"there are two messages from node {sender}; pass one from each node")
        silent.remove(sender)
        if layout is None:
            layout, group = run, _cipher(key, period, run).group
            product = memoryview(bytearray(len(ciphertexts)))
            group.start_product(product)
        if run != layout:
            raise PeerError(
                f"node {sender} sent {run.count} words of {8 * run.word_bytes} bits, but an "
                f"earlier node sent {layout.count} of {8 * layout.word_bytes}"
            )
        try:
            group.multiply(product, ciphertexts)
        except PeerError as error:
            raise PeerError(f"node {sender}: {error}") from None
    if silent or layout is None:
        names = [str(index) for index in sorted(silent)]
        raise DropoutError(
            f"no message from node {', '.join(names)}; this scheme needs every node", names
        )
    return layout, product


def _parse(key: Key, period: int, message: Buffer) -> tuple[int, Run, bytes]:
    if not isinstance(message, Buffer):
        raise UsageError(f"a message must be bytes, not {type(message).__name__}")
    reader = wire.open_message(message, Kind.JOYE_LIBERT_MESSAGE)
    key_set, sender, its_period, word_bytes, count = _HEADER.unpack(reader.take(_HEADER.size))
    if key_set != dealt_part(key).key_set or not 1 <= sender <= key.nodes:
        raise PeerError(f"node {sender} used a key that was not dealt with this aggregator's")
    if its_period != period:
        raise PeerError(f"node {sender}'s message is for period {its_period}, not {period}")
    run = Run(word_bytes, count)
    if word_bytes not in (4, 8) or reader.remaining != _cipher(key, period, run).size:
        raise PeerError(f"node {sender}'s message is damaged or cut short")
    return sender, run, reader.raw(reader.remaining)


def _integer_vector(values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.size and array.dtype.kind in "iub":
            return array.astype(array.dtype.name, copy=False)  # in this machine's byte order
    except (TypeError, ValueError, RuntimeError):
        pass  # the library's own text could quote a value
    raise UsageError(
        "values must be a flat, non-empty sequence of integers that fit in 64 bits; scale and "
        "round floats first, or use a Session"
    )


def _cipher(key: Key, period: int, run: Run) -> VectorCipher:
    return VectorCipher(key.modulus, b"period" + period.to_bytes(8, "little"), [run], max_keys=1)
