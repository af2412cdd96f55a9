"""What a node keeps of a sized upload, to answer a second sum with the same update."""

import struct
from dataclasses import dataclass

from .._base.errors import StorageError
from .._codec import wire
from .._native.sizes import SIZE_BYTES
from .._values import encoder
from .._values.base import Base
from .._values.layout import Layout
from .._values.update import Update

_WEIGHT_BYTES = 8
_ENTRY = struct.Struct(f"<d{SIZE_BYTES}s")


@dataclass(frozen=True, repr=False)
class OwnSizes:
    weight: int
    largest: dict[str, float]  # each sized tensor's max|d|
    blurred: dict[str, bytes]  # and the size that went into the sum

    @classmethod
    def measure(cls, layout: Layout, update: Update, base: Base) -> "OwnSizes":
        largest = encoder.largest_changes(layout, update, base)
        return cls(update.weight, largest, encoder.blurred_sizes(layout, update, largest))

    def to_bytes(self) -> bytes:
        entries = (_ENTRY.pack(change, self.blurred[name]) for name, change in self.largest.items())
        return wire.uint(self.weight, _WEIGHT_BYTES) + b"".join(entries)

    @classmethod
    def from_bytes(cls, data: bytes, layout: Layout) -> "OwnSizes":
        if len(data) != _WEIGHT_BYTES + _ENTRY.size * len(layout.sized):
            raise StorageError("the node's file is damaged; start a new session, not from a backup")
        entries = dict(zip(layout.sized, _ENTRY.iter_unpack(data[_WEIGHT_BYTES:]), strict=True))
        return cls(
            int.from_bytes(data[:_WEIGHT_BYTES], "little"),
            {name: change for name, (change, _) in entries.items()},
            {name: size for name, (_, size) in entries.items()},
        )
