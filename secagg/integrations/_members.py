"""Who is behind each of a runtime's addresses."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from .. import PublicIdentity
from .._base.errors import PeerError
from .._codec.parcel import Parcel, checked, field
from .._node.site import is_ticket

SILENT = "no reply in time"


class Failure(NamedTuple):
    """In place of a site's parcel."""

    reason: str
    is_refusal: bool = False  # the site itself said so, and would say it again


Address = TypeVar("Address", bound=Hashable)  # the runtime's own name for a site
Replies = Iterable[tuple[Address, object]]  # each a parcel or a Failure
Exchange = Callable[[Mapping[Address, Parcel]], Replies[Address]]


@dataclass(frozen=True)
class Member:
    public: PublicIdentity
    ticket: str
    reads_version_2: bool

    @classmethod
    def from_hello(cls, reply: object) -> "Member":
        hello = opened(reply)
        ticket = field(hello, "ticket").decode(errors="replace")
        if not is_ticket(ticket):
            raise PeerError("the message's ticket is damaged")
        return cls(PublicIdentity.from_bytes(field(hello, "identity")), ticket, "newest" in hello)


class Greetings(Generic[Address]):
    """When to greet an address. Each greeting can hold a round up for a whole timeout."""

    def __init__(self) -> None:
        self._step = 0
        self._answered: set[Address] = set()
        self._waits: dict[Address, tuple[float, int]] = {}  # until which step, and after how many

    def due(self, connected: Iterable[Address]) -> list[Address]:
        """Count a step, and return whom to greet before it."""
        self._step += 1
        strangers = [address for address in connected if address not in self._answered]
        # One that has been away may come back mended.
        self._waits = {a: self._waits.get(a, (0, 0)) for a in strangers}
        return [address for address, (until, _) in self._waits.items() if until <= self._step]

    def answered(self, address: Address) -> None:
        self._answered.add(address)

    def failed(self, address: Address, *, for_good: bool) -> None:
        tries = self._waits[address][1] + 1
        self._waits[address] = math.inf if for_good else self._step + 4**tries, tries


def opened(reply: object) -> Parcel:
    if isinstance(reply, Failure):
        raise PeerError(reply.reason)
    return checked(reply)
