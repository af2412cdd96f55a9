"""A node's answer to the second sum of a sized round.

Tensors that outgrew their range are sent again, in a wider one, under new masks. That is safe only
if the second sum covers the same nodes and the same update as the first: any difference between
the two sums would belong to fewer nodes. So the node answers once, over the list that it has
committed to, and checks the values against the sizes that it recorded with its upload.
"""

from functools import partial
from typing import Any

from .._base.checks import quoted
from .._base.errors import PeerError, UsageError
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.streams import Writable
from .._native.base import Buffer
from .._protocol.graph import Graph
from .._protocol.header import Header
from .._protocol.identity import Identity
from .._protocol.keys import RoundKeys
from .._protocol.refusals import refusal, second_list
from .._protocol.roster import AGGREGATOR
from .._protocol.second_sum import MAX_ASK_BYTES, SecondSum
from .._protocol.session import Session, roster_of
from .._schemes.scheme import no_progress
from .._values import encoder
from .._values.update import checked_update
from .._values.words import PlainWords
from .node_file import NodeFile
from .own_sizes import OwnSizes
from .permit import Journal
from .round import checked_base
from .run_keys import keys_for
from .sender import BeforeSpending, Sender, SpendRecord


def answer(
    identity: Identity,
    file: NodeFile,
    ask: Buffer,
    values: Any,
    aux: Any,
    base: Any,
    into: Writable | None,
    before_spending: BeforeSpending | None = None,
) -> bytes:
    session, journal = file.session, Journal(file)
    position = roster_of(session).position_of(identity)
    asked = opened(identity, session, ask)
    request, counted = asked.request, wire.bitmap(asked.counted)
    sent = journal.find(request.digest)
    if sent is None or sent.sizes is None:
        raise refusal(f"this node made no upload for that request of round {request.round}")
    if sent.survivors not in (None, counted):
        raise second_list()
    partners = _partners(Graph(session, request.cohort), position, asked.counted)
    run_keys = keys_for(file, request)
    if asked.format.has_sum_tags:
        asked.check_follows_from_sizes(run_keys.group_key)
    words = _words(asked, OwnSizes.from_bytes(sent.sizes, request.layout), values, aux, base)

    def record(token: bytes) -> None:
        size, tensors = asked.format.size, list(asked.ranges)
        if not journal.spend_second_sum(request, counted, token=token, size=size, tensors=tensors):
            raise refusal(
                f"this node has answered a second sum for round {request.round}, and another "
                "could expose its update; if that reply was lost, send it again"
            )

    keys = RoundKeys(session, identity, position, asked.format.digest, run_keys.pair_secrets)
    sender = Sender(
        asked.format,
        keys,
        group_key=run_keys.group_key,
        new_header=partial(Header.new, Kind.SECOND_SUM_REPLY, request, identity.name),
        draw_masks=lambda: ([keys.mask(partner) for partner in partners], b""),
    )
    spending = SpendRecord(journal)
    try:
        return sender.send(words, spending, record, no_progress, into, before_spending)
    except BaseException:
        spending.take_back()
        raise


def opened(identity: Identity, session: Session, sealed: Buffer) -> SecondSum:
    """Authenticate an ask, and return what it asks for. Nothing is spent."""
    ask, position = wire.as_bytes(sealed), roster_of(session).position_of(identity)
    header = Header.parse(ask, Kind.SECOND_SUM_ASK)
    if header.node != identity.name:
        raise PeerError(f"this ask is for {header.node!r}, not for {identity.name!r}")
    keys = RoundKeys(session, identity, position, header.digest)
    asked = SecondSum.parse(header.unseal(keys, AGGREGATOR, ask, MAX_ASK_BYTES), session)
    header.check_belongs_to(asked.request)
    return asked


def _partners(graph: Graph, node: int, counted: frozenset[int]) -> list[int]:
    """Those whose masks hide this node's words. No seed of theirs is ever released."""
    if node not in counted:
        raise refusal("the second sum leaves this node out")
    graph.check_unsigned(node, counted)
    return [neighbour for neighbour in graph.neighbours(node) if neighbour in counted]


def _words(asked: SecondSum, own: OwnSizes, values: Any, aux: Any, given_base: Any) -> PlainWords:
    if values is None:
        raise UsageError(
            "this ask is a second sum: pass answer the values= that were protected, and the "
            "aux= and base= of that round if it had any"
        )
    layout, base = asked.request.layout, checked_base(asked.request, given_base)
    update = checked_update(layout, values, aux, own.weight)
    largest = encoder.largest_changes(layout, update, base)
    if differing := [name for name, change in largest.items() if change != own.largest[name]]:
        raise UsageError(
            f"the values of {quoted(differing, 3)} are not those that were protected in round "
            f"{asked.request.round}; pass the same ones, and keep them until the round has ended"
        )
    return encoder.sized_words(asked.format.layout, update, base, own.largest, own.blurred)
