"""Which of a run's sites are there, which of them a round can use, and when the run must stop."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError, UsageError
from .._node.rules import Rules
from .._protocol.graph import Graph, whole_groups
from .._protocol.identity import PublicIdentity
from .._protocol.session import Session, roster_of
from .steps import GONE, SILENT, NoReply

LONGEST_REST = 15  # rounds
MOST_LOST_ROUNDS = 3  # in a row


@dataclass(frozen=True)
class Member:
    """A site's answer to a greeting. `newest` is the last format version that it reads."""

    public: PublicIdentity
    ticket: str
    newest: int
    max_key_days: float = field(default=Rules.max_key_days, kw_only=True)


Address = TypeVar("Address", bound=Hashable)  # a runtime's own name for a site
M = TypeVar("M", bound=Member)

# Greets some addresses, each with the member that was last met there, and returns their answers.
Greet = Callable[[dict[Address, M | None]], Mapping[Address, M | NoReply]]


class StalledError(PeerError):
    """The run cannot make progress, so no further round is worth trying."""

    def __init__(self, message: str, pending: Iterable[str]) -> None:
        super().__init__(message)
        self.pending = tuple(pending)


class Attendance(Generic[Address, M]):
    """The sites of one session.

    A site that fails must be greeted again, as it may have lost its files. One that keeps failing
    rests for ever more rounds, so that it neither holds up each round nor, without a threshold,
    sinks it.

    Attributes:
        present: each site that has answered a greeting and has not failed since, by name.
        reasons: why each other address is not among them.
    """

    def __init__(self, session: Session, log: logging.Logger) -> None:
        self.present: dict[str, M] = {}
        self.reasons: dict[Address, NoReply] = {}
        self._session, self._log = session, log
        self._roster = {public.name: public for public in session.nodes}
        self._addresses: dict[str, Address] = {}
        self._last_met: dict[Address, M] = {}
        self._outsiders: set[Address] = set()
        self._failures: Counter[Address] = Counter()
        self._rest_until: dict[Address, int] = {}
        self._refusing: dict[str, str] = {}  # each site that has refused for good, and why
        self._round = self._lost_rounds = 0

    def greet(self, round: int, addresses: Iterable[Address], greet: Greet[Address, M]) -> None:
        """Before a round: drop the sites that have gone, and greet those that are new or failed."""
        self._round = round
        connected = dict.fromkeys(addresses)
        for name in [name for name in self.present if self._addresses[name] not in connected]:
            self._log.warning("secagg: site %r is no longer connected", name)
            del self.present[name]
            self.reasons[self._addresses[name]] = GONE
        # One that has been away may come back mended.
        self._rest_until = {a: until for a, until in self._rest_until.items() if a in connected}
        settled = self._outsiders | {self._addresses[name] for name in self.present}
        if len(self.present) == len(self._roster):  # Nobody is missed, so ask nobody twice.
            settled |= self.reasons.keys()
        strangers = [address for address in connected if address not in settled]
        resting = [address for address in strangers if self._rest_until.get(address, 0) > round]
        self._greet([address for address in strangers if address not in resting], greet)
        if not self.can_sum(self.present):
            self._greet(resting, greet)

    def end_rests(self) -> None:
        """The next greeting asks every site that is missing."""
        self._rest_until.clear()

    def take(self, address: Address, answer: M | NoReply) -> None:
        """Note one answer to a greeting."""
        if isinstance(answer, NoReply):
            self._log.warning("secagg: site %r is left out: %s", address, answer.reason)
            self._rest(address, answer)
        elif self._roster.get(answer.public.name) != answer.public:
            self._log.warning("secagg: site %r is left out: its key is not on the roster", address)
            self.reasons[address] = NoReply("its key is not on the roster", for_good=True)
            self._outsiders.add(address)
        else:  # A restarted site may come back under a new address.
            name = answer.public.name
            self.present[name], self._addresses[name] = answer, address
            self._last_met[address] = answer
            self.reasons.pop(address, None)

    def address_of(self, name: str) -> Address:
        return self._addresses[name]

    def usable(self, names: Iterable[str]) -> list[str]:
        """Those of the sites that are there, with the rest of their groups."""
        return whole_groups(self._session, (name for name in names if name in self.present))

    def can_sum(self, names: Iterable[str]) -> bool:
        return self._why_no_sum(whole_groups(self._session, names)) is None

    def cohort(self, names: Iterable[str]) -> list[str]:
        """As `usable`, but raises `DropoutError` with the reasons if they are too few for a sum."""
        cohort = self.usable(names)
        if (why := self._why_no_sum(cohort)) is None:
            return cohort
        absent = [name for name in self._roster if name not in self.present]
        lines = [f"round {self._round} has too few sites ({quoted(cohort) or 'none'}): {why}."]
        lines += [f"{address}: {reply.reason}" for address, reply in self.reasons.items()]
        if not any(reply.for_good for reply in self.reasons.values()):
            lines.append(f"Wait for {quoted(absent)}." if absent else "Sample more sites.")
        raise DropoutError("\n".join(lines), absent)

    def failed(self, name: str, reply: NoReply) -> None:
        """A site of the cohort was silent, has refused or has failed."""
        if reply.for_good:
            self._refusing[name] = reply.reason
        if self.present.pop(name, None) is not None:
            self._rest(self._addresses[name], reply)

    def counted(self, names: Iterable[str]) -> None:
        """A round has a result, in which these sites counted."""
        self._lost_rounds = 0
        for name in names:
            self._failures.pop(self._addresses[name], None)
            self._refusing.pop(name, None)

    def check_willing(self) -> None:
        """Raise `StalledError` if so many sites refuse for good that the rest are too few.

        No later round would fare better, and each try would cost the others' privacy budgets.
        """
        if self._refusing and not self.can_sum(self._roster.keys() - self._refusing.keys()):
            reasons = "".join(f"\n{name}: {reason}" for name, reason in self._refusing.items())
            raise StalledError(
                f"too many sites refuse for the run to go on:{reasons}", self._refusing
            )

    def lost(self, error: DropoutError) -> None:
        """A round has no result. Raise `StalledError` if it is time to give up."""
        self.check_willing()
        self._lost_rounds += 1
        if self._lost_rounds >= MOST_LOST_ROUNDS:
            raise StalledError(
                f"the run stops, as {self._lost_rounds} rounds in a row had no result. In the "
                f"last one, {error}",
                error.pending,
            )

    def _greet(self, addresses: list[Address], greet: Greet[Address, M]) -> None:
        if addresses:
            answers = greet({address: self._last_met.get(address) for address in addresses})
            for address in addresses:
                self.take(address, answers.get(address, SILENT))

    def _rest(self, address: Address, reply: NoReply) -> None:
        """Even a refusal for good is asked about now and then: its operator may change the rule."""
        rest = LONGEST_REST
        if not reply.for_good:
            rest = min(2 ** self._failures[address] - 1, LONGEST_REST)
        self._rest_until[address] = self._round + 1 + rest
        self._failures[address] += 1
        self.reasons[address] = reply

    def _why_no_sum(self, cohort: list[str]) -> str | None:
        try:
            Graph(self._session, roster_of(self._session).cohort(cohort))
        except UsageError as error:
            return str(error)
        return None
