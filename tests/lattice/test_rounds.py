"""Whole rounds under `scheme="lattice"`."""

import io

import numpy as np
import pytest
from parties import Parties

import secagg
from secagg import Collector, Noise, SparseGraph
from secagg._native.lattice import SECRET, Pad
from secagg._schemes.lattice import Lattice


def state(seed):
    """Odd sizes, so that tensors need padding and start within a block."""
    rng = np.random.default_rng(seed)
    return {
        "a": rng.normal(size=(61, 83)).astype(np.float32),
        "bias": rng.normal(size=7).astype(np.float32),
        "b": rng.normal(scale=1e-4, size=4099),
        "c": rng.normal(scale=30, size=301).astype(np.float16),
        "count": np.array([60 * seed, -60]),
    }


def weight_of(name):
    return 1 + ord(name) % 3


def run(parties, collector, silent=(), base=None, **options):
    """Return the result, and how many second sums were answered."""
    second_sums = 0

    def exchange(messages):
        nonlocal second_sums
        for name in set(messages) - set(silent):
            node, message, values = parties.node(name), messages[name], state(ord(name))
            if message == collector.request:
                joined = node.join(message, base=base)
                yield name, joined.protect(values, weight=weight_of(name), **options)
            elif collector.needs_values:
                second_sums += 1
                yield name, node.answer(message, values=values, base=base, **options)
            else:
                yield name, node.answer(message)

    return secagg.drive(collector, exchange), second_sums


def check(result, names):
    weights = [weight_of(name) for name in names]
    for key in ("a", "bias", "b", "c"):
        tensors = [state(ord(name))[key].astype(float) for name in names]
        error = np.abs(result.mean[key] - np.average(tensors, axis=0, weights=weights))
        beyond_the_cast = (error - np.spacing(np.abs(result.mean[key]))).max()
        assert beyond_the_cast <= result.error_bounds[key] < 0.2 * np.abs(tensors).max()
    counts = [state(ord(name))["count"] for name in names]
    assert np.abs(result.mean["count"] - np.average(counts, axis=0, weights=weights)).max() <= 0.5


@pytest.mark.parametrize("bits", [8, 16, 32, None])
def test_a_first_round_and_a_later_one(tmp_path, bits):
    parties, base = Parties(tmp_path, scheme="lattice"), state(0)
    options = {"like": base, "base": base, "bits": bits}
    first, second_sums = run(parties, parties.hub.open_round(1, **options), base=base)
    check(first, "abc")
    assert second_sums == 3
    later = parties.hub.open_round(2, scales=first.scales, **options)
    assert parties.node("a").join(later.request, base=base).bits == (bits or 32)
    second, second_sums = run(parties, later, base=base)
    check(second, "abc")
    assert second_sums == 0


def test_the_upload_is_loms_and_one_secret(tmp_path):
    def sizes(scheme):
        parties = Parties(tmp_path, scheme=scheme)
        for round, scales in enumerate([None, dict.fromkeys("abc", 1e3)], start=1):
            collector = parties.hub.open_round(round, like=state(0), bits=16, scales=scales)
            yield len(parties.upload("a", collector, state(1)))

    assert (np.array(list(sizes("lattice"))) - list(sizes("lom"))).tolist() == [0, SECRET.size]


@pytest.mark.parametrize("scale", [1e3, 1e-6], ids=["in range", "summed again"])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("abcdefg", {"threshold": 3 / 5}),
        ("abcdefghij", {"sparse": SparseGraph(corrupt=0, dropping=0.2)}),
    ],
    ids=["threshold", "sparse"],
)
def test_dropouts(tmp_path, names, options, scale):
    parties = Parties(tmp_path, names, scheme="lattice", **options)
    scales = {"a": scale, "b": 0.1, "c": 1e4}
    collector = parties.hub.open_round(1, like=state(0), bits=16, scales=scales)
    result, second_sums = run(parties, collector, silent=names[1:3])
    check(result, names[0] + names[3:])
    assert second_sums == (0 if scale > 1 else len(names) - 2)


def test_aux_vars(tmp_path):
    parties, aux = Parties(tmp_path, scheme="lattice"), {"control": np.linspace(-1, 1, 999)}
    collector = parties.hub.open_round(1, like=state(0), aux_like=aux, bits=16)
    result, _ = run(parties, collector, aux=aux)
    check(result, "abc")
    assert np.abs(result.aux["control"] - aux["control"]).max() < 1e-3


