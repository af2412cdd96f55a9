"""The registry of our binary files and messages, with the versions that this release reads.

Each kind has its own version, and a writer picks the oldest that can hold its content. Version N
of any kind is first written by release 0.N, so a reader can name the release that it lacks.
"""

from enum import Enum, unique
from typing import NamedTuple

from .._base.errors import PeerError
from .._native.base import Buffer

PROTOCOL_MARK = b"SECAGG"
PROTOCOL_PREFIX_BYTES = len(PROTOCOL_MARK) + 2
SQLITE_MARK = b"SQLite format 3\0"
_SQLITE_VERSION, _SQLITE_APPLICATION = slice(60, 64), slice(68, 72)
TELLING_BYTES = _SQLITE_APPLICATION.stop  # this much of its start tells any file's kind


class _Entry(NamedTuple):
    """On the wire: `mark`, the version, then `code`."""

    mark: bytes
    versions: tuple[int, ...] = (1,)
    code: bytes = b""
    version_bytes: int = 1
    is_database: bool = False  # `mark` is then SQLite's application id


def _protocol(code: int, *versions: int) -> _Entry:
    return _Entry(PROTOCOL_MARK, versions, bytes([code]))


@unique
class Kind(Enum):
    IDENTITY = _protocol(1, 1)
    PUBLIC_IDENTITY = _protocol(2, 1)
    SESSION = _protocol(3, 1, 2, 3)
    COLLECTOR = _protocol(4, 1, 2)
    REQUEST = _protocol(5, 1, 2, 3)
    UPLOAD = _protocol(6, 1)
    SIGNATURE_ASK = _protocol(7, 1)
    SIGNATURE_REPLY = _protocol(8, 1)
    SHARES_ASK = _protocol(9, 1)
    SHARES_REPLY = _protocol(10, 1)
    # These two only ever travel inside another message.
    SURVIVOR_LIST = _protocol(11, 1)
    SEALED_SHARES = _protocol(12, 1)
    SECOND_SUM_ASK = _protocol(13, 2)
    SECOND_SUM_REPLY = _protocol(14, 2)
    TERMS = _protocol(15, 2, 3)
    PATCH = _protocol(16, 3)
    OFFER_ASK = _protocol(17, 3)
    OFFER = _protocol(18, 3)
    SEAL_ASK = _protocol(19, 3)
    SEAL_REPLY = _protocol(20, 3)
    OPEN_ASK = _protocol(21, 3)
    OPEN_REPLY = _protocol(22, 3)
    SEALED_SECRETS = _protocol(23, 3)  # only ever inside a seal reply or an open ask
    HANDSHAKE = _protocol(24, 3)

    JOYE_LIBERT_KEY = _Entry(b"SAJK", version_bytes=2)
    JOYE_LIBERT_MESSAGE = _Entry(b"SAJM", version_bytes=2)

    # These are containers: JSON fields, then blobs.
    TRAINING_REQUEST = _Entry(b"SATRNREQ", (1, 2, 3))
    TRAINING_REPLY = _Entry(b"SATRNREP", (1, 2))
    TRAINING_UPLOAD = _Entry(b"SATRNUPL")
    TRAINING_STATE = _Entry(b"SATRNSTA")
    KEPT_UPDATE = _Entry(b"SATRNKPT", (2,))
    SUM_REQUEST = _Entry(b"SATRNSUM", (2,))
    EXPERIMENT_CHECKPOINT = _Entry(b"SAEXPCKP", (1, 2, 3))
    STUDY_TASK = _Entry(b"SASTUTSK", (2, 3))
    STUDY_REPLY = _Entry(b"SASTUREP", (2,))
    SERVER_MESSAGE = _Entry(b"SASRVMSG", (3,))
    SITE_REPLY = _Entry(b"SASITREP", (3,))
    ARRAY_FILE = _Entry(b"SAARRAYS", (3,))
    PINNED_TASK = _Entry(b"SAPINTSK", (3,))
    PINNED_REPLY = _Entry(b"SAPINREP", (3,))
    STUDY_STATE = _Entry(b"SAPINSTA", (3,))
    STUDY_PROGRESS = _Entry(b"SAPINPRG", (3,))
    EXCHANGE_FILE = _Entry(b"SAFOLDER", (3,))

    # A runtime's own record of named bytes, which has a version field and needs no mark.
    PARCEL = _Entry(b"", (1, 2, 3))

    NODE_FILE = _Entry(b"SAGG", (1, 2, 3), is_database=True)
    PLAN_REGISTRY = _Entry(b"SAPL", is_database=True)
    LEDGER = _Entry(b"SALG", (2, 3), is_database=True)

    @property
    def label(self) -> str:
        return self.name.lower().replace("joye_libert", "Joye-Libert").replace("_", " ")

    @property
    def versions(self) -> tuple[int, ...]:
        return self.value.versions

    @property
    def application_id(self) -> int:
        """For a database's `PRAGMA application_id`."""
        return int.from_bytes(self.value.mark, "big")

    def prefix(self, version: int | None = None) -> bytes:
        """The first bytes of a message.

        Without a version they are those of the kind's oldest. These also label keys and
        signatures, which therefore stay the same when the kind gets a new version.
        """
        entry = self.value
        number = entry.versions[0] if version is None else version
        return entry.mark + number.to_bytes(entry.version_bytes, "little") + entry.code

    def check_version(self, version: int) -> None:
        if version > self.versions[-1]:
            raise _too_new(self.label, version)
        if version not in self.versions:
            raise PeerError(f"this {self.label} is damaged: it has no format version {version}")


