import numpy as np
import pytest
from parties import Parties
from scipy.stats import hypergeom

from secagg import Aggregator, DropoutError, Identity, Session, SparseGraph, UsageError, simulate
from secagg._codec import wire
from secagg._protocol.graph import Graph

GRAPH = SparseGraph(corrupt=0.05, dropping=0.33)


def large_session(nodes, **options):
    hub = Identity.generate("hub")
    roster = [Identity.generate(f"n{index}").public for index in range(nodes)]
    return Session(roster, hub.public, **options), hub


def test_parameters_agree_with_federated_compute():
    assert (GRAPH.parameters(100), GRAPH.parameters(1000)) == ((28, 6), (72, 24))


@pytest.mark.parametrize("nodes", [3, 10, 57, 300, 10_000, 100_000])
@pytest.mark.parametrize(("corrupt", "dropping"), [(0.05, 0.33), (0.2, 0.1), (0, 0)])
def test_parameters_meet_both_tail_bounds(nodes, corrupt, dropping):
    k, t = SparseGraph(corrupt=corrupt, dropping=dropping).parameters(nodes)
    assert nodes * hypergeom.sf(t - 1, nodes - 1, int(corrupt * nodes + 1e-9), k) < 2**-41
    assert nodes * hypergeom.sf(k - t, nodes - 1, int(dropping * nodes + 1e-9), k) < 2**-20


def test_fractions_that_no_graph_withstands_are_refused():
    with pytest.raises(UsageError, match="less than 1"):
        SparseGraph(corrupt=0.5, dropping=0.5)
    with pytest.raises(UsageError, match="lower either"):
        SparseGraph(corrupt=0.4, dropping=0.4).parameters(10_000)


def test_the_graph_is_regular_symmetric_and_depends_on_the_session():
    session, hub = large_session(120, sparse=GRAPH)
    graph = Graph(session, range(20, 120))
    neighbours = {node: graph.neighbours(node) for node in graph.cohort}
    assert {len(set(each) - {node}) for node, each in neighbours.items()} == {28}
    assert all(node in neighbours[other] for node, each in neighbours.items() for other in each)
    twin = Session(session.nodes, hub.public, sparse=GRAPH)
    assert Graph(twin, range(20, 120)).neighbours(20) != neighbours[20]


def test_a_dense_threshold_points_large_cohorts_to_the_sparse_graph():
    with pytest.raises(UsageError, match="sparse="):
        Aggregator(*large_session(201, threshold=2 / 3)).open_round(1, like=1.0)


@pytest.mark.parametrize("scheme", ["lom", pytest.param("jl", marks=pytest.mark.long)])
def test_nodes_drop_at_every_phase(tmp_path, scheme):
    names = [f"n{index}" for index in range(30)]
    parties = Parties(tmp_path, names, sparse=GRAPH, scheme=scheme)
    assert GRAPH.parameters(30)[0] < 29
    collector = parties.hub.open_round(1, like=0.0)
    for index in range(3, 30):
        collector.add(parties.upload(names[index], collector, float(index), weight=index))
    parties.answer(collector, collector.follow_ups(), silent=names[:6])
    parties.answer(collector, collector.follow_ups(), silent=names[:9])
    result = collector.finish()
    assert result.nodes == tuple(names[3:])
    assert result.mean == np.average(range(3, 30), weights=range(3, 30))


def test_more_dropouts_than_declared_stop_the_round():
    with pytest.raises(DropoutError, match="7 are needed"):
        simulate([1.0] * 10, sparse=GRAPH, drop=[f"node{index}" for index in range(4)])


@pytest.mark.parametrize("nodes", [3, 4, 10, 19, 60, 250])
@pytest.mark.parametrize("threshold", [None, 0.5, 2 / 3])
def test_no_seed_rests_on_one_neighbour_or_on_less_than_the_threshold(nodes, threshold):
    session, _ = large_session(nodes, sparse=GRAPH, threshold=threshold)
    graph = Graph(session, range(nodes))
    assert 2 <= graph.share_threshold <= graph.holder_count
    assert graph.share_threshold > (threshold or 0) * (graph.degree + 1)
    assert graph.honest_nodes == graph.min_survivors - int(0.05 * nodes)


@pytest.mark.parametrize(("nodes", "dropped"), [(3, 1), (7, 2)])
@pytest.mark.parametrize("threshold", [None, 0.6])
def test_small_cohorts_still_survive_their_dropouts(nodes, dropped, threshold):
    graph, drop = SparseGraph(corrupt=0, dropping=1 / 3), [f"node{i}" for i in range(dropped)]
    result = simulate([2.0] * nodes, sparse=graph, threshold=threshold, min_nodes=2, drop=drop)
    assert (result.mean, len(result.nodes)) == (2, nodes - dropped)


def test_a_stored_session_keeps_its_graph_and_cannot_pass_for_a_new_one():
    new, _ = large_session(10, sparse=GRAPH)
    stored = Session.from_bytes(wire.with_checksum(b"SECAGG\1\3" + new.to_bytes()[8:-40]))
    assert [Graph(each, range(10)).share_threshold for each in (stored, new)] == [1, 2]
    assert stored.terms_fingerprint != new.terms_fingerprint
