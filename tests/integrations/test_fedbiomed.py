"""Our crypters against Fed-BioMed's own, in the environment that fedbiomed-env.sh builds."""

import importlib
import inspect
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest

from secagg import SecaggError, UsageError
from secagg.integrations import fedbiomed as ours
from secagg.jl import RSA_2048

pytestmark = [
    pytest.mark.runtime,
    pytest.mark.filterwarnings("ignore::secagg.integrations.fedbiomed.FedBioMedWarning"),
]

EXAMPLES = Path(__file__).parents[2] / "examples" / "fedbiomed"
# Training's defaults, odd ranges, a count that no float holds, and federated analytics.
RANGES = [(None, None), (7, 1000), (11, 2**55 + 3), (10**14, 2**55)]


@pytest.fixture
def theirs():
    return importlib.import_module("fedbiomed.common.secagg")


@pytest.fixture
def biprime():
    return importlib.import_module("fedbiomed.common.utils").get_default_biprime()


def awkward_values(count, clip, levels, seed):
    """Values on, next to and between the steps, and at and beyond the ends."""
    rng, clip, levels = random.Random(seed), clip or 3, levels or 2**13
    steps = [2 * clip * rng.randrange(levels) / levels - clip for _ in range(count)]
    ends = [0.0, -0.0, float(clip), float(-clip), clip * 1.5, -1e300]
    values = [math.nextafter(x, rng.choice([x, math.inf, -math.inf])) for x in ends * 4 + steps]
    return [*ends, *values][:count]


def lom_vectors(libraries, updates, nonce="secagg_0123456789abcdef", round=3, **options):
    names = [f"node-{9 - i}" for i in range(len(libraries))]
    return [
        library.SecaggLomCrypter(nonce).encrypt(
            round,
            name,
            update,
            {peer: random.Random("".join(sorted([name, peer]))).randbytes(32) for peer in names},
            names,
            **options,
        )
        for name, library, update in zip(names, libraries, updates, strict=True)
    ]


@pytest.mark.parametrize(("clip", "levels"), RANGES)
@pytest.mark.parametrize(("nodes", "count", "weight"), [(2, 1, None), (3, 2049, 7), (4, 8200, 1)])
def test_lom_mixes_with_the_original(theirs, clip, levels, nodes, count, weight):
    updates = [awkward_values(count, clip, levels, seed) for seed in range(nodes)]
    ranges = {"clipping_range": clip, "target_range": levels}
    original = lom_vectors([theirs] * nodes, updates, weight=weight, **ranges)
    assert lom_vectors([ours] * nodes, updates, weight=weight, **ranges) == original
    mixed = lom_vectors([ours] + [theirs] * (nodes - 1), updates, weight=weight, **ranges)
    total = nodes * (weight or 1)
    mean = theirs.SecaggLomCrypter().aggregate(mixed, total, **ranges)
    assert ours.SecaggLomCrypter().aggregate(original, total, **ranges) == mean
    assert mean[0] == pytest.approx(0, abs=(clip or 3) / 100)


@pytest.mark.parametrize("nonce", ["x", "-sign", "é" * 20, "\U0010ffff" * 4])
@pytest.mark.parametrize("round", [0, 2**40])
def test_lom_reads_any_nonce_alike(theirs, nonce, round):
    updates = [[0.25] * 5000] * 2
    original = lom_vectors([theirs] * 2, updates, nonce, round)
    assert lom_vectors([ours] * 2, updates, nonce, round) == original


@pytest.mark.parametrize(("clip", "levels"), RANGES)
@pytest.mark.parametrize(("nodes", "count", "weight"), [(2, 1, None), (3, 64, 500), (4, 94, 90000)])
def test_joye_libert_mixes_with_the_original(theirs, biprime, clip, levels, nodes, count, weight):
    keys = [random.Random(seed).getrandbits(2040) for seed in range(nodes)]
    ranges = {"clipping_range": clip, "target_range": levels}

    def encrypt(library, i):
        update = awkward_values(count, clip, levels, i)
        crypter = library.SecaggCrypter()
        return crypter.encrypt(nodes, 5, update, keys[i], biprime, weight=weight, **ranges)

    def aggregate(library, vectors):
        arguments = (5, nodes, vectors, -sum(keys), biprime, nodes * (weight or 1))
        return library.SecaggCrypter().aggregate(*arguments, num_expected_params=count, **ranges)

    original = [encrypt(theirs, i) for i in range(nodes)]
    assert [encrypt(ours, i) for i in range(nodes)] == original
    mean = aggregate(theirs, [encrypt(ours, 0), *original[1:]])
    assert aggregate(ours, original) == mean
    assert mean[0] == pytest.approx(0, abs=(clip or 3) / 100)


@pytest.mark.parametrize("key", [0, -12345, 2**64, 3**3000], ids="abcd")
def test_joye_libert_takes_any_key_and_a_longer_modulus(theirs, key):
    # With a factor of 7, some hashes need a second digest.
    for modulus in (RSA_2048, 7 * RSA_2048):
        arguments = (3, 1, [0.5] * 200, key, modulus)
        original = theirs.SecaggCrypter().encrypt(*arguments)
        assert ours.SecaggCrypter().encrypt(*arguments) == original


@pytest.mark.parametrize("name", ["SecaggCrypter", "SecaggLomCrypter"])
def test_signatures_are_the_originals(theirs, name):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    mine, original = getattr(ours, name), getattr(theirs, name)
    assert parameters(mine) == parameters(original)
    assert parameters(mine.encrypt) == parameters(original.encrypt)
    assert parameters(mine.aggregate) == parameters(original.aggregate)


def test_install_switches_crypters_that_exist_already(theirs, biprime, monkeypatch):
    for crypter in (theirs.SecaggCrypter, theirs.SecaggLomCrypter):
        for method in ("encrypt", "aggregate"):
            monkeypatch.setattr(crypter, method, getattr(crypter, method))  # to be put back
    jl, lom = theirs.SecaggCrypter(), theirs.SecaggLomCrypter("id")

    def results():
        ciphertexts = jl.encrypt(1, 1, [0.5], 99, biprime)
        return (
            ciphertexts,
            jl.aggregate(1, 1, [ciphertexts], -99, biprime, 1),
            lom.encrypt(1, "a", [0.5], {"b": bytes(32)}, ["a", "b"]),
            lom.aggregate([[5], [6]], 2),
        )

    before = results()
    ours.install()
    ours.install()
    assert results() == before
    their_error = importlib.import_module("fedbiomed.common.exceptions").FedbiomedSecaggCrypterError
    for mistake in (
        lambda: jl.encrypt(1, 1, [math.nan], 99, biprime),
        lambda: jl.aggregate(1, 1, [before[0]], -98, biprime, 1),
        lambda: lom.encrypt(1, "a", [math.nan], {"b": bytes(32)}, ["a", "b"]),
        lambda: lom.aggregate([before[2]], 1),
    ):
        with pytest.raises(their_error) as caught:  # the originals return noise for all four
            mistake()
        assert isinstance(caught.value, SecaggError)


def test_install_refuses_another_release(monkeypatch):
    monkeypatch.setattr("fedbiomed.__version__", "v6.5.0")
    with pytest.raises(UsageError, match=r"6\.5\.0"):
        ours.install()


def test_the_example_runs():
    command = [sys.executable, EXAMPLES / "mixed_round.py"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "LOM: [0.5, 0.25]\n" in output
    assert "Joye-Libert: [0.5, 0.25]\n" in output
