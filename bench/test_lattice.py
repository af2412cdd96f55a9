"""Lattice masks against LOM and Flower, on one core, at `bits=16` and 10M float32 values."""

import importlib
import os

import numpy as np
import pytest
import remote_hub
from rounds import WEIGHT, Parties, update

from secagg import Identity, Node, Session, SparseGraph

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

VALUES = 10_000_000


@pytest.fixture(scope="module")
def model():
    return {"w": update(VALUES)}


@pytest.fixture(autouse=True)
def one_core(threads):
    threads(1)


def sized(model, nodes, bits=16):
    """The options of a later round, whose scales spare it a second sum."""
    scales = {name: nodes * WEIGHT * float(np.abs(w).max()) * 1.125 for name, w in model.items()}
    return {"bits": bits, "scales": scales}


def protecting(folder, scheme, nodes, model, bits=16):
    return Parties(folder, nodes, scheme=scheme).protecting(model, **sized(model, nodes, bits))


def test_protect(race, report, tmp_path, model):
    few, many = (protecting(tmp_path, "lattice", nodes, model) for nodes in (10, 100))
    lom = protecting(tmp_path, "lom", 100, model)
    best = race(rounds=10, few=few, many=many, lom=lom)
    labels = {"few": "lattice, 10", "many": "lattice, 100", "lom": "LOM, 100"}
    for name, label in labels.items():
        report(f"Protect, 16-bit, {label} nodes", best[name] / VALUES * 1e9, "ns a value")
    report("Lattice: protect, 100 / 10 nodes", best["many"] / best["few"], at_most=1.15)
    report("Lattice: protect, 100 nodes, LOM / lattice", best["lom"] / best["many"], at_least=3.5)
    ours, theirs = (len(protect(join())) for join, protect in (many, lom))
    report("Lattice: the upload / LOM's", ours / theirs, at_most=1.01)


def flower_masking_step(nodes, values):
    """As `peers.flower_masking_step`, but only one node deals shares: all would take minutes."""
    from flwr.common import ndarrays_to_parameters
    from flwr.server.workflow import SecAggPlusWorkflow

    mod = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
    key, defaults = mod.Key, SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.7)
    settings = {
        key.SAMPLE_NUMBER: nodes,
        key.SHARE_NUMBER: nodes,
        key.THRESHOLD: round(0.7 * nodes),
        key.CLIPPING_RANGE: defaults.clipping_range,
        key.TARGET_RANGE: defaults.quantization_range,
        key.MOD_RANGE: defaults.modulus_range,
        key.MAX_WEIGHT: defaults.max_weight,
    }
    states = [mod.SecAggPlusState(nid=node) for node in range(nodes)]
    keys = {str(state.nid): tuple(mod._setup(state, settings).values()) for state in states}
    state = states[nodes // 2]
    mod._share_keys(state, keys)
    share = state.rd_seed_share_dict[state.nid]
    sealed = [
        mod.encrypt(secret, mod.share_keys_plaintext_concat(peer, state.nid, share, share))
        for peer, secret in state.ss2_dict.items()
    ]
    assert len(sealed) == nodes - 1
    received = {key.SOURCE_LIST: list(state.ss2_dict), key.CIPHERTEXT_LIST: sealed}
    parameters = ndarrays_to_parameters([values])
    return lambda: mod._collect_masked_vectors(state, received, WEIGHT, parameters)


def test_protect_against_flower(race, report, tmp_path, model):
    best = race(
        rounds=2,
        ours=protecting(tmp_path, "lattice", 100, model),
        flower=flower_masking_step(100, model["w"]),
    )
    report("Protect, Flower SecAgg+, 100 nodes", best["flower"] / VALUES * 1e9, "ns a value")
    ratio = best["flower"] / best["ours"]
    report("Lattice: protect, 100 nodes, Flower SecAgg+ / lattice", ratio, at_least=80)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_where_lattice_overtakes_lom(race, report, tmp_path, model, bits):
    """LOM's time is linear in the cohort, so two cohorts give the size at which the two meet."""
    few, many = 5, 30
    best = race(
        few=protecting(tmp_path, "lom", few, model, bits),
        many=protecting(tmp_path, "lom", many, model, bits),
        lattice=protecting(tmp_path, "lattice", many, model, bits),
    )
    per_node = (best["many"] - best["few"]) / (many - few)
    even = few + (best["lattice"] - best["few"]) / per_node
    report(f"Lattice: protect costs as much as LOM's at, {bits}-bit", even, "nodes")


def test_finish_with_dropouts(race, report, threads, tmp_path, model):
    def ready(scheme):
        """A (setup, call) pair, which finishes the same round again and again."""
        parties, path = Parties(tmp_path, 100, scheme=scheme, threshold=2 / 3), tmp_path / scheme
        collector = parties.open_round(model, **sized(model, 100))
        for node in map(parties.node, parties.names[:70]):
            collector.add(node.join(collector.request).protect(model, weight=WEIGHT))
        while asks := collector.follow_ups():
            for name, ask in asks.items():
                collector.add(parties.node(name).answer(ask))
        collector.save(path)

        def finish(collector):
            result = collector.finish()
            results[scheme] = result.mean["w"], result.error_bound

        return lambda: type(collector).load(path, parties.hub), finish

    threads(2)
    results = {}
    contenders = {scheme: ready(scheme) for scheme in ("lom", "lattice")}
    threads(1)
    best = race(rounds=3, **contenders)
    for scheme, (mean, bound) in results.items():
        assert np.abs(mean - model["w"]).max() <= bound
        report(f"Finish, 30 of 100 drop: {scheme}", best[scheme] / VALUES * 1e9, "ns a value")
    ratio = best["lom"] / best["lattice"]
    report("Lattice: finish, 30 of 100 drop, LOM / lattice", ratio, at_least=30)


def test_three_thousand_nodes(benchmark, report, tmp_path):
    count, base = 3000, update(1_000_000)
    identities = {f"n{index}": Identity.generate(f"n{index}") for index in range(count)}
    hub = Identity.generate("hub")
    hub.save(tmp_path / "hub.key")
    roster = [identity.public for identity in identities.values()]
    graph = SparseGraph(corrupt=0.05, dropping=0.15)
    session, nodes = Session(roster, hub.public, scheme="lattice", sparse=graph), {}

    def reply_to(name, message):
        index = int(name[1:])
        if index % 10 == 0:
            return None
        if name in nodes:
            return nodes[name].answer(message)
        nodes[name] = Node.create(tmp_path / f"{name}.db", session, identities[name])
        values = {"w": base + np.float32(index % 7 / 10)}
        return nodes[name].join(message).protect(values, weight=WEIGHT - index % 5)

    options = {"like": {"w": base}, **sized({"w": np.abs(base) + 0.3}, count)}
    mean, bound, megabytes, seconds = benchmark.pedantic(
        lambda: remote_hub.run_round(session, tmp_path / "hub.key", reply_to, **options)
    )
    staying = np.array([index for index in range(count) if index % 10])
    shift = np.average(staying % 7 / 10, weights=WEIGHT - staying % 5)
    error = np.abs(mean["w"] - (base + shift)).max()
    assert error <= bound
    assert error < 0.02  # the bound is a worst case, and far wider
    label = "Lattice, 3,000 nodes, sparse, 10% drop, 1M values"
    report(f"{label}: the greatest error", error, "")
    report(f"{label}: the aggregator's time", seconds, "CPU s")
    report(f"{label}: the aggregator's peak memory", megabytes, "MB", at_most=300)
