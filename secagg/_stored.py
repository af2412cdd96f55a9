"""Saving and loading, for the small objects that parties keep and exchange."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

from . import _wire
from ._files import PathLike, write_file
from ._native.base import Buffer

S = TypeVar("S", bound="Stored")


class Stored(ABC):
    _kind: ClassVar[_wire.Kind]
    _private: ClassVar[bool] = False

    @abstractmethod
    def _fields(self) -> bytes: ...

    @classmethod
    @abstractmethod
    def _read(cls: type[S], reader: _wire.Reader) -> S: ...

    def to_bytes(self) -> bytes:
        return _wire.with_checksum(self._kind.envelope + self._fields())

    @classmethod
    def from_bytes(cls: type[S], data: Buffer) -> S:
        reader = _wire.open_checksummed(data, cls._kind)
        with reader.validating():
            parsed = cls._read(reader)
        if parsed.to_bytes() != bytes(data):
            raise reader.damaged("it is not in canonical form")
        return parsed

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the file atomically. One that holds secrets gets mode 0600."""
        write_file(path, self.to_bytes(), private=self._private, overwrite=overwrite)

    @classmethod
    def load(cls: type[S], path: PathLike) -> S:
        return _wire.load(path, cls.from_bytes)
