"""Rounds with a threshold: every way to fall silent, and an aggregator that lies."""

import itertools
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference
from parties import Parties

from secagg import Collector, DropoutError, PeerError, UsageError, simulate
from secagg._codec import wire
from secagg._codec.kinds import Kind
from secagg._protocol import shares as _shares
from secagg._protocol.header import HEADER_BYTES, Header
from secagg._protocol.identity import sign
from secagg._protocol.roster import AGGREGATOR

NAMES = "abcde"
LIKE = np.zeros(2)
VALUES = {name: np.array([2.0**index, -1.0]) for index, name in enumerate(NAMES)}
WEIGHTS = dict(zip(NAMES, (1, 2, 3, 4, 5), strict=True))


def mean_of(names):
    return np.average([VALUES[n] for n in names], axis=0, weights=[WEIGHTS[n] for n in names])


def upload(parties, collector, name):
    return parties.upload(name, collector, VALUES[name], weight=WEIGHTS[name])


def opened(parties, uploading, number=1):
    collector = parties.hub.open_round(number, like=LIKE)
    for name in uploading:
        collector.add(upload(parties, collector, name))
    return collector


def ask(collector, kind, name, content):
    """What an aggregator that lies can send: anything, under its real keys."""
    header = Header.new(kind, collector._request, name)
    return header.seal(collector._tally.keys, NAMES.index(name), content)


def listing(names):
    return wire.bitmap(NAMES.index(name) for name in names)


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, NAMES, threshold=0.5)  # t = 3


