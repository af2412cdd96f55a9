"""A round's progress at the aggregator: who is asked what, whose replies count, and the sums."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError, SecaggError
from .._codec.kinds import Kind
from .._native import vectors
from .._native.base import allocate
from .._native.vectors import Mask
from .._protocol import shares
from .._protocol.graph import Graph
from .._protocol.header import HEADER_BYTES, Header
from .._protocol.identity import SIGNATURE_BYTES, Identity, has_signed
from .._protocol.keys import TAG_BYTES, RoundKeys
from .._protocol.request import Request
from .._protocol.roster import AGGREGATOR
from .._protocol.second_sum import SecondSum
from .._protocol.session import Session, roster_of
from .._protocol.upload import UploadFormat
from .._schemes.scheme import Progress, no_progress
from .._schemes.vector import CHECK_WORDS
from .._values.decoder import WordSums
from .collector_state import FIRST_GROUP, FIRST_SUM, SECOND_SUM, CollectorState
from .intake import Authentic
from .phases import PHASE_OF_REPLY, Phase
from .recovery import Recovery


class Tally:
    """It follows `RULES`, below.

    Not for several threads at once. Each call that raises leaves it as it was.
    """

    def __init__(
        self,
        session: Session,
        identity: Identity,
        request: Request,
        graph: Graph,
        format: UploadFormat,
        state: CollectorState,
    ) -> None:
        self._session, self._identity, self._roster = session, identity, roster_of(session)
        self.request, self.graph, self.format, self.state = request, graph, format, state
        self.members = frozenset(request.cohort)
        self.keys = self.keys_for(format)
        self.uploads, self.signatures, self.shares, self.second_replies = state.inboxes.values()
        # Where every node must upload, no group can be left incomplete.
        self._groups = graph.groups if graph.survives_dropouts and len(graph.groups) > 1 else ()
        self._group_of = {node: index for index, group in enumerate(self._groups) for node in group}
        self._first_sum: WordSums | None = None

    def keys_for(self, format: UploadFormat) -> RoundKeys:
        return RoundKeys(self._session, self._identity, AGGREGATOR, format.digest)

    def counted(self) -> set[int]:
        """The nodes in the sum: those that uploaded, less the rest of a dropout's group."""
        left_out = (group for group in self._groups if not self._is_complete(group))
        return set(self.uploads).difference(*left_out)

    def could_unmask(self, counted: Collection[int]) -> bool:
        return len(counted) >= self.graph.min_survivors and (
            not self._session.sparse or Recovery(self.graph, counted).suffices(counted)
        )

    def silent(self) -> list[int]:
        if (phase := self.state.phase) == Phase.CLOSED:
            return []
        return sorted(set(RULES[phase].asked(self)).difference(self.state.inboxes[phase]))

    def has_enough(self) -> bool:
        return self.state.phase == Phase.CLOSED or RULES[self.state.phase].has_enough(self)

    def following(self, phase: Phase) -> Phase:
        """The phase after one that has enough."""
        later = _ORDER[_ORDER.index(phase) + 1 : -1]
        return next((each for each in later if RULES[each].happens(self)), Phase.CLOSED)

    def advance(self) -> None:
        if self.state.phase == Phase.SHARES:
            _ = self.recovered_masks  # while more shares can still repair damaged ones
        self.state.phase = self.following(self.state.phase)

    def shortfall(self) -> DropoutError:
        phase, graph, pending = self.state.phase, self.graph, self._roster.names(self.silent())
        replied, needed = len(self.state.inboxes[phase]), graph.share_threshold
        advice = "" if graph.survives_dropouts else ". A threshold lets rounds survive this"
        if phase == Phase.UPLOADS:
            replied, needed = len(self.counted()), graph.min_survivors
        reason = f"{replied} {phase.name.lower()} have come, and {needed} are needed"
        if phase == Phase.SECOND_SUM:
            reason = "a second sum needs every node that counted"
            advice = ". If they are gone, finish(partial=True) leaves those tensors at the base"
        elif replied >= needed:
            reason = "too few of some node's neighbours have replied"
        elif replied < len(self.state.inboxes[phase]):
            reason += " (only whole groups count)"
        return DropoutError(
            f"round {self.request.round} waits for {quoted(pending)}: {reason}. Add their messages "
            f"when they come; never retry the same updates with a smaller cohort{advice}",
            pending,
        )

    def ask(self, phase: Phase, node: int) -> bytes:
        if phase == Phase.SIGNATURES:
            kind, content = Kind.SIGNATURE_ASK, self.recovery.bitmap
        elif phase == Phase.SHARES:
            kind = Kind.SHARES_ASK
            content = self.recovery.shares_ask(node, self.signatures, self.uploads.part)
        else:
            kind, content = Kind.SECOND_SUM_ASK, self.second_sum.ask(self.state.request)
        header = Header.new(kind, self.request, self._roster.nodes[node].name)
        return header.seal(self.keys, node, content)

    def second_format(self, header: Header) -> UploadFormat:
        if self.state.phase != Phase.SECOND_SUM and not self.second_replies:
            raise self._unasked(header)
        return self.second_sum.format

    def count(self, header: Header, node: int, message: Authentic) -> None:
        phase = PHASE_OF_REPLY[header.kind]
        inbox = self.state.inboxes[phase]
        if inbox.fingerprints.get(node) == message.fingerprint:
            return
        self._check_expected(header, node, message.content)
        inbox.put(node, message.fingerprint, message.content)
        try:
            if phase == Phase.UPLOADS:
                self._add_upload(node, message)
            elif phase == Phase.SECOND_SUM:
                self._add(SECOND_SUM, self.second_sum.format, message)
        except SecaggError as error:
            inbox.remove(node)
            raise type(error)(f"{_describe(header)} is refused: {error}") from None

    def first_sum(self, progress: Progress = no_progress) -> WordSums:
        """Only once the uploads that count, and the shares, are enough."""
        if self._first_sum is None:
            masks = self.recovered_masks if self.graph.survives_dropouts else []
            self._first_sum = self._open(FIRST_SUM, self.format, masks, progress)
        return self._first_sum

    def sums(self, progress: Progress) -> list[WordSums]:
        """The first sum and, if it is complete, the second."""
        sums = [self.first_sum(progress)]
        if self.second_replies and RULES[Phase.SECOND_SUM].has_enough(self):
            sums.append(self._open(SECOND_SUM, self.second_sum.format, [], progress))
        return sums

    def upload_bytes(self) -> int:
        sealed = (
            max(map(inbox.size, inbox)) + HEADER_BYTES + TAG_BYTES
            for inbox in (self.signatures, self.shares)
            if inbox
        )
        second = self.second_sum.format.size if self.second_replies else 0
        return self.format.size + sum(sealed) + second

    def is_consistent(self) -> bool:
        """Whether a loaded state is one that `count` and `advance` could have led to."""
        state, sealed_size = self.state, self.format.shares.stop - self.format.shares.start
        first = {FIRST_GROUP + index for index, g in enumerate(self._groups) if self._is_apart(g)}
        first |= {FIRST_SUM} if self.counted() else set()
        totals = {key: len(total) for key, total in state.totals.items() if key != SECOND_SUM}
        if (
            not first <= totals.keys() <= first | {FIRST_SUM}
            or any(size != self.format.scheme.payload_size for size in totals.values())
            or not state.template.fits(self.request.layout)
            or any(self.uploads.size(node) != sealed_size for node in self.uploads)
            or any(self.signatures.size(node) != SIGNATURE_BYTES for node in self.signatures)
            or bool(self.second_replies) != (SECOND_SUM in state.totals)
        ):
            return False
        phase, unvisited = Phase.UPLOADS, dict(state.inboxes)
        while phase != Phase.CLOSED:
            if not set(unvisited.pop(phase)) <= set(RULES[phase].asked(self)):
                return False
            if phase == state.phase or not RULES[phase].has_enough(self):
                break
            phase = self.following(phase)
        if phase != state.phase or any(unvisited.values()):
            return False
        second = state.totals.get(SECOND_SUM)
        return second is None or len(second) == self.second_sum.format.scheme.payload_size

    # Each of these four is read only once the phases that it depends on can no longer change.

    @cached_property
    def recovery(self) -> Recovery:
        return Recovery(self.graph, self.counted())

    @cached_property
    def convinced(self) -> set[int]:
        return self.recovery.convinced(self.signatures)

    @cached_property
    def recovered_masks(self) -> list[Mask]:
        own = self._own_masks(self.format)
        masks = self.recovery.masks(self.shares, lambda found: self._cancel(FIRST_SUM, found + own))
        if masks is None:
            silent = self._roster.names(sorted(self.convinced.difference(self.shares)))
            raise PeerError(
                "the released shares do not cancel the masks, so some are damaged; replies from "
                f"more nodes may repair that (silent: {quoted(silent) or 'none'}), else go on to "
                "a new round"
            )
        return masks

    @cached_property
    def second_sum(self) -> SecondSum:
        return SecondSum.after(self._session, self.request, self.counted(), self.first_sum())

    def _check_expected(self, header: Header, node: int, content: bytes) -> None:
        phase, what = PHASE_OF_REPLY[header.kind], _describe(header)
        if node in self.state.inboxes[phase]:
            raise PeerError(f"{what} is its second, and differs; the first one counts")
        if _ORDER.index(phase) < _ORDER.index(self.state.phase):
            raise PeerError(f"{what} came after its phase had closed; the round goes on without it")
        if phase != self.state.phase or node not in RULES[phase].asked(self):
            raise self._unasked(header)
        if phase == Phase.SIGNATURES:
            statement = shares.survivor_statement(self.request.digest, self.recovery.bitmap)
            if not has_signed(self._roster.nodes[node], content, statement):
                raise PeerError(f"{what} does not sign this round's survivor list")
        if phase == Phase.SHARES and len(content) != self.recovery.reply_size(node):
            raise PeerError(f"{what} does not hold the shares that were asked for")

    def _unasked(self, header: Header) -> PeerError:
        return PeerError(f"{_describe(header)} answers nothing that this collector has asked")

    def _is_complete(self, group: Collection[int]) -> bool:
        return all(node in self.uploads for node in group)

    def _is_apart(self, group: Collection[int]) -> bool:
        return any(node in self.uploads for node in group) and not self._is_complete(group)

    def _add_upload(self, node: int, upload: Authentic) -> None:
        """A group's uploads wait in a sum of their own, as one dropout takes them all out."""
        if not self._groups:
            self._add(FIRST_SUM, self.format, upload)
            return
        index, totals = self._group_of[node], self.state.totals
        self._add(FIRST_GROUP + index, self.format, upload)
        if self._is_complete(self._groups[index]):
            complete = totals.pop(FIRST_GROUP + index)
            if totals.setdefault(FIRST_SUM, complete) is not complete:
                self.format.scheme.add(totals[FIRST_SUM], complete)

    def _add(self, key: int, format: UploadFormat, message: Authentic) -> None:
        total = self.state.totals.get(key)
        if total is None:
            total = allocate(format.scheme.payload_size)[1]
            format.scheme.start_total(total)
        for part, start in message.payload():
            format.scheme.add(total, part, start)
        self.state.totals[key] = total

    def _own_masks(self, format: UploadFormat) -> list[Mask]:
        keys = self.keys_for(format)
        return list(map(keys.mask, self.counted() if format.scheme.masks_with_aggregator else ()))

    def _cancel(self, key: int, masks: list[Mask]) -> bool:
        check = memoryview(bytearray(self.state.totals[key][: CHECK_WORDS.size]))
        vectors.apply_masks(check, check, [CHECK_WORDS], masks)
        return not any(check)

    def _open(
        self, key: int, format: UploadFormat, recovered: list[Mask], progress: Progress
    ) -> WordSums:
        masks = recovered + self._own_masks(format)
        if not self._cancel(key, masks):
            raise PeerError(
                "the masks do not cancel, so the sum would be noise: a node broke the protocol; "
                "go on to a new round"
            )
        read = format.scheme.open(self.state.totals[key], masks, progress)
        return WordSums.opened(format.layout, read, has_tags=format.has_sum_tags)


