"""What a sized round must not give a server that picks its ranges and lists to spy."""

import numpy as np
import pytest
from parties import Parties

from secagg import Collector, PeerError, SparseGraph, UsageError, drive
from secagg._codec.kinds import Kind
from secagg._protocol.header import HEADER_BYTES, Header
from secagg._protocol.second_sum import SecondSum
from secagg._schemes.scheme import no_progress

COUNT = 301
VALUES = np.full(COUNT, 0.25, np.float32)


def uploaded(parties, names, values=None, **options):
    collector = parties.hub.open_round(1, like=VALUES, **{"bits": 16} | options)
    for name in names:
        collector.add(parties.upload(name, collector, (values or {}).get(name, VALUES)))
    return collector


def ask_for(parties, collector, name, counted, range_=100.0):
    """A second sum of the server's own making."""
    positions = [list(parties.paths).index(each) for each in counted]
    asked = SecondSum(parties.session, collector._request, positions, {"values": range_})
    header = Header.new(Kind.SECOND_SUM_ASK, collector._request, name)
    position = list(parties.paths).index(name)
    return header.seal(collector._tally.keys, position, asked.ask(collector.request))


@pytest.mark.parametrize("bits", [8, 16])
def test_a_node_over_the_range_sends_random_words_and_padding(tmp_path, bits):
    """With zeros or clipped values, the two sums' difference would be that node's change."""
    parties, lasts = Parties(tmp_path), []
    for number in range(8):
        collector = parties.hub.open_round(number, like=VALUES, bits=bits, scales={"values": 1.0})
        for name, values in (("a", VALUES * 0), ("b", VALUES * 0), ("c", VALUES * 100)):
            collector.add(parties.upload(name, collector, values))
        words = np.frombuffer(collector._state.totals[0][48 + 64 :], f"<i{bits // 8}")
        assert np.std(words[:COUNT] / 2 ** (bits - 1)) == pytest.approx(3**-0.5, rel=0.2)
        lasts.append(words[-1])
    assert len(words) > COUNT
    assert len(set(lasts)) > 4


def test_under_joye_libert_such_a_node_sends_uniform_plaintexts(tmp_path):
    """Random words alone would add up over the integers, and leave the others' carry showing."""
    parties = Parties(tmp_path, scheme="jl")
    collector = uploaded(parties, "abc", {"c": VALUES * 100}, scales={"values": 1.0})
    with pytest.raises(PeerError, match="does not fit its words"):
        collector._tally.first_sum(no_progress).words("values")
    assert list(collector.follow_ups()) == ["a", "b", "c"]


def test_a_finer_range_for_one_node_cancels_with_nobody(tmp_path):
    parties = Parties(tmp_path)
    collector = uploaded(parties, "abc")
    replies = [
        parties.node(name).answer(ask_for(parties, collector, name, "abc", range_), values=VALUES)
        for name, range_ in (("a", 1.0), ("b", 1e9), ("c", 1e9))
    ]
    checks = [int.from_bytes(reply[HEADER_BYTES:][:16], "little") for reply in replies]
    assert sum(checks) % 2**128 != 0


def test_a_node_answers_once_and_only_from_the_same_values(tmp_path):
    parties = Parties(tmp_path)
    collector = uploaded(parties, "abc")
    ask = collector.follow_ups()["a"]
    assert collector.needs_values
    with pytest.raises(UsageError, match="values="):
        parties.node("a").answer(ask)
    with pytest.raises(UsageError, match="not those that were protected"):
        parties.node("a").answer(ask, values=VALUES * 0.5)
    with pytest.raises(PeerError, match="is for 'a'"):
        parties.node("b").answer(ask, values=VALUES)
    reply = parties.node("a").answer(ask, values=VALUES)
    assert collector.add(reply) == collector.add(reply) == "a"
    for again in (ask, ask_for(parties, collector, "a", "abc")):
        with pytest.raises(PeerError, match="has answered a second sum"):
            parties.node("a").answer(again, values=VALUES)


def test_without_a_threshold_it_covers_the_whole_cohort(tmp_path):
    parties = Parties(tmp_path, "abcd")
    collector = uploaded(parties, "abc")
    with pytest.raises(PeerError, match="3 nodes, not 4"):
        parties.node("a").answer(ask_for(parties, collector, "a", "abc"), values=VALUES)
    with pytest.raises(PeerError, match="made no upload"):
        parties.node("d").answer(ask_for(parties, collector, "d", "abcd"), values=VALUES)


def test_it_covers_the_signed_list_and_binds_a_node_that_signed_none(tmp_path):
    parties = Parties(tmp_path, "abcde", threshold=0.5)
    collector = uploaded(parties, "abcde")
    asks = collector.follow_ups()
    parties.node("a").answer(asks["a"])
    with pytest.raises(PeerError, match="another survivor list"):
        parties.node("a").answer(ask_for(parties, collector, "a", "abcd"), values=VALUES)
    with pytest.raises(PeerError, match="leaves this node out"):
        parties.node("b").answer(ask_for(parties, collector, "b", "cde"), values=VALUES)
    parties.node("b").answer(ask_for(parties, collector, "b", "abcd"), values=VALUES)
    with pytest.raises(PeerError, match="another survivor list"):
        parties.node("b").answer(asks["b"])


def test_under_a_sparse_graph_it_holds_enough_neighbours(tmp_path):
    names = [f"n{index}" for index in range(120)]
    parties = Parties(tmp_path, names, sparse=SparseGraph(corrupt=0.02, dropping=0.3))
    collector = uploaded(parties, names[:1])
    graph = collector._graph
    hidden = graph.neighbours(0)[graph.share_threshold - 1 :]
    counted = [name for position, name in enumerate(names) if position not in hidden]
    assert len(counted) >= graph.min_survivors
    with pytest.raises(PeerError, match="too few of this node's neighbours"):
        parties.node("n0").answer(ask_for(parties, collector, "n0", counted), values=VALUES)


def test_an_incomplete_group_is_kept_out_of_both_sums(tmp_path, scheme):
    groups = [["a", "b"], ["c", "d"], ["e", "f"]]
    parties = Parties(tmp_path, "abcdef", threshold=0.5, groups=groups, scheme=scheme)
    updates = {name: VALUES * level for level, name in enumerate("acbed")}  # "f" drops out
    collector = uploaded(parties, "ace", updates)
    collector.save(tmp_path / "saved")
    collector = Collector.load(tmp_path / "saved", parties.hub)
    result = drive(collector, parties.exchange(collector, updates))
    assert result.nodes == tuple("abcd")
    assert result.mean == pytest.approx(VALUES * (0 + 1 + 2 + 4) / 4, abs=1e-3)
    assert result.total_weight == 4