@pytest.fixture
def quick_folder():
    """In memory where there is such a place: thousands of synced commits are slow on a disk."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as folder:
        yield Path(folder)


@pytest.mark.parametrize(
    "size", [2, 3, pytest.param(4, marks=pytest.mark.long), pytest.param(5, marks=pytest.mark.long)]
)
def test_every_dropout_pattern(quick_folder, size):
    names, needed = NAMES[:size], size // 2 + 1
    parties = Parties(quick_folder, names, threshold=0.5, min_nodes=2)
    for number, messages in enumerate(itertools.product(range(4), repeat=size)):
        uploading, signing, answering = (
            [name for name, sent in zip(names, messages, strict=True) if sent > phase]
            for phase in range(3)
        )
        collector, asked = opened(parties, uploading, number), names
        for replied, replying in ((uploading, signing), (signing, answering), (answering, ())):
            if len(replied) < needed:
                with pytest.raises(DropoutError) as caught:
                    collector.follow_ups()
                assert set(caught.value.pending) == set(asked) - set(replied)
                break
            asked = collector.follow_ups()
            parties.answer(collector, asked, silent=set(names) - set(replying))
        else:
            result = collector.finish()
            assert result.nodes == tuple(uploading)
            assert np.array_equal(result.mean, mean_of(uploading))


def test_simulate_drops_named_nodes(scheme):
    result = simulate(VALUES, WEIGHTS, drop=["b"], threshold=2 / 3, scheme=scheme)
    assert result.nodes == ("a", "c", "d", "e")
    assert np.array_equal(result.mean, mean_of("acde"))
    with pytest.raises(DropoutError, match=r"'b', 'c'.*3 uploads have come, and 4 are needed"):
        simulate(VALUES, WEIGHTS, drop=["b", "c"], threshold=2 / 3, scheme=scheme)


def test_two_thirds_of_six_is_four_and_min_nodes_counts_too():
    with pytest.raises(DropoutError, match="5 are needed"):
        simulate([1.0] * 6, drop=["node0", "node1"], threshold=2 / 3)
    with pytest.raises(DropoutError, match="5 are needed"):
        simulate([1.0] * 6, drop=["node0", "node1"], threshold=0.5, min_nodes=5)


def test_late_replies_finish_a_round_that_is_saved_after_every_message(tmp_path, scheme):
    parties, path = Parties(tmp_path, NAMES, threshold=0.5, scheme=scheme), tmp_path / "round"
    collector = parties.hub.open_round(1, like=LIKE)
    for phase, name in itertools.product(range(3), "eca"):
        with pytest.raises(DropoutError, match=repr(name)):
            collector.follow_ups()
        if phase == 0:
            message = upload(parties, collector, name)
        else:
            message = parties.node(name).answer(collector.pending_asks()[name])
        collector.add(message)
        if name == "a":
            assert list(collector.follow_ups()) == (["a", "c", "e"] if phase < 2 else [])
        collector.save(path)
        collector = Collector.load(path, parties.hub)
        collector.add(message)
    assert np.array_equal(collector.finish().mean, mean_of("ace"))


def test_finish_needs_the_follow_ups(parties):
    with pytest.raises(UsageError, match="follow_ups"):
        opened(parties, NAMES).finish()


def test_an_ask_repeated_gets_the_same_reply(parties):
    collector = opened(parties, "abcd")
    while asks := collector.follow_ups():
        first = parties.node("a").answer(asks["a"])
        assert parties.node("a").answer(collector.pending_asks()["a"]) == first
        with pytest.raises(PeerError, match="for 'a', not for 'b'"):
            parties.node("b").answer(asks["a"])
        parties.answer(collector, asks)


def test_a_late_upload_is_refused_and_stays_hidden(parties):
    collector = opened(parties, "abcd")
    late = upload(parties, collector, "e")
    parties.answer(collector, collector.follow_ups())
    with pytest.raises(PeerError, match=r"'e'.*closed"):
        collector.add(late)
    assert np.array_equal(parties.finish(collector).mean, mean_of("abcd"))

    # The aggregator now knows all of e's pair seeds. Its self mask is still on.
    pair_masks = [parties.node("e").join(collector.request)._keys.mask(peer) for peer in range(4)]
    assert set(pair_masks) <= set(collector._tally.recovered_masks)
    head = late[HEADER_BYTES : HEADER_BYTES + 48]
    words = [(16, int.from_bytes(head[at : at + 16], "little")) for at in (0, 16, 32)]
    bared = reference.masked(words, [(seed, not subtract) for seed, subtract in pair_masks])
    assert bared.count(0) < 10
    with pytest.raises(PeerError, match="another survivor list"):
        parties.node("a").answer(ask(collector, Kind.SIGNATURE_ASK, "a", listing(NAMES)))


@pytest.mark.parametrize(
    ("survivors", "reason"),
    [
        (listing("ab"), "has 2 nodes, not 3"),
        (listing("bcd"), "leaves this node out"),
        (wire.bitmap([0, 1, 2, 9]), "beyond the cohort"),
        (listing("abc") + b"\0", "beyond the cohort"),
    ],
)
def test_a_bad_survivor_list_is_not_signed(parties, survivors, reason):
    collector = opened(parties, NAMES)
    with pytest.raises(PeerError, match=reason):
        parties.node("a").answer(ask(collector, Kind.SIGNATURE_ASK, "a", survivors))
    assert parties.finish(collector).nodes == tuple(NAMES)


def test_a_node_that_made_no_upload_signs_nothing(parties):
    collector = opened(parties, "abc")
    with pytest.raises(PeerError, match="made no upload"):
        parties.node("e").answer(ask(collector, Kind.SIGNATURE_ASK, "e", listing(NAMES)))


def test_shares_are_released_only_against_enough_true_signatures(parties):
    other = opened(parties, "abcd", number=2)
    collector = opened(parties, "abcd")
    survivors, size = listing("abcd"), _shares.sealed_size(collector._graph)

    def signature(name, names="abcd"):
        statement = _shares.survivor_statement(collector._request.digest, listing(names))
        return sign(parties.identities[name], statement)

    def answer(signatures, survivors=survivors, source=collector):
        entries = [wire.uint(NAMES.index(name), 4) + signature for name, signature in signatures]
        sealed = [source._tally.uploads[owner][:size] for owner in range(4)]
        content = b"".join((wire.blob(survivors), wire.uint(len(entries), 4), *entries, *sealed))
        return parties.node("a").answer(ask(collector, Kind.SHARES_ASK, "a", content))

    good = [(name, signature(name)) for name in "abc"]
    with pytest.raises(PeerError, match="signed no survivor list"):
        answer(good)
    parties.answer(collector, collector.follow_ups())
    for reason, arguments in (
        ("2 signatures, not 3", [good[:2]]),
        ("2 signatures, not 3", [good[:2] + good[:1]]),
        ("forged", [[*good[:2], ("c", signature("hub"))]]),
        ("forged", [[*good[:2], ("c", signature("c", "abc"))]]),
        ("not a survivor's", [[*good[:2], ("e", signature("e"))]]),
        ("another survivor list", [[(n, signature(n, "abc")) for n in "abc"], listing("abc")]),
        ("from another round", [good, survivors, other]),
    ):
        with pytest.raises(PeerError, match=f"nothing released.*{reason}"):
            answer(*arguments)
    # Four self seeds, and each survivor's one pair seed with e.
    assert len(answer(good)) == HEADER_BYTES + 8 * 32 + 16


def damaged(parties, collector, name, reply):
    """The reply with one bit of its last share flipped, under the node's real key."""
    header, node = Header.parse(memoryview(reply)), NAMES.index(name)
    content = bytearray(header.unseal(collector._tally.keys, node, memoryview(reply)))
    content[-1] ^= 1
    keys = parties.node(name)._keys(header.digest)
    return replace(header, nonce=bytes(12)).seal(keys, AGGREGATOR, bytes(content))


def test_a_damaged_share_is_an_error_until_it_can_be_worked_around(tmp_path, scheme):
    parties = Parties(tmp_path, NAMES, threshold=0.5, scheme=scheme)
    collector = opened(parties, "abcd")
    parties.answer(collector, collector.follow_ups())
    replies = {name: parties.node(name).answer(ask) for name, ask in collector.follow_ups().items()}
    for reply in (replies["a"], damaged(parties, collector, "b", replies["b"]), replies["c"]):
        collector.add(reply)
    for step in (collector.follow_ups, collector.finish):
        with pytest.raises(PeerError, match=r"damaged.*silent: 'd'"):
            step()
    with pytest.raises(PeerError, match="second"):
        collector.add(replies["b"])
    collector.add(replies["d"])
    assert np.array_equal(collector.finish().mean, mean_of("abcd"))


def test_a_false_signature_is_refused_by_the_collector(parties):
    collector = opened(parties, "abcd")
    asks = collector.follow_ups()
    with pytest.raises(PeerError, match="does not sign"):
        collector.add(damaged(parties, collector, "a", parties.node("a").answer(asks["a"])))
    assert collector.pending == tuple("abcd")
