"""Saving and loading, for the small objects that parties keep and exchange."""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

from .._base.files import PathLike, write_file
from .._native.base import Buffer
from . import wire
from .kinds import Kind

S = TypeVar("S", bound="Stored")


class Stored(ABC):
    _kind: ClassVar[Kind]
    _private: ClassVar[bool] = False

    @abstractmethod
    def _fields(self) -> bytes: ...

    @classmethod
    @abstractmethod
    def _read(cls: type[S], reader: wire.Reader) -> S: ...

    def _version(self) -> int:
        """The oldest format that holds this object."""
        return self._kind.versions[0]

    def to_bytes(self) -> bytes:
        """The same bytes that `save` writes."""
        return wire.with_checksum(self._kind.prefix(self._version()) + self._fields())

    @classmethod
    def from_bytes(cls: type[S], data: Buffer) -> S:
        """Read what `to_bytes` gave.

        Raises:
            PeerError: the bytes are damaged, of another kind, or of a newer release.
        """
        reader = wire.open_checksummed(data, cls._kind)
        with reader.validating():
            parsed = cls._read(reader)
        if parsed.to_bytes() != bytes(data):
            raise reader.damaged("it is not in canonical form")
        return parsed

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the file atomically. Only its owner can read one that holds secrets.

        Raises:
            StorageError: it exists and `overwrite` is not set, or it cannot be written.
        """
        write_file(path, self.to_bytes(), private=self._private, overwrite=overwrite)

    @classmethod
    def load(cls: type[S], path: PathLike) -> S:
        """Read what `save` wrote.

        Raises:
            StorageError: the file is missing, damaged or of another kind.
        """
        return wire.load(path, cls.from_bytes)
