"""One node's work and the collector's `add`: 10 nodes, 10M float32 values.

Every comparison is of CPU time on one thread, as the peers have only one.
"""

import time

import numpy as np
import peers
import pytest
from rounds import NARROW, Parties, update

NODES, VALUES = 10, 10_000_000
SIZED, CLIPPED, DEFAULT = (
    "secagg, bits=16",
    "secagg, 32-bit fixed words",
    "secagg, 64-bit fixed words",
)


@pytest.fixture(scope="module")
def values():
    return update(VALUES)


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, NODES)


@pytest.fixture
def forms(parties, values):
    return {
        "secagg, bits=8": parties.sized(values, 8),
        SIZED: parties.sized(values),
        CLIPPED: NARROW,
        DEFAULT: {},
    }


def nanoseconds(seconds, count=VALUES):
    return seconds / count * 1e9


def test_per_core_against_the_peers(race, report, threads, parties, values, forms):
    threads(1)
    few = values[:200_000]
    contenders = {name: (parties.protecting(values, **it), VALUES) for name, it in forms.items()}
    others = {
        "Flower SecAgg+": (peers.flower_masking_step(NODES, values), VALUES),
        "declearn masking": (peers.declearn_masking(NODES, few), len(few)),
        "Fed-BioMed LOM": (peers.fedbiomed_lom(NODES, few), len(few)),
        "TenSEAL CKKS": (peers.tenseal_ckks(few), len(few)),
    }
    contenders |= others
    # Several in a row, so that none is timed only on memory gone cold during the others' turns.
    calls = {name: call for name, (call, _) in contenders.items()}
    best = race(rounds=5, in_a_row=3, clock=time.process_time, **calls)
    cost = {name: nanoseconds(best[name], count) for name, (_, count) in contenders.items()}
    for name, figure in cost.items():
        report(f"Protect: {name}", figure, "CPU ns")
    for name, options in forms.items():
        report(f"Upload: {name}", parties.open_round(values, **options).upload_size / VALUES, "B")
        target = 13 if name == SIZED else None
        report(f"Flower / {name}", cost["Flower SecAgg+"] / cost[name], at_least=target)
    for name, (call, count) in others.items():
        report(f"Upload: {name}", peers.upload_bytes(call()) / count, "B")
        report(f"{name} / {SIZED}", cost[name] / cost[SIZED])
    report(f"{SIZED} / {DEFAULT}", cost[SIZED] / cost[DEFAULT], at_most=0.5)


def test_against_the_cipher(race, report, threads, parties, values, forms):
    threads(1)
    for name, options in forms.items():
        size = round(parties.open_round(values, **options).upload_size / VALUES)
        rounding = 4 if "bits" in options else 0
        best = race(
            rounds=7,
            clock=time.process_time,
            protect=parties.protecting(values, **options),
            after=parties.precomputed(values, **options),
            cipher=peers.bare_cipher(((NODES - 1) * size + rounding) * VALUES),
        )
        report(f"Bare cipher: {name}", nanoseconds(best["cipher"]), "CPU ns")
        report(f"After precompute: {name}", nanoseconds(best["after"]), "CPU ns")
        target = {SIZED: 1.5, CLIPPED: 1.6}.get(name)
        report(f"Protect / bare cipher: {name}", best["protect"] / best["cipher"], at_most=target)


def test_two_threads(race, report, threads, parties, values, forms):
    threads(2)
    best = race(in_a_row=3, **{n: parties.protecting(values, **it) for n, it in forms.items()})
    for name, seconds in best.items():
        report(f"Protect, 2 threads: {name}", nanoseconds(seconds), "wall ns")


def test_add_against_numpy(race, report, threads, parties, values, forms):
    threads(1)
    left, right = (np.arange(VALUES, dtype=np.uint32) for _ in range(2))

    def adding(options):
        def second_upload():
            collector = parties.open_round(values, **options)
            first, second = (
                parties.node(name).join(collector.request, base=options.get("base")).protect(values)
                for name in parties.names[:2]
            )
            collector.add(first)
            return collector, second

        return second_upload, lambda pair: pair[0].add(pair[1])

    contenders = {name: adding(options) for name, options in forms.items()}
    best = race(clock=time.process_time, numpy=lambda: np.add(left, right, out=left), **contenders)
    for name in forms:
        report(f"Add: {name}", nanoseconds(best[name]), "CPU ns")
        report(f"Add / NumPy uint32 +=: {name}", best[name] / best["numpy"])
