"""One node's `protect` and the collector's `add`: 10 nodes, 10M float32 values."""

import time

import numpy as np
import peers
import pytest
from rounds import NARROW, WEIGHT, Parties, update

NODES, VALUES = 10, 10_000_000
WORDS = pytest.mark.parametrize(("bits", "options"), [(32, NARROW), (64, {})], ids=["32", "64"])


@pytest.fixture(scope="module")
def values():
    return update(VALUES)


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, NODES)


def nanoseconds(seconds, count=VALUES):
    return seconds / count * 1e9


@WORDS
def test_one_thread_against_the_cipher(race, report, threads, parties, values, bits, options):
    threads(1)
    best = race(
        rounds=15,
        protect=parties.protecting(values, **options),
        after=parties.precomputed(values, **options),
        cipher=peers.bare_cipher((NODES - 1) * VALUES * bits // 8),
    )
    label = f"LOM {bits}-bit"
    report(f"{label}: bare cipher", nanoseconds(best["cipher"]), "ns a value")
    report(f"{label}: protect, 1 thread", nanoseconds(best["protect"]), "ns a value")
    report(f"{label}: protect after precompute, 1 thread", nanoseconds(best["after"]), "ns a value")
    report(f"{label}: protect / bare cipher", best["protect"] / best["cipher"], at_most=1.35)


def test_two_threads_against_the_peers(race, report, threads, parties, values):
    threads(2)
    few = values[:200_000]
    contenders = {
        "secagg, 32-bit words": (parties.protecting(values, **NARROW), VALUES),
        "secagg, 64-bit words": (parties.protecting(values), VALUES),
        "Flower SecAgg+": (peers.flower_masking_step(NODES, values), VALUES),
        "declearn masking": (peers.declearn_masking(NODES, few), len(few)),
        "Fed-BioMed LOM": (peers.fedbiomed_lom(NODES, few), len(few)),
        "TenSEAL CKKS": (peers.tenseal_ckks(few), len(few)),
    }
    # Several in a row, so that none is timed only on memory gone cold during the others' turns.
    best = race(rounds=10, in_a_row=3, **{name: call for name, (call, _) in contenders.items()})
    cost = {name: nanoseconds(best[name], count) for name, (_, count) in contenders.items()}
    for name, figure in cost.items():
        report(f"Protect: {name}", figure, "ns a value")
    targets = {"Flower SecAgg+": 25, "Fed-BioMed LOM": 500}
    for name in list(cost)[2:]:
        ratio = cost[name] / cost["secagg, 32-bit words"]
        report(f"LOM 32-bit: {name} / protect", ratio, at_least=targets.get(name))
        report(f"LOM 64-bit: {name} / protect", cost[name] / cost["secagg, 64-bit words"])


def test_after_a_pause(race, report, threads, parties, values):
    """A virtual machine may hand idle memory back to its host, which makes fresh pages dear."""
    threads(2)
    join, protect = parties.protecting(values, **NARROW)
    flower = peers.flower_masking_step(NODES, values)

    def pause():
        time.sleep(3)
        return join()

    best = race(ours=(pause, protect), flower=(pause, lambda _: flower()))
    report("After a pause: protect, 32-bit, 2 threads", nanoseconds(best["ours"]), "ns a value")
    report("After a pause: Flower SecAgg+ / protect", best["flower"] / best["ours"])


@WORDS
def test_add_against_numpy(race, report, threads, parties, values, bits, options):
    threads(2)
    left, right = (np.arange(VALUES, dtype=np.uint32) for _ in range(2))

    def second_upload():
        collector = parties.open_round(values, **options)
        first, second = (
            parties.node(name).join(collector.request).protect(values, weight=WEIGHT)
            for name in parties.names[:2]
        )
        collector.add(first)
        return collector, second

    best = race(
        rounds=9,
        add=(second_upload, lambda pair: pair[0].add(pair[1])),
        numpy=lambda: np.add(left, right, out=left),
    )
    report(f"LOM {bits}-bit: add, 2 threads", nanoseconds(best["add"]), "ns a value")
    ratio = best["add"] / best["numpy"]
    report(f"LOM {bits}-bit: add / NumPy uint32 +=", ratio, at_most=3 if bits == 32 else None)
