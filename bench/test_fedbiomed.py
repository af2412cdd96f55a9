"""Our Fed-BioMed crypters against the originals: 10 nodes, two threads, lists in and out."""

import secrets
import time

import pytest
from fedbiomed.common import secagg as original
from fedbiomed.common.utils import get_default_biprime
from rounds import WEIGHT, update

from secagg.integrations import fedbiomed as ours

pytestmark = pytest.mark.filterwarnings("ignore:a mask of round")

NODES = [f"node{i}" for i in range(10)]


@pytest.fixture
def speed_up(race, threads):
    def measure(encrypt):
        threads(1)
        assert encrypt(ours) == encrypt(original)
        best = race(
            rounds=2,
            clock=time.process_time,
            original=lambda: encrypt(original),
            ours=lambda: encrypt(ours),
        )
        return best["original"] / best["ours"]

    return measure


def test_lom_encrypt(speed_up, report):
    params, shared = update(1_000_000).tolist(), {node: secrets.token_bytes(32) for node in NODES}

    def encrypt(library):
        crypter = library.SecaggLomCrypter("secagg-id")
        return crypter.encrypt(1, NODES[4], params, shared, NODES, weight=WEIGHT)

    report("Fed-BioMed format, LOM encrypt, speed-up", speed_up(encrypt), at_least=20)


def test_joye_libert_encrypt(speed_up, report):
    arguments = (update(50_000).tolist(), secrets.randbits(2040), get_default_biprime())

    def encrypt(library):
        return library.SecaggCrypter().encrypt(len(NODES), 1, *arguments, weight=WEIGHT)

    report("Fed-BioMed format, JL encrypt, speed-up", speed_up(encrypt))