_ENTRIES = [(kind, kind.value) for kind in Kind]  # an enum is slow to go through


def identify(start: Buffer) -> tuple[Kind, int] | None:
    """The kind and version that some bytes claim to be, if they start as anything of ours."""
    head = bytes(start[:TELLING_BYTES])
    for kind, (mark, _, code, version_bytes, is_database) in _ENTRIES:
        if is_database:
            if head.startswith(SQLITE_MARK) and head[_SQLITE_APPLICATION] == mark:
                return kind, int.from_bytes(head[_SQLITE_VERSION], "big")
        elif mark and head.startswith(mark):
            end = len(mark) + version_bytes
            if len(head) >= end and head.startswith(code, end):
                return kind, int.from_bytes(head[len(mark) : end], "little")
    return None


def claimed_kind(message: object) -> Kind | None:
    """As `identify`, without the version. What is no bytes has no kind."""
    found = identify(message) if isinstance(message, Buffer) else None
    return None if found is None else found[0]


def expect(start: Buffer, *expected: Kind) -> tuple[Kind, int]:
    """As `identify`, but only for one of `expected` (any, if none), in a version that we read."""
    wanted = " or ".join(kind.label for kind in expected) or "message or file"
    found = identify(start)
    if found is None:
        if len(start) < PROTOCOL_PREFIX_BYTES or start[: len(PROTOCOL_MARK)] != PROTOCOL_MARK:
            raise PeerError(f"this is no secagg {wanted}: it does not start as one")
        version, code = start[len(PROTOCOL_MARK) : PROTOCOL_PREFIX_BYTES]
        if version > max(kind.versions[-1] for kind in Kind):
            raise _too_new("message", version)
        raise PeerError(f"expected a secagg {wanted}, but this is marked as: unknown kind {code}")
    kind, version = found
    if expected and kind not in expected:
        raise PeerError(f"expected a secagg {wanted}, but this is marked as: {kind.label}")
    kind.check_version(version)
    return found


def _too_new(label: str, version: int) -> PeerError:
    return PeerError(
        f"this {label} has format version {version}, which needs release 0.{version} or later; "
        "upgrade secagg"
    )
