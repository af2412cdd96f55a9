"""The long-term keys of `secagg.jl`, and their stored form."""

import secrets
import struct
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.checks import whole
from ..._base.errors import PeerError, StorageError, UsageError
from ..._base.files import PathLike, read_file, write_file
from ..._codec import wire
from ..._codec.kinds import Kind
from ..._native import vectors
from ..._native.base import Buffer
from ..._native.jl import draw_keys
from ..._native.vectors import Run
from .cipher import MAX_NODES, key_bits, key_bytes
from .modulus import RSA_2048, check_modulus

# After the prefix: key set, index, nodes, next period, size of the modulus.
_HEADER = struct.Struct("<16sIIQH")


class Dealt(NamedTuple):
    key_set: bytes
    secret: bytearray  # the aggregator's is the sum of the others
    lock: threading.Lock


@dataclass(eq=False)
class Key:
    """One party's secret key, from `generate_keys`. The nodes have `index` 1 to `nodes`, and the
    aggregator has 0. `next_period` is the lowest period that a node's key will still protect.
    """

    index: int
    nodes: int
    next_period: int
    modulus: int = field(repr=False)
    _key_set: bytes = field(repr=False)
    _secret: bytearray = field(repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def to_bytes(self) -> bytes:
        """Return the key, secret included."""
        size = (self.modulus.bit_length() + 7) // 8
        header = _HEADER.pack(self._key_set, self.index, self.nodes, self.next_period, size)
        body = header + self.modulus.to_bytes(size, "little") + self._secret
        return wire.with_checksum(Kind.JOYE_LIBERT_KEY.prefix() + body)

    @classmethod
    def from_bytes(cls, data: Buffer) -> "Key":
        """Read what `to_bytes` gave.

        Raises:
            UsageError: the bytes are damaged, or are not a key.
        """
        if not isinstance(data, Buffer):
            raise UsageError(f"expected the bytes of a key, not {type(data).__name__}")
        try:
            reader = wire.open_checksummed(data, Kind.JOYE_LIBERT_KEY)
            key_set, index, nodes, next_period, size = _HEADER.unpack(reader.take(_HEADER.size))
            modulus, secret = reader.uint(size), reader.take(reader.remaining)
        except PeerError as error:
            raise UsageError(str(error)) from None
        is_valid_party = 2 <= nodes <= MAX_NODES and index <= nodes
        if len(secret) != key_bytes(modulus) or not is_valid_party:
            raise UsageError("this key is damaged; get another copy from whoever dealt it")
        return cls(index, nodes, next_period, check_modulus(modulus), key_set, bytearray(secret))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the key to a file that only its owner can read.

        Raises:
            StorageError: the file cannot be written, or exists and `overwrite` is not set.
        """
        write_file(path, self.to_bytes(), private=True, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Key":
        """Read what `save` wrote.

        Raises:
            StorageError: the file is missing, damaged, or not a key.
        """
        data = read_file(path)
        try:
            return cls.from_bytes(data)
        except UsageError as error:
            raise StorageError(f"cannot load {path}: {error}") from None


def dealt_part(key: Key) -> Dealt:
    return Dealt(key._key_set, key._secret, key._lock)


def generate_keys(nodes: int, *, modulus: int = RSA_2048) -> tuple[Key, list[Key]]:
    """Return the aggregator's key and the nodes' keys.

    Whoever runs this can read every value, so it must be a party that all the nodes trust.

    Raises:
        UsageError: `nodes` is under 2 or too large, or the modulus is plainly unfit.
    """
    nodes = whole("nodes", nodes, 2, MAX_NODES)
    run = Run(key_bytes(check_modulus(modulus)), 1)
    key_set = secrets.token_bytes(16)
    aggregator_key, *node_keys = (
        Key(index, nodes, 0, modulus, key_set, bytearray(run.size)) for index in range(nodes + 1)
    )
    for key in node_keys:
        draw_keys(memoryview(key._secret), run, key_bits(modulus))
        vectors.add(memoryview(aggregator_key._secret), key._secret, [run])
    return aggregator_key, node_keys
