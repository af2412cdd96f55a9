"""Shares of a node's seeds, encrypted to their holders, and the follow-ups that release them.

Where nodes may drop out, an upload lies under a self mask as well as its pair masks. The node
splits the seeds of all of them into Shamir shares, which travel with its upload. Then:

1. The aggregator lists the survivors, whose uploads it has. Each node signs one such list.
2. A node that is shown enough signatures on the very list that it signed releases shares: of each
   survivor's self seed, and of that survivor's pair seeds with the nodes that dropped out.

A pair seed of two survivors is never released, so their uploads open only as a sum. The self seed
of a node that dropped out is never released, so its upload stays hidden if it arrives late.
"""

import os
from collections.abc import Iterable, Mapping, Sequence

from .._base.limits import MAX_NODES
from .._codec import wire
from .._codec.kinds import Kind
from .._native import shamir
from .._native.base import wipe
from .._native.vectors import SEED_BYTES
from .graph import Graph
from .identity import SIGNATURE_BYTES, has_signed
from .keys import NONCE_BYTES, TAG_BYTES, RoundKeys
from .refusals import refusal, second_list
from .session import Session


def sealed_size(graph: Graph) -> int:
    """Of one holder's shares: of the self seed, then of one pair seed per neighbour."""
    return NONCE_BYTES + SEED_BYTES * (1 + graph.degree) + TAG_BYTES


def seal(graph: Graph, keys: RoundKeys, seeds: Sequence[bytes]) -> bytes:
    """For each holder in turn: a nonce, and its encrypted shares of all the seeds."""
    secrets = bytearray().join(seeds)
    shares = shamir.split(secrets, graph.holder_count, graph.share_threshold)
    try:
        sealed = []
        for index, holder in enumerate(graph.holders(keys.position)):
            share = memoryview(shares)[index * len(secrets) : (index + 1) * len(secrets)]
            nonce = os.urandom(NONCE_BYTES)
            sealed += [nonce, keys.encrypt(Kind.SEALED_SHARES, holder, nonce, share)]
        return b"".join(sealed)
    finally:
        wipe(secrets)
        wipe(shares)


def survivor_statement(digest: bytes, survivors: bytes) -> bytes:
    """What a survivor signs. `survivors` is a bitmap."""
    return Kind.SURVIVOR_LIST.prefix() + digest + survivors


def check_survivors(graph: Graph, node: int, bits: bytes) -> frozenset[int]:
    """The nodes of a list that `node` is asked to sign, unless it must refuse."""
    # The cut bounds the work. A longer list then fails the comparison.
    survivors = frozenset(wire.positions(bits[: MAX_NODES // 8]))
    if wire.bitmap(survivors) != bits:
        raise refusal("the survivor list reaches beyond the cohort")
    if node not in survivors:
        raise refusal("the survivor list leaves this node out")
    graph.check_counted(survivors)
    return survivors


def shares_ask(survivors: bytes, signatures: Mapping[int, bytes], sealed: Iterable[bytes]) -> bytes:
    """The list, signatures on it, and the sealed shares that the survivors sent this holder."""
    entries = (wire.uint(signer, 4) + signature for signer, signature in signatures.items())
    return b"".join((wire.blob(survivors), wire.uint(len(signatures), 4), *entries, *sealed))


def release(
    session: Session, graph: Graph, keys: RoundKeys, digest: bytes, signed: bytes, ask: bytes
) -> bytes:
    """Check a `shares_ask` against the list that this node `signed`; return the shares it earns."""
    reader = wire.Reader(ask, Kind.SHARES_ASK)
    if reader.blob() != signed:
        raise second_list()
    survivors = frozenset(wire.positions(signed))
    owners = [owner for owner in graph.holders(keys.position) if owner in survivors]

    _check_signatures(reader, session, graph, owners, survivor_statement(digest, signed))

    released = []
    for owner in owners:
        sealed = reader.take(sealed_size(graph))
        shares = keys.decrypt(Kind.SEALED_SHARES, owner, sealed[:NONCE_BYTES], sealed[NONCE_BYTES:])
        if shares is None:
            name = session.nodes[owner].name
            raise refusal(f"the shares from {name!r} are damaged, or from another round")
        for place, _ in graph.released_seeds(owner, survivors):
            released.append(shares[place * SEED_BYTES : (place + 1) * SEED_BYTES])
    reader.end()
    return b"".join(released)


def _check_signatures(
    reader: wire.Reader, session: Session, graph: Graph, allowed: Sequence[int], statement: bytes
) -> None:
    """Read the ask's signatures. Enough different nodes of `allowed` must have signed."""
    signers = set()
    for _ in range(reader.uint(4, graph.holder_count, "the number of signatures")):
        signer, signature = reader.uint(4), reader.raw(SIGNATURE_BYTES)
        if signer not in allowed or not has_signed(session.nodes[signer], signature, statement):
            raise refusal("a signature on the survivor list is forged, or not a survivor's")
        signers.add(signer)
    if len(signers) < graph.share_threshold:
        raise refusal(
            f"the survivor list has {len(signers)} signatures, not {graph.share_threshold}"
        )
