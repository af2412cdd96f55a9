"""The aggregator's side of one round. Each call that raises leaves the collector as it was."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

from .._base.errors import PeerError, UsageError
from .._base.files import PathLike, new_stream
from .._base.interrupts import uninterrupted
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.streams import Readable, Writable
from .._native.base import Buffer
from .._protocol.facts import RoundFacts
from .._protocol.graph import Graph
from .._protocol.proof import proof_of
from .._protocol.request import Request
from .._protocol.session import roster_of
from .._schemes.scheme import Progress, no_progress
from .._values.base import Base
from .._values.decoder import Decoder
from .._values.patch import TensorSink, write_patch
from .._values.result import Result, SumFacts, entries_of, model_names_of, sums_of
from .._values.tree import AUX_PREFIX
from .asks import asks_from
from .collector_state import CollectorState
from .intake import Incoming
from .party import AggregatingParty, identity_of
from .phases import Phase
from .tally import Tally


class Collector(RoundFacts):
    """Sums one round's uploads as they arrive. Get one from `Aggregator.open_round`."""

    def __init__(
        self,
        party: AggregatingParty,
        request: Request,
        graph: Graph,
        state: CollectorState,
        base: Base,
        /,
    ) -> None:
        super().__init__(party.session, request, graph)
        self._roster, self._state, self._base = roster_of(party.session), state, base
        self._tally = Tally(
            party.session, identity_of(party), request, self._graph, self._format, state
        )
        self._lock = threading.RLock()
        self._result: Result | None = None  # once it is final, and holds its mean
        self._latest: Result | None = None

    @property
    def request(self) -> bytes:
        """The message for every node of the cohort."""
        return self._state.request

    @property
    def pending(self) -> tuple[str, ...]:
        """The nodes that have yet to reply in the open phase."""
        with self._lock:
            return self._roster.names(self._tally.silent())

    @property
    def needs_values(self) -> bool:
        """Whether the open follow-up is a second sum, which nodes answer from their values."""
        return self._state.phase == Phase.SECOND_SUM

    def add(self, message: Buffer | Sequence[Buffer] | Readable) -> str:
        """Verify and count an upload or a reply, and return the sender's name.

        It may be whole, a list of its parts in order, or a binary file, which is read to its end
        a part at a time. An identical duplicate is ignored.

        Raises:
            PeerError: the message is damaged, forged, late, or for another request.
            UsageError: `message` is neither bytes, a list of bytes, nor a binary file.
            StorageError: a file cannot be read, or held on disk until it is verified.
        """
        incoming, tally = Incoming(message), self._tally
        header = incoming.header
        header.check_belongs_to(self._request)
        node = self._roster.positions.get(header.node)
        if node is None or node not in tally.members:
            raise PeerError(f"{header.node!r} is not in the cohort of round {self.round}")
        if header.kind == Kind.UPLOAD:
            authentic = incoming.verify(self._format, tally.keys, node)
        elif header.kind == Kind.SECOND_SUM_REPLY:
            with self._lock:
                format = tally.second_format(header)
            authentic = incoming.verify(format, tally.keys_for(format), node)
        else:
            authentic = incoming.unseal(tally.keys, node)

        def count() -> None:
            with self._lock:
                tally.count(header, node, authentic)

        uninterrupted(count)  # or Ctrl-C could leave a node recorded, but not in the sum
        return header.node

    def follow_ups(self) -> Mapping[str, bytes]:
        """Close the open phase and return the next asks by node; in the end, `{}`.

        A threshold or a sparse graph takes two follow-ups, and a sized round may take one more.
        Where all must reply and one is silent, this returns `{}`, and `finish` raises.

        Raises:
            DropoutError: dropouts are allowed, but too many nodes are silent. The phase stays open.
            PeerError: the masks do not cancel, or the sum is one that honest nodes cannot give.
        """
        with self._lock:
            tally, phase = self._tally, self._state.phase
            if phase in (Phase.SECOND_SUM, Phase.CLOSED):
                return {}
            if not self._graph.survives_dropouts:
                if not tally.has_enough() or tally.following(phase) == Phase.CLOSED:
                    return {}
            elif not tally.has_enough():
                raise tally.shortfall()
            tally.advance()
            return self.pending_asks()

    def pending_asks(self) -> Mapping[str, bytes]:
        """The open phase's asks for the nodes that are still silent, to send again.

        It is a dict or, where the asks would fill much memory, a mapping that makes each on demand.
        """
        with self._lock:
            phase = self._state.phase
            silent = [] if phase == Phase.UPLOADS else self._tally.silent()
            return asks_from(
                {self._roster.nodes[node].name: partial(self._ask, phase, node) for node in silent}
            )

    def pending_messages(self) -> Mapping[str, bytes]:
        """What each silent node is to be sent now: the request, or the open phase's ask."""
        with self._lock:
            if self._state.phase == Phase.UPLOADS:
                return dict.fromkeys(self.pending, self.request)
            return self.pending_asks()

    def finish(
        self,
        *,
        progress: Progress | None = None,
        partial: bool = False,
        each: TensorSink | None = None,
    ) -> Result:
        """Remove the masks and return the result. It is right, or this raises.

        Args:
            progress: called with (done, total) during long steps.
            partial: if a second sum lacks a node, leave its tensors at the base, and name them in
                `Result.skipped`. The round stays open, so late answers still count.
            each: called with the name and mean of each tensor of `like`, in order. They are then
                not kept, and `Result.mean` is None.

        Raises:
            DropoutError: too few nodes have replied. Late replies can still be added.
            UsageError: follow-ups are still to be sent, or the base is missing or has changed.
            PeerError: the masks do not cancel, or the sum is one that honest nodes cannot give.
        """
        with self._lock:
            if self._result is not None and each is None:
                return self._result
            tally = self._tally
            self._check_ready(progress or no_progress, partial)
            nodes = self._roster.names(sorted(tally.counted()))
            decoder = Decoder(tally.sums(progress or no_progress), self._base, len(nodes))
            decoder.check_base()
            facts = SumFacts(self.round, self.tag, self.digest, nodes, tally.upload_bytes())
            result = self._latest = Result(decoder, self._state.template, facts, each)
            if not result.skipped:
                self._state.phase = Phase.CLOSED
                self._result = self._result if each else result
            return result

    def patch(self, *, into: Writable | None = None) -> bytes:
        """Return the round's sum as a patch, which `apply_patch` turns into the result's `mean`.

        It is as large as one upload. It holds what `finish` last returned, and calls `finish` if
        nobody has. Under a handshake it also holds the aux vars, and what `Node.verify` needs.

        Args:
            into: a binary file. The patch is then written there, and the call returns no bytes.

        Raises:
            DropoutError, UsageError, PeerError: as `finish` does.
            StorageError: `into` cannot be written.
        """
        return self._patch(into, with_aux=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the round so far, less its base, to a private file. It replaces an earlier save.

        Raises:
            StorageError: the file cannot be written, or holds something else and `overwrite` is
                not set.
        """
        with self._lock:
            overwrite = overwrite or self._state.is_saved_in(path)
            with new_stream(path, private=True, overwrite=overwrite) as draft:
                draft.writelines(self._state.file_parts())

    @classmethod
    def load(cls, path: PathLike, aggregator: AggregatingParty, *, base: Any = None) -> "Collector":
        """Resume a saved round. `pending_asks` then gives what is left to send.

        Only `finish` needs the `base` of a round that has one.

        Raises:
            StorageError: the file is missing, damaged, or from another session.
            UsageError: `aggregator` is no `Aggregator`, or `base` is not the round's.
        """
        if not isinstance(aggregator, AggregatingParty):
            raise UsageError("pass the Aggregator that opened the round")
        return wire.load_stream(path, lambda file: cls._read(file, aggregator, base))

    @classmethod
    def _read(cls, file: BinaryIO, party: AggregatingParty, base: Any = None) -> "Collector":
        state = CollectorState.read(file)
        request, start = Request.parse(state.request, party.session), Base(base)
        if base is not None and start.digest_in(request.version) != request.base_digest:
            raise UsageError("this is not the base that the round was opened with; pass that one")
        with wire.Reader(b"", Kind.COLLECTOR).validating():
            collector = cls(party, request, Graph(party.session, request.cohort), state, start)
            if not collector._tally.is_consistent():
                raise PeerError("this collector is damaged: its parts do not belong together")
        return collector

    def _patch(self, into: Writable | None, *, with_aux: bool) -> bytes:
        with self._lock:
            result = self._latest or self.finish(each=lambda name, mean: None)
            self._base.check_unchanged("the round was opened")
            entries, sums = entries_of(result), sums_of(result)
            # A model may have a key "aux". Its tensors there are checked with the aux vars, and so
            # cannot be if those are spoiled.
            needs_aux = any(name.startswith(AUX_PREFIX) for name in model_names_of(result))
            if not self._format.has_sum_tags or (needs_aux and sums[0].is_aux_spoiled):
                return write_patch(self._base.digest, entries, into)
            has_aux = (with_aux or needs_aux) and not sums[0].is_aux_spoiled
            listed = {entry.name for entry in entries}
            proof = proof_of(self.request, self._tally.counted(), sums, listed, has_aux=has_aux)
            return write_patch(self._base.digest, entries, into, list(proof))

    def _ask(self, phase: Phase, node: int) -> bytes:
        with self._lock:
            return self._tally.ask(phase, node)

    def _check_ready(self, progress: Progress, partial: bool) -> None:
        tally, phase = self._tally, self._state.phase
        if self._base.digest_in(self._request.version) != self._request.base_digest:
            raise UsageError("to finish this round, give Collector.load its base=")
        if phase == Phase.CLOSED or (partial and phase == Phase.SECOND_SUM):
            return
        if not tally.has_enough():
            raise tally.shortfall()
        if self._graph.survives_dropouts and phase in (Phase.UPLOADS, Phase.SIGNATURES):
            raise UsageError("the masks are still on: send out follow_ups() until it returns {}")
        tally.first_sum(progress)
        if tally.following(phase) == Phase.SECOND_SUM and not partial:
            raise UsageError(
                "some tensors need a second sum, as all do in a first round: send out "
                "follow_ups() until it returns {}"
            )


def patch_without_aux(collector: Collector) -> bytes:
    """As `Collector.patch`, for sites that need only the model."""
    return collector._patch(None, with_aux=False)
