"""What surviving dropouts costs."""

import time

import numpy as np
import peers
from rounds import NARROW, WEIGHT, Parties, update

from secagg import SparseGraph


def test_a_whole_round_against_flower(race, report, tmp_path):
    values, parties = update(1_000_000), Parties(tmp_path, 20, threshold=2 / 3)

    def ours():
        assert np.allclose(parties.whole_round(values, 4, **NARROW).mean, values, atol=1e-6)

    flower = peers.FlowerRound(20, values, dropping=4)
    best = race(rounds=2, clock=time.process_time, ours=ours, flower=flower.run)
    report("20 nodes, 1M values, 4 drop: secagg", best["ours"], "CPU s")
    report("20 nodes, 1M values, 4 drop: Flower", best["flower"], "CPU s")
    report(
        "20 nodes, 1M values, 4 drop: Flower / secagg", best["flower"] / best["ours"], at_least=10
    )


def test_protect_with_a_threshold(race, report, threads, tmp_path):
    threads(1)
    values = update(10_000_000)
    best = race(
        rounds=20,
        clock=time.process_time,
        plain=Parties(tmp_path, 10).protecting(values, **NARROW),
        threshold=Parties(tmp_path, 10, threshold=2 / 3).protecting(values, **NARROW),
    )
    report("Protect with a threshold / without", best["threshold"] / best["plain"], at_most=1.2)


def sparse_round(folder, count, graph):
    """Return a node's CPU seconds and bytes sent and received, and the aggregator's seconds."""
    parties, base = Parties(folder, count, sparse=graph), update(100_000)
    staying = [index for index in range(count) if index % 10]
    nodes = {index: parties.node(parties.names[index]) for index in staying}
    node_seconds = sent = received = 0

    def on_node(message, step):
        nonlocal node_seconds, sent, received
        start = time.process_time()
        reply = step(message)
        node_seconds += time.process_time() - start
        sent, received = sent + len(reply), received + len(message)
        return reply

    start = time.process_time()
    collector = parties.open_round(base, **NARROW)
    for index, node in nodes.items():

        def protect(request, node=node, index=index):
            return node.join(request).protect(base + index % 7, weight=WEIGHT + index % 5)

        collector.add(on_node(collector.request, protect))
    while asks := collector.follow_ups():
        for name, ask in asks.items():
            collector.add(on_node(ask, parties.node(name).answer))
    result = collector.finish()
    hub_seconds = time.process_time() - start - node_seconds

    shift = np.average([i % 7 for i in staying], weights=[WEIGHT + i % 5 for i in staying])
    assert np.abs(result.mean - (base.astype(float) + shift)).max() < result.error_bound + 1e-6
    return *(total / len(nodes) for total in (node_seconds, sent, received)), hub_seconds


def test_large_sparse_cohorts(benchmark, report, threads, tmp_path):
    threads(1)
    graph = SparseGraph(corrupt=0.05, dropping=0.33)
    runs = benchmark.pedantic(lambda: {n: sparse_round(tmp_path, n, graph) for n in (100, 1000)})
    for count, (node_seconds, sent, received, hub_seconds) in runs.items():
        label = f"Sparse, {count} nodes (k={graph.parameters(count)[0]})"
        report(f"{label}: a node", node_seconds * 1e3, "CPU ms")
        report(f"{label}: a node sends", sent / 1e3, "kB")
        report(f"{label}: a node receives", received / 1e3, "kB")
        report(f"{label}: the aggregator", hub_seconds, "CPU s")
    report("Sparse, 1000 / 100 nodes: k", graph.parameters(1000)[0] / graph.parameters(100)[0])
    report("Sparse, 1000 / 100 nodes: a node's time", runs[1000][0] / runs[100][0])
