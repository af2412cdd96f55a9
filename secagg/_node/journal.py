"""What a round needs from the node's file. Every write is durable when it returns."""

from typing import Protocol

from .._protocol.request import Request


class KeptUpload(Protocol):
    """What the file keeps of one upload. Sets of nodes are bitmaps."""

    @property
    def survivors(self) -> bytes | None: ...

    @property
    def sizes(self) -> bytes | None: ...


class FollowUpJournal(Protocol):
    def spend_second_sum(
        self, request: Request, counted: bytes, *, token: bytes, size: int, tensors: list[str]
    ) -> bool:
        """Record the one second sum, and `counted` as the survivors, unless others are kept."""

    def unspend(self, token: bytes, /) -> None:
        """Undo the record with this token, if there is one. No byte of its message has left."""

    def find(self, digest: bytes, /) -> KeptUpload | None: ...


class UploadJournal(FollowUpJournal, Protocol):
    def is_spent(self, round_number: int, tag: str, /) -> bool: ...

    def spend(self, request: Request, *, token: bytes, size: int, sizes: bytes | None) -> bool:
        """Record an upload of `size` bytes. Of all calls for one round and tag, one is True."""

    def out_of_range(self) -> None:
        """A value did not fit. Under rules that is a failure, which spends the round."""
