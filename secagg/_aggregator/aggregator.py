"""The party that opens rounds and learns their sums."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .._base.checks import quoted, text, whole
from .._base.errors import UsageError
from .._base.limits import MAX_NAME_BYTES
from .._codec.kinds import Kind
from .._protocol.graph import Graph
from .._protocol.request import SALT_BYTES, Request
from .._protocol.session import digest_of, roster_of
from .._schemes.registry import SCHEMES
from .._values import planning, tree
from .._values.base import Base
from .._values.noise import Noise
from .collector import Collector
from .collector_state import CollectorState
from .handshake import Handshake
from .party import AggregatingParty


class Aggregator(AggregatingParty):
    """Opens the rounds of a session. `identity` is the one that the session names for it.

    Raises:
        UsageError: `identity` is not the session's aggregator.
    """

    def handshake(self, *, cohort: Iterable[str] | None = None) -> Handshake:
        """Start a handshake, which a session with `handshake=True` needs before its first round.

        Pass it to `drive`. It takes three exchanges, and gives the nodes fresh keys. Run another
        when a node joins late, or after this aggregator has restarted. Finish any open round first,
        as the nodes then erase that round's keys.

        Args:
            cohort: the names of the nodes that take part; all by default. Each round's cohort must
                be among them.

        Raises:
            UsageError: the session has no handshake, or its terms forbid this cohort.
        """
        if not self._session.handshake:
            raise UsageError("this session has no handshake; make one with handshake=True")
        invited = roster_of(self._session).cohort(cohort)
        Graph(self._session, invited)
        self._agreed = None
        return Handshake(self, invited)

    def open_round(
        self,
        round: int,
        *,
        like: Any,
        tag: str = "",
        cohort: Iterable[str] | None = None,
        aux_like: Any = None,
        aux_weighted: bool | Iterable[str] = False,
        clip: float | Mapping[str, float] | None = None,
        max_weight: int | None = None,
        model: Any = None,
        bits: int | None = None,
        base: Any = None,
        scales: Mapping[str, float] | None = None,
        noise: Noise | None = None,
        format_version: int = 2,
    ) -> Collector:
        """Describe a round, and return the collector whose `.request` goes to the cohort.

        Args:
            round: the round's number. A node protects once per number and tag.
            like: an array or tensor, or a nested list or mapping of them. Updates must have its
                names, shapes and dtypes. Its values are not read.
            tag: tells apart several aggregations of one round.
            cohort: the names of the nodes that take part. By default those are all, or all members
                of the handshake.
            aux_like: the same as `like`, for aux vars: further tensors, such as metrics or an
                optimizer's state, that travel in the same upload.
            aux_weighted: True, or the keys of `aux_like` that get a weighted mean. The others get
                a plain one.
            clip: without `bits`, declares abs(value) <= clip, for all tensors or by name, which
                halves the size of large float tensors. A node beyond it gets an error.
            max_weight: the greatest weight that a node may have. `clip` needs it.
            model: the model sent out with the request. The sum then covers only nodes that got
                this same model.
            bits: 8, 16 or 32 makes this a sized round, in which a value takes so many bits.
            base: with `bits` or `noise`, the model that the nodes start from. They then send
                their change from it. It is bound as `model` is, and must not change until the
                round has finished.
            scales: with `bits`, the last round's `Result.scales`. They save a follow-up.
            noise: the nodes clip their changes and add noise inside the sum.
            format_version: the newest format that every node reads. Pass 3 once all have release
                0.3: a sized round then keeps normalisation layers' statistics exact, sums a
                tensor again if its scale was far too large, and hashes its base faster. Under
                a handshake it is always 3.

        Raises:
            UsageError: an argument is not valid, the options do not go together, or the session's
                terms forbid this cohort. Or the session needs a handshake with all of the cohort.
            RangeError: at this `clip` and `max_weight`, the sum could overflow its words.
        """
        members = self._members(cohort)
        scheme = SCHEMES[self._session.scheme]
        changes = planning.asked_changes(
            bits, noise, scheme.default_bits, base=base, scales=scales, clip=clip
        )
        version = whole("format_version", format_version, 2, Kind.REQUEST.versions[-1])
        if self._session.handshake:
            version = max(version, 3)
        graph = Graph(self._session, members)
        if changes:
            honest = graph.honest_nodes if noise else 0
            slack = scheme.slack(len(members))
            changes = changes._replace(slack=slack, honest=honest, version=version)
        start = Base.of(base)
        layout, template = planning.plan(
            like,
            aux_like,
            aux_weighted=aux_weighted,
            clip=clip,
            max_weight=max_weight,
            nodes=len(members),
            changes=changes,
            base=start,
            scales=scales,
        )
        request = Request(
            session_digest=digest_of(self._session),
            transcript=self._agreed.transcript if self._agreed else b"",
            round=whole("round", round),
            salt=os.urandom(SALT_BYTES),
            tag=text("tag", tag, MAX_NAME_BYTES, in_bytes=True, may_be_empty=True),
            cohort=members,
            model_digest=b"" if model is None else tree.model_digest(model),
            base_digest=start.digest_in(layout.version),
            layout=layout,
        )
        state = CollectorState(request.signed_by(self._identity), template)
        return Collector(self, request, graph, state, start)

    def _members(self, cohort: Iterable[str] | None) -> tuple[int, ...]:
        roster = roster_of(self._session)
        if not self._session.handshake:
            return roster.cohort(cohort)
        if self._agreed is None:
            raise UsageError(
                "this session needs a handshake before a round; first run "
                "drive(aggregator.handshake(), exchange)"
            )
        members = self._agreed.members if cohort is None else roster.cohort(cohort)
        if outsiders := sorted(set(members).difference(self._agreed.members)):
            raise UsageError(
                f"{quoted(roster.names(outsiders))} took no part in the last handshake; run a new "
                "one with them, or leave them out of the cohort"
            )
        return members
