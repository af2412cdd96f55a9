"""The aggregator's side of one round. Each call that raises leaves the collector as it was."""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError, SecaggError, UsageError
from .._base.files import PathLike, as_path, write_file
from .._codec import wire
from .._codec.kinds import Kind
from .._native import gmac, vectors
from .._native.base import Buffer, allocate
from .._native.vectors import Mask
from .._node.round import RoundFacts
from .._protocol import shares as _shares
from .._protocol.header import Header
from .._protocol.identity import SIGNATURE_BYTES, has_signed
from .._protocol.keys import RoundKeys
from .._protocol.request import Request
from .._protocol.roster import AGGREGATOR
from .._protocol.session import roster_of
from .._schemes.scheme import CHECK_WORDS, Progress, no_progress
from .._values.result import Result, Template
from .collector_state import REPLY_PHASES, CollectorState, Phase
from .recovery import Recovery

if TYPE_CHECKING:
    from .aggregator import Aggregator


class Collector(RoundFacts):
    """Sums one round's uploads as they arrive. Get one from `Aggregator.open_round`."""

    def __init__(
        self, aggregator: "Aggregator", request: Request, start: Template | CollectorState, /
    ) -> None:
        super().__init__(aggregator.session, request)
        self._graph, self._scheme = self._format.graph, self._format.scheme
        self._keys = RoundKeys(self._session, aggregator._identity, AGGREGATOR, request.digest)
        self._members = frozenset(request.cohort)
        self._lock = threading.RLock()
        self._result: Result | None = None
        if isinstance(start, Template):
            total = allocate(self._scheme.payload_size)[1]
            self._scheme.start_total(total)
            start = CollectorState(request.signed_by(aggregator._identity), start, total)
        self._state = start
        self._sealed, self._signatures, self._shares = (box.contents for box in start.inboxes)

    @property
    def request(self) -> bytes:
        """The message for every node of the cohort."""
        return self._state.request

    @property
    def pending(self) -> tuple[str, ...]:
        """The nodes that have yet to reply in the open phase."""
        with self._lock:
            return roster_of(self._session).names(self._silent())

    def add(self, message: Buffer | Sequence[Buffer]) -> str:
        """Verify and count an upload or a reply, whole or as a list of its parts in order.

        Returns the sender's name. An identical duplicate is ignored.
        """
        if isinstance(message, list | tuple):
            message = b"".join(map(wire.as_bytes, message))
        view = wire.as_bytes(message)
        header = Header.parse(view, *REPLY_PHASES)
        header.check_belongs_to(self._request)
        node = roster_of(self._session).positions.get(header.node)
        if node is None or node not in self._members:
            raise PeerError(f"{header.node!r} is not in the cohort of round {self.round}")
        if header.kind == Kind.UPLOAD:
            content = self._verify_upload(header, node, view)
            fingerprint = wire.sha256(view[self._format.header], view[self._format.tags])
        else:
            content, fingerprint = header.unseal(self._keys, node, view), wire.sha256(view)

        with self._lock:
            inbox = self._state.inboxes[REPLY_PHASES[header.kind]]
            if inbox.fingerprints.get(node) == fingerprint:
                return header.node
            self._check_expected(header, node, content)
            # Recorded first: Ctrl-C during the sum takes effect once the sum is complete.
            inbox.fingerprints[node], inbox.contents[node] = fingerprint, content
            try:
                if header.kind == Kind.UPLOAD:
                    self._scheme.add(self._state.total, view[self._format.payload])
            except SecaggError as error:
                del inbox.fingerprints[node], inbox.contents[node]
                raise type(error)(f"the upload from {header.node!r} is refused: {error}") from None
        return header.node

    def follow_ups(self) -> dict[str, bytes]:
        """Close the open phase and return the next asks by node: twice at most, then `{}`.

        With too few replies it raises `DropoutError`, and the phase stays open.
        """
        with self._lock:
            phase = self._state.phase
            if not self._graph.survives_dropouts or phase == Phase.CLOSED:
                return {}
            self._check_enough(phase)
            if phase == Phase.SHARES:
                _ = self._recovered_masks
            self._state.phase = Phase(phase + 1)
            return self.pending_asks()

    def pending_messages(self) -> dict[str, bytes]:
        """What each silent node is to be sent now: the request, or the open phase's ask."""
        with self._lock:
            if self._state.phase == Phase.UPLOADS:
                return dict.fromkeys(self.pending, self.request)
            return self.pending_asks()

    def pending_asks(self) -> dict[str, bytes]:
        """The open phase's asks for the nodes that are still silent, to send again."""
        with self._lock:
            if self._state.phase == Phase.UPLOADS:
                return {}
            return {self._session.nodes[node].name: self._ask(node) for node in self._silent()}

    def finish(self, *, progress: Progress | None = None) -> Result:
        """Remove the masks and return the result. It is right, or this raises."""
        with self._lock:
            if self._result is None:
                self._check_ready()
                words = self._scheme.open(
                    self._state.total, self._unmask(), progress or no_progress
                )
                nodes = roster_of(self._session).names(sorted(self._sealed))
                self._result = Result(self._request.layout, self._state.template, words, nodes)
                self._state.phase = Phase.CLOSED
            return self._result

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the round so far (mode 0600). An earlier save of this round is replaced."""
        with self._lock:
            start = CollectorState.file_start(self.request)
            with suppress(OSError), as_path(path).open("rb") as file:
                overwrite = overwrite or file.read(len(start)) == start
            write_file(path, *self._state.file_parts(), private=True, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, aggregator: "Aggregator") -> "Collector":
        """Resume a saved round. `pending_asks` then gives what is left to send."""
        from .aggregator import Aggregator

        if not isinstance(aggregator, Aggregator):
            raise UsageError("pass the Aggregator that opened the round")
        return wire.load(path, lambda data: cls._from_file(data, aggregator))

    @classmethod
    def _from_file(cls, data: bytes, aggregator: "Aggregator") -> "Collector":
        state = CollectorState.parse(data)
        collector = cls(aggregator, Request.parse(state.request, aggregator.session), state)
        if not collector._is_consistent():
            raise PeerError("this collector is damaged: its parts do not belong together")
        return collector

    def _is_consistent(self) -> bool:
        """Whether a loaded state is one that `add` and `follow_ups` could have led to."""
        state, sealed_size = self._state, self._format.shares.stop - self._format.shares.start
        if (
            len(state.total) != self._scheme.payload_size
            or not state.template.fits(self._request.layout)
            or any(len(sealed) != sealed_size for sealed in self._sealed.values())
            or any(len(signature) != SIGNATURE_BYTES for signature in self._signatures.values())
            or any(inbox.contents for inbox in state.inboxes[state.phase + 1 :])
        ):
            return False
        for phase in REPLY_PHASES.values():
            if not state.inboxes[phase].contents.keys() <= set(self._asked(phase)):
                return False
            if not self._graph.survives_dropouts:
                return state.phase == phase or (state.phase == Phase.CLOSED and self._enough(phase))
            if phase == state.phase:
                break
            if not self._enough(phase):
                return False
        return True

    def _verify_upload(self, header: Header, node: int, upload: memoryview) -> bytes:
        if len(upload) != self.upload_size:
            raise PeerError(
                f"the upload from {header.node!r} has {len(upload):,} bytes, not "
                f"{self.upload_size:,}; have it sent again, whole or as a list of all its parts"
            )
        key = self._keys.message_key(Kind.UPLOAD, node, AGGREGATOR)
        tags, message = upload[self._format.tags], upload[self._format.authenticated]
        if not gmac.is_authentic(tags, message, key, header.nonce):
            raise header.not_authentic()
        return bytes(upload[self._format.shares])

    def _check_expected(self, header: Header, node: int, content: bytes) -> None:
        phase, what = REPLY_PHASES[header.kind], f"the {header.kind.label} from {header.node!r}"
        if node in self._state.inboxes[phase].contents:
            raise PeerError(f"{what} is its second, and differs; the first one counts")
        if phase < self._state.phase:
            raise PeerError(f"{what} came after its phase had closed; the round goes on without it")
        if phase > self._state.phase or node not in self._asked(phase):
            raise PeerError(f"{what} answers nothing that this collector has asked")
        if phase == Phase.SIGNATURES:
            statement = _shares.survivor_statement(self._request.digest, self._recovery.bitmap)
            if not has_signed(self._session.nodes[node], content, statement):
                raise PeerError(f"{what} does not sign this round's survivor list")
        if phase == Phase.SHARES and len(content) != self._recovery.reply_size(node):
            raise PeerError(f"{what} does not hold the shares that were asked for")

    # Each of these three is read only once the phase that it depends on can no longer change.

    @cached_property
    def _recovery(self) -> Recovery:
        return Recovery(self._graph, self._sealed)

    @cached_property
    def _convinced(self) -> set[int]:
        return self._recovery.convinced(self._signatures)

    @cached_property
    def _recovered_masks(self) -> list[Mask]:
        masks = self._recovery.masks(self._shares, self._cancels)
        if masks is None:
            raise PeerError(
                "the released shares do not cancel the masks, so some are damaged; replies from "
                f"more nodes may repair that (silent: {quoted(self.pending) or 'none'}), else go "
                "on to a new round"
            )
        return masks

    def _asked(self, phase: Phase) -> Collection[int]:
        if phase == Phase.UPLOADS:
            return self._members
        return self._sealed if phase == Phase.SIGNATURES else self._convinced

    def _silent(self) -> list[int]:
        phase = self._state.phase
        if phase == Phase.CLOSED:
            return []
        return sorted(set(self._asked(phase)).difference(self._state.inboxes[phase].contents))

    def _ask(self, node: int) -> bytes:
        kind, content = Kind.SIGNATURE_ASK, self._recovery.bitmap
        if self._state.phase == Phase.SHARES:
            kind = Kind.SHARES_ASK
            content = self._recovery.shares_ask(node, self._signatures, self._sealed)
        header = Header.new(kind, self._request, self._session.nodes[node].name)
        return header.seal(self._keys, node, content)

    def _enough(self, phase: Phase) -> bool:
        if phase == Phase.SIGNATURES:
            return self._recovery.suffices(self._recovery.convinced(self._signatures))
        if phase == Phase.SHARES:
            return self._recovery.suffices(self._shares)
        return len(self._sealed) >= self._graph.min_survivors and (
            not self._session.sparse or Recovery(self._graph, self._sealed).suffices(self._sealed)
        )

    def _check_enough(self, phase: Phase) -> None:
        if self._enough(phase):
            return
        replied = len(self._state.inboxes[phase].contents)
        needed = (
            self._graph.min_survivors if phase == Phase.UPLOADS else self._graph.share_threshold
        )
        shortfall = f"{replied} {phase.name.lower()} have come, and {needed} are needed"
        if replied >= needed:
            shortfall = "too few of some node's neighbours have replied"
        advice = "" if self._graph.survives_dropouts else ". A threshold lets rounds survive this"
        raise DropoutError(
            f"round {self.round} waits for {quoted(self.pending)}: {shortfall}. Add their messages "
            f"when they come; never retry the same updates with a smaller cohort{advice}",
            self.pending,
        )

    def _check_ready(self) -> None:
        phase = self._state.phase
        if phase == Phase.CLOSED:
            return
        self._check_enough(phase)
        if self._graph.survives_dropouts and phase != Phase.SHARES:
            raise UsageError("the masks are still on: send out follow_ups() until it returns {}")

    def _aggregator_masks(self) -> list[Mask]:
        nodes = self._sealed if self._scheme.masks_with_aggregator else ()
        return [self._keys.mask(node) for node in nodes]

    def _cancels(self, recovered: list[Mask]) -> bool:
        check = memoryview(bytearray(self._state.total[: CHECK_WORDS.size]))
        vectors.apply_masks(check, check, [CHECK_WORDS], recovered + self._aggregator_masks())
        return not any(check)

    def _unmask(self) -> memoryview:
        runs = self._scheme.masked_runs
        masks = self._aggregator_masks()
        if self._graph.survives_dropouts:
            masks += self._recovered_masks
        unmasked = masked = self._state.total[: vectors.size_of(runs)]
        if masks:
            unmasked = allocate(len(masked))[1]
            vectors.apply_masks(unmasked, masked, runs, masks)
        if any(unmasked[: CHECK_WORDS.size]):
            raise PeerError(
                "the masks do not cancel, so the sum would be noise: a node broke the protocol; "
                "go on to a new round"
            )
        return unmasked