class Rule(NamedTuple):
    happens: Callable[[Tally], bool]
    """Asked once the phase before has enough."""
    asked: Callable[[Tally], Collection[int]]
    has_enough: Callable[[Tally], bool]


# In order. After the last that happens, the round is closed.
RULES = {
    Phase.UPLOADS: Rule(
        happens=lambda tally: True,
        asked=lambda tally: tally.members,
        has_enough=lambda tally: tally.could_unmask(tally.counted()),
    ),
    Phase.SIGNATURES: Rule(
        happens=lambda tally: tally.graph.survives_dropouts,
        asked=lambda tally: tally.recovery.survivors,
        has_enough=lambda tally: tally.recovery.suffices(
            tally.recovery.convinced(tally.signatures)
        ),
    ),
    Phase.SHARES: Rule(
        happens=lambda tally: tally.graph.survives_dropouts,
        asked=lambda tally: tally.convinced,
        has_enough=lambda tally: tally.recovery.suffices(tally.shares),
    ),
    Phase.SECOND_SUM: Rule(
        happens=lambda tally: bool(tally.request.layout.sized and tally.first_sum().to_sum_again),
        asked=lambda tally: tally.second_sum.counted,
        has_enough=lambda tally: len(tally.second_replies) == len(tally.second_sum.counted),
    ),
}
_ORDER = [*RULES, Phase.CLOSED]


def _describe(header: Header) -> str:
    return f"the {header.kind.label} from {header.node!r}"