def test_precomputed_streamed_and_plain_uploads_add_up_across_a_restart(tmp_path):
    parties, scales = Parties(tmp_path, scheme="lattice"), {"a": 50, "b": 0.01, "c": 2000}
    collector = parties.hub.open_round(1, like=state(0), bits=16, scales=scales)
    a, b, c = (parties.node(name).join(collector.request) for name in "abc")
    a.precompute()
    collector.add(a.protect(state(ord("a")), weight=weight_of("a")))
    b.protect(state(ord("b")), weight=weight_of("b"), into=(file := io.BytesIO()))
    collector.add(io.BytesIO(file.getvalue()))
    collector.save(tmp_path / "collector")
    collector = Collector.load(tmp_path / "collector", parties.hub)
    collector.add(c.protect(state(ord("c")), weight=weight_of("c")))
    check(collector.finish(), "abc")


@pytest.mark.parametrize("bits", [8, 16])
def test_a_sum_at_the_end_of_the_range_does_not_wrap(bits):
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), 20_001)
    result = secagg.simulate([signs] * 12, scheme="lattice", bits=bits)
    assert np.abs(result.mean - signs).max() <= result.error_bound < 0.5


def test_the_error_bound_counts_the_pads():
    """Zeros round to zero, so all of their error comes from the pads."""
    values = np.zeros(50_000, np.float32)
    values[0] = 1
    lom, lattice = (secagg.simulate([values] * 3, scheme=s, bits=16) for s in ("lom", "lattice"))
    assert not lom.mean[1:].any()
    assert lattice.mean[2::2].any()
    assert not lattice.mean[1::2].any()
    assert lattice.error_bound > 1.5 * lom.error_bound


@pytest.mark.parametrize(("nodes", "fits"), [(83, True), (84, False)])
def test_the_largest_cohort_at_eight_bits(nodes, fits):
    hub = secagg.Identity.generate("hub")
    roster = [secagg.Identity.generate(f"n{index}").public for index in range(nodes)]
    aggregator = secagg.Aggregator(secagg.Session(roster, hub.public, scheme="lattice"), hub)
    if fits:
        assert aggregator.open_round(1, like=state(0), bits=8).request
    else:
        with pytest.raises(secagg.SecaggError, match="bits"):
            aggregator.open_round(1, like=state(0), bits=8)


def test_noise():
    change, noise = np.full(40_000, 0.004, np.float32), Noise(multiplier=0.5, clip_norm=1.0)
    result = secagg.simulate([change] * 4, scheme="lattice", noise=noise)
    assert abs(result.mean.mean() - 0.004) < 0.004
    assert 0.97 < result.mean.std() / (0.5 / 4) < 1.05


@pytest.fixture
def drawn(monkeypatch):
    """Each bare secret that a node draws, with the seed of its `a`."""
    draws, draw = [], Pad.draw

    def record(secret, public_seed):
        pad = draw(secret, public_seed)
        draws.append((bytes(secret), public_seed))
        return pad

    monkeypatch.setattr(Pad, "draw", record)
    return draws


def test_a_second_sum_has_its_own_secrets_and_public_elements(tmp_path, drawn):
    parties, scales = Parties(tmp_path, scheme="lattice"), {"a": 1e-6, "b": 0.1, "c": 1e4}
    run(parties, parties.hub.open_round(1, like=state(0), scales=scales))
    secrets, seeds = zip(*drawn, strict=True)
    assert len(set(secrets)) == 6
    assert [seeds.count(seed) for seed in dict.fromkeys(seeds)] == [3, 3]


def test_an_eavesdropper_does_not_learn_the_sum_of_the_secrets(tmp_path, drawn, monkeypatch):
    def sum_shows(round):
        collector = parties.hub.open_round(round, like=values, scales={"w": 10})
        uploads = [parties.upload(name, collector, values) for name in "abc"]
        secrets = sum(int.from_bytes(secret[:16], "little") for secret, _ in drawn[-3:])
        return any(
            sum(int.from_bytes(upload[at : at + 16], "little") for upload in uploads) % 2**128
            == secrets
            for at in range(2000)
        )

    parties, values = Parties(tmp_path, scheme="lattice"), {"w": np.ones(300, np.float32)}
    assert not sum_shows(1)
    monkeypatch.setattr(Lattice, "masks_with_aggregator", False)
    assert sum_shows(2)
