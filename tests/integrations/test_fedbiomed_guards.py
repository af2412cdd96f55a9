"""The warnings and refusals of the Fed-BioMed crypters, which need no Fed-BioMed."""

import math
import secrets
import sys

import gmpy2
import pytest

from secagg import PeerError, UsageError
from secagg.integrations.fedbiomed import FedBioMedWarning, SecaggCrypter, SecaggLomCrypter, install

pytestmark = pytest.mark.filterwarnings("error")

BIPRIME = int(gmpy2.next_prime(5 << 509) * gmpy2.next_prime(7 << 508))  # 1,023 bits


class Lom:
    def __init__(self):
        self.secret = secrets.token_bytes(32)

    def encrypt(self, node, params, round=1, **options):
        shared = dict.fromkeys("ab", self.secret)
        return SecaggLomCrypter("id").encrypt(round, node, params, shared, ["a", "b"], **options)

    def aggregate(self, vectors, total):
        return SecaggLomCrypter().aggregate(vectors, total)


class JoyeLibert:
    def __init__(self):
        self.keys = {node: secrets.randbits(2040) for node in "ab"}

    def encrypt(self, node, params, round=1, **options):
        return SecaggCrypter().encrypt(2, round, params, self.keys[node], BIPRIME, **options)

    def aggregate(self, vectors, total, count=2):
        key = -sum(self.keys.values())
        return SecaggCrypter().aggregate(1, 2, vectors, key, BIPRIME, total, None, count)


@pytest.fixture(params=[Lom, JoyeLibert])
def scheme(request):
    return request.param()


def test_a_round_gives_the_weighted_mean_without_warnings(scheme):
    vectors = [
        scheme.encrypt("a", [3.0, -3.0], weight=1),
        scheme.encrypt("b", [1.0, 1.0], weight=3),
    ]
    assert scheme.aggregate(vectors, 4) == pytest.approx([1.5, 0], abs=2e-3)


def test_a_mask_used_twice_warns(scheme):
    scheme.encrypt("a", [0.5])
    scheme.encrypt("a", [0.5], round=2)
    with pytest.warns(FedBioMedWarning, match="round 1 is used twice") as caught:
        scheme.encrypt("a", [0.25])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("value", [3.25, -3.25])
def test_clipping_warns_without_the_value(scheme, value):
    with pytest.warns(FedBioMedWarning, match="beyond ±3 are clipped") as caught:
        scheme.encrypt("a", [0.0, value])
    assert "3.25" not in str(caught[0].message)
    scheme.encrypt("a", [0.0, value], round=2, clipping_range=4)


@pytest.mark.parametrize(
    ("params", "options"),
    [
        *(([0.0, bad], {}) for bad in (math.nan, math.inf, "1.5", None, [1.0], 10**400)),
        ((0.5,), {}),
        *(([0.5], {"weight": bad}) for bad in (-1, 2**17, 1.5)),
        *(([0.5], {"clipping_range": bad}) for bad in (0, -3, "3", math.nan)),
        ([0.5], {"target_range": 1}),
        ([0.5], {"round": -1}),
    ],
)
def test_bad_input_is_refused_and_spends_no_mask(scheme, params, options):
    with pytest.raises(UsageError):
        scheme.encrypt("a", params, **options)
    scheme.encrypt("a", [0.5])


def test_vectors_that_make_no_sum_are_refused(scheme):
    first = scheme.encrypt("a", [0.5, 0.5])
    stale = scheme.encrypt("b", [0.5, 0.5], round=2)
    size = len(first)
    for second in (stale, first * 2, [-1] * size, [0.5] * size, [2**4096] * size, [0] * size):
        with pytest.raises(PeerError):
            scheme.aggregate([first, second], 2)
    for vectors, total in (([], 2), ([first, None], 2), ([first, first], 0)):
        with pytest.raises(UsageError):
            scheme.aggregate(vectors, total)


def test_lom_refuses_to_overflow_or_to_send_plain_values():
    with pytest.raises(UsageError, match="fit in 62 bits"):
        Lom().encrypt("a", [3.0], weight=129, target_range=2**55)
    with pytest.raises(UsageError, match="at least one other"):
        SecaggLomCrypter("id").encrypt(1, "a", [0.5], {}, ["a"])
    with pytest.raises(UsageError, match="32 bytes for node 'b'"):
        SecaggLomCrypter("id").encrypt(1, "a", [0.5], {}, ["a", "b"])


def test_joye_libert_refuses_a_missing_node_or_a_tiny_modulus():
    scheme = JoyeLibert()
    with pytest.raises(UsageError, match="1 of 2 nodes"):
        scheme.aggregate([scheme.encrypt("a", [0.5])], 1)
    with pytest.raises(UsageError, match="1,023"):
        SecaggCrypter().encrypt(2, 1, [0.5], 7, 15)


def test_joye_libert_warns_where_the_top_slot_can_overflow():
    scheme = JoyeLibert()
    vectors = [scheme.encrypt(node, [2.9] * 32, weight=100_000) for node in "ab"]
    with pytest.warns(FedBioMedWarning, match="can overflow"):
        mean = scheme.aggregate(vectors, 200_000, count=32)
    assert mean[-1] < 0


def test_install_without_fedbiomed_names_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "fedbiomed", None)
    with pytest.raises(UsageError, match="pip install"):
        install()


def test_integers_which_the_originals_refuse_count_as_floats(scheme):
    vectors = [scheme.encrypt("a", [1, -2]), scheme.encrypt("b", [1.0, 0.0])]
    assert scheme.aggregate(vectors, 2) == pytest.approx([1, -1], abs=0.002)
