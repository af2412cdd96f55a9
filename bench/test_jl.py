"""Joye-Libert with 10 nodes and 32-bit words, against gmpy2 and Fed-BioMed."""

import secrets
import time

import gmpy2
import pytest
from fedbiomed.common.secagg import SecaggCrypter
from fedbiomed.common.utils import get_default_biprime
from rounds import NARROW, WEIGHT, Parties, update

from secagg import jl

NODES, VALUES = 10, 50_000
CIPHERTEXTS = -(-VALUES // 63)
KEY_BITS = 2 * 2048 + 128
POWERS = 50


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path, NODES, scheme="jl")


def test_one_thread_against_powmod(race, report, threads, parties):
    threads(1)
    square = gmpy2.mpz(jl.RSA_2048) ** 2
    pairs = [(secrets.randbelow(int(square)), secrets.randbits(KEY_BITS)) for _ in range(POWERS)]
    key = jl.generate_keys(NODES)[1][0]
    best = race(
        rounds=3,
        clock=time.process_time,
        powmod=lambda: [gmpy2.powmod(base, exponent, square) for base, exponent in pairs],
        session=parties.protecting(update(VALUES), **NARROW),
        paper=lambda: jl.protect(key, key.next_period, [1] * 63 * POWERS, word_bits=32),
    )
    powmod, session = best["powmod"] / POWERS, best["session"] / CIPHERTEXTS
    report("gmpy2.powmod, 2,048-bit N", powmod * 1e3, "ms")
    report("JL protect per ciphertext, 1 thread", session * 1e3, "ms")
    report("JL protect, speed-up on gmpy2.powmod", powmod / session, at_least=4.5)
    report("secagg.jl protect per ciphertext, 1 thread", best["paper"] / POWERS * 1e3, "ms")


def test_per_core_against_fedbiomed(race, report, threads, parties):
    """Whole job against whole job: Fed-BioMed has no precomputation to set ours against."""
    threads(1)
    values = update(VALUES)
    arguments = (NODES, 1, values.tolist(), secrets.randbits(2040), get_default_biprime())
    best = race(
        rounds=2,
        clock=time.process_time,
        fedbiomed=lambda: SecaggCrypter().encrypt(*arguments, weight=WEIGHT),
        whole=parties.protecting(values, **NARROW),
        online=parties.precomputed(values, **NARROW),
        sized=parties.protecting(values, **parties.sized(values)),
    )
    report("Fed-BioMed JL per value, 1,024-bit N", best["fedbiomed"] / VALUES * 1e6, "CPU µs")
    for name, options in (("whole", NARROW), ("sized", parties.sized(values))):
        report(f"JL protect per value, {name}", best[name] / VALUES * 1e6, "CPU µs")
        report(
            f"JL upload, {name}", parties.open_round(values, **options).upload_size / VALUES, "B"
        )
    report("JL protect, speed-up on Fed-BioMed", best["fedbiomed"] / best["whole"])
    report("JL protect after precompute", best["online"] / VALUES * 1e6, "CPU µs")


def test_aggregator_against_one_node(race, report, threads, parties):
    threads(2)
    values = update(VALUES)

    def gather():
        collector = parties.open_round(values, **NARROW)
        rounds = [parties.node(name).join(collector.request) for name in parties.names]
        return collector, [joined.protect(values, weight=WEIGHT) for joined in rounds]

    def aggregate(gathered):
        collector, uploads = gathered
        parties.open_round(values, **NARROW)  # its share of the work, which `gather` did untimed
        for upload in uploads:
            collector.add(upload)
        return collector.finish().mean

    node = parties.protecting(values, **NARROW)
    best = race(rounds=2, clock=time.process_time, node=node, hub=(gather, aggregate))
    report("JL aggregator's CPU time over one node's", best["hub"] / best["node"], at_most=1.3)
