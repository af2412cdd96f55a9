"""A node's side of one round, from the request to the upload.

The node adds a mask for each neighbour, which that neighbour subtracts, so the masks cancel in the
sum and nowhere else. All of them derive from the request's digest. If nodes may drop out, it also
adds a mask of its own, and sends sealed shares of every seed along with the upload.
"""

import os
import threading
from collections.abc import Collection
from functools import partial
from typing import Any

from .._base.errors import PeerError, RangeError, UsageError
from .._codec.kinds import Kind
from .._codec.streams import Writable, check_writable
from .._native.vectors import SEED_BYTES, Mask
from .._protocol import shares
from .._protocol.facts import RoundFacts
from .._protocol.graph import Graph
from .._protocol.header import Header
from .._protocol.identity import Identity
from .._protocol.keys import RoundKeys
from .._protocol.request import Request
from .._protocol.session import Session, roster_of
from .._schemes.scheme import Progress, no_progress
from .._values import advice, encoder
from .._values.base import Base
from .._values.update import Update, checked_update
from .._values.words import PlainWords
from .journal import UploadJournal
from .own_sizes import OwnSizes
from .run_keys import RunKeys
from .sender import BeforeSpending, Sender, SpendRecord


class SecaggRound(RoundFacts):
    """A request that a node has checked. Get one from `Node.join`."""

    def __init__(
        self,
        identity: Identity,
        session: Session,
        request: Request,
        graph: Graph,
        journal: UploadJournal,
        run_keys: RunKeys,
        base: Any,
        /,
    ) -> None:
        try:
            super().__init__(session, request, graph)
        except UsageError as error:
            raise PeerError(f"this request breaks the session's policy: {error}") from None
        self._name, self._journal = identity.name, journal
        self._base = checked_base(request, base)
        position = roster_of(session).position_of(identity)
        self._keys = RoundKeys(session, identity, position, request.digest, run_keys.pair_secrets)
        self._lock = threading.Lock()
        self._sender = Sender(
            self._format,
            self._keys,
            group_key=run_keys.group_key,
            new_header=partial(Header.new, Kind.UPLOAD, request, identity.name),
            draw_masks=partial(_draw_masks, self._graph, self._keys),
        )

    @property
    def spent(self) -> bool:
        """Whether this node has already protected an update for this round and tag."""
        return self._journal.is_spent(self.round, self.tag)

    def precompute(self, *, progress: Progress | None = None) -> None:
        """Do the work that needs no values. It may run in another thread while the node trains.

        The result takes as much memory as the upload.

        Raises:
            UsageError: the round is spent.
        """
        with self._lock:
            self._check_unspent()
            self._sender.precompute(progress or no_progress)

    def protect(
        self,
        values: Any,
        *,
        weight: int = 1,
        aux: Any = None,
        progress: Progress | None = None,
        into: Writable | None = None,
    ) -> bytes:
        """Return the upload. It is made once only: keep it until it has arrived.

        A call that raises has sent and spent nothing, so it can be repeated with other values.
        The exceptions are a stream that was cut after its first byte and, on a node with rules, a
        `RangeError`.

        Args:
            values: the node's whole model, not its change, even in a round with a base. With
                `bits` or `noise`, a tensor may be float32 where the round has a 16-bit float.
            weight: a whole number, such as a count of samples. With noise it counts as 1.
            aux: the aux vars, if the round has any.
            progress: called with (done, total) during long steps.
            into: a binary file. The upload is then written there, a part at a time, and the call
                returns no bytes.

        Raises:
            RangeError: a value or the weight is NaN, infinite or too large for the round.
            UsageError: the values do not fit the round's layout, or the round is spent.
            PeerError: the node's budget can no longer pay for the round, or its handshake's keys
                are gone.
            StorageError: the node's file, its ledger or `into` cannot be written.
        """
        return self._protect(values, weight, aux, progress, into, (), None)

    def _protect(
        self,
        values: Any,
        weight: int,
        aux: Any,
        progress: Progress | None,
        into: Writable | None,
        spoiled: Collection[str],
        before_spending: BeforeSpending | None,
    ) -> bytes:
        if into is not None:
            check_writable(into)
        layout, may_wrap = self._request.layout, self._format.scheme.exact_words_wrap
        spending = SpendRecord(self._journal)
        try:
            random = {n: encoder.random_words(layout, n, may_wrap=may_wrap) for n in spoiled}
            update = checked_update(layout, values, aux, weight)._replace(spoiled=random)
            with self._lock:
                self._check_unspent()
                words, sizes = self._words(update)
                record = partial(self._spend, sizes)
                return self._sender.send(
                    words, spending, record, progress or no_progress, into, before_spending
                )
        except BaseException as error:
            spending.take_back()
            if isinstance(error, RangeError):
                self._journal.out_of_range()
            raise

    def _words(self, update: Update) -> tuple[PlainWords, bytes | None]:
        layout, base = self._request.layout, self._base
        if layout.changes is None:
            advice.warn_if_sums_split(layout)
            return encoder.fixed_words(layout, update), None
        base.check_unchanged("join")
        if plan := layout.noise_plan:
            return encoder.noisy_words(layout, plan, self._graph.honest_nodes, update, base), None
        own = OwnSizes.measure(layout, update, base)
        return encoder.sized_words(layout, update, base, own.largest, own.blurred), own.to_bytes()

    def _spend(self, sizes: bytes | None, token: bytes) -> None:
        if not self._journal.spend(self._request, token=token, size=self.upload_size, sizes=sizes):
            raise self._spent_error()

    def _check_unspent(self) -> None:
        if self.spent:
            raise self._spent_error()

    def _spent_error(self) -> UsageError:
        return UsageError(
            f"{self._name!r} has already protected an update for round {self.round}, tag "
            f"{self.tag!r}, and a second could expose both; send the first upload again, or go on "
            "to a new round"
        )


def protect_via_draft(
    joined: SecaggRound,
    values: Any,
    *,
    weight: int,
    aux: Any,
    spoiled: Collection[str],
    progress: Progress | None,
    into: Writable | None,
    before_spending: BeforeSpending,
) -> bytes:
    """As `SecaggRound.protect`, for a caller that stores the upload before the round is spent.

    The small tensors named in `spoiled` get random words in place of their values.
    """
    return joined._protect(values, weight, aux, progress, into, spoiled, before_spending)


def checked_base(request: Request, given: Any) -> Base:
    if given is None and request.base_digest:
        raise UsageError("this request is bound to a base; pass it, as received, as base=")
    if given is not None and not request.base_digest:
        raise PeerError("this request is bound to no base; open the round with bits= and base=")
    base = Base.of(given)
    if base.digest_in(request.version) != request.base_digest:
        raise PeerError(
            "the base is not the one that the request names; pass the model as it was received, "
            "before any training, or check the aggregator"
        )
    if mismatch := base.mismatch(request.layout.declared):
        raise PeerError(f"this request does not fit its own base: {mismatch}")
    return base


def _draw_masks(graph: Graph, keys: RoundKeys) -> tuple[list[Mask], bytes]:
    masks = [keys.mask(neighbour) for neighbour in graph.neighbours(keys.position)]
    if not graph.survives_dropouts:
        return masks, b""
    masks.insert(0, Mask(os.urandom(SEED_BYTES), subtract=False))
    return masks, shares.seal(graph, keys, [mask.seed for mask in masks])
