"""A patch gives the same bits as the round's mean, or the model that was rounded to it."""

import io
import struct
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
from blake3 import blake3
from parties import Parties

import secagg
from secagg import Collector, Noise, PeerError, UsageError, apply_patch, make_patch
from secagg._values.patch_making import rounded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COUNT = 5001
WEIGHTS = {"a": 10, "b": 200, "c": 3000}


def normal(seed, dtype=np.float32, count=COUNT):
    return np.random.default_rng(seed).normal(size=count).astype(dtype)


def model():
    tied = normal(0)
    return {
        "in": tied,
        "out": tied,
        "turned": normal(1, count=900).reshape(30, 30).T,
        "half": normal(2, np.float16),
        "brain": normal(3, ml_dtypes.bfloat16),
        "double": normal(4, np.float64),
        "frozen": normal(5),
        "bias": normal(6, count=7),
        "running_var": np.abs(normal(7, count=300)) ** 9,
        "exp_avg_sq": np.abs(normal(8)) ** 9,
        "steps": np.array(3),
        "empty": np.zeros((0, 3), np.float32),
    }


def trained(base, seed):
    moved = {}
    for name, values in base.items():
        factor = np.exp(normal([seed, len(name)], count=values.size).reshape(values.shape) / 20)
        moved[name] = np.asarray(values * factor + (values.dtype.kind == "i")).astype(values.dtype)
    return moved | {"out": moved["in"], "frozen": base["frozen"]}


def assert_same_bits(one, other):
    assert list(one) == list(other)
    for name in one:
        assert (one[name].dtype, one[name].shape) == (other[name].dtype, other[name].shape), name
        assert one[name].tobytes() == other[name].tobytes(), name


def finished(parties, like, updates, *, number=1, silent=(), **options):
    collector = parties.hub.open_round(number, like=like, **options)
    exchange = parties.exchange(
        collector, updates, weights=WEIGHTS, base=options.get("base"), silent=silent
    )
    if not silent:
        return collector, secagg.drive(collector, exchange)
    with pytest.raises(secagg.DropoutError):
        secagg.drive(collector, exchange)
    return collector, collector.finish(partial=True)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ({}, {"bits": 8}),
        ({}, {"bits": 32}),
        ({"names": "abcd", "threshold": 0.5}, {"bits": 16}),
        ({"scheme": "lattice"}, {}),
        ({}, {"noise": Noise(0.5, 1.0)}),
    ],
    ids=str,
)
def test_a_rounds_patch_gives_the_bits_of_its_mean(tmp_path, terms, options, version):
    parties, base, scales = Parties(tmp_path, **terms), model(), None
    for number in (1, 2):  # from the second sum, and then from the first
        updates = {name: trained(base, seed) for seed, name in enumerate("abc")}
        collector, result = finished(
            parties,
            base,
            updates,
            number=number,
            base=base,
            scales=scales or None,
            format_version=version,
            **options,
        )
        patched = apply_patch(collector.patch(), base=base)
        assert_same_bits(patched, result.mean)
        assert np.shares_memory(patched["in"], patched["out"])
        assert not np.shares_memory(patched["frozen"], base["frozen"])
        base, scales = patched, result.scales


@pytest.mark.parametrize("options", [{}, {"clip": 8, "max_weight": 3000}, {"bits": 16}], ids=str)
def test_a_round_without_a_base_takes_only_the_form_from_it(tmp_path, options):
    Layer = namedtuple("Layer", "weight steps")
    updates = {name: Layer(normal(seed), seed) for seed, name in enumerate("abc")}
    collector, result = finished(Parties(tmp_path), updates["a"], updates, **options)
    patched = apply_patch(collector.patch(), base=updates["b"])
    assert (patched.weight.tobytes(), patched.steps) == (result.mean.weight.tobytes(), 2)
    with pytest.raises(PeerError, match="which the base does not"):
        apply_patch(collector.patch(), base=Layer(normal(0, count=3), 0))


def test_a_partial_results_patch_leaves_the_skipped_tensors(tmp_path):
    base = model()
    updates = {name: trained(base, seed) for seed, name in enumerate("abc")}
    collector, result = finished(
        Parties(tmp_path), base, updates, silent="c", base=base, bits=16, scales={"half": 1e4}
    )
    assert "in" in result.skipped
    assert "half" not in result.skipped
    assert_same_bits(apply_patch(collector.patch(), base=base), result.mean)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_patch_takes_bits_a_value_and_nothing_for_frozen_or_tied_tensors(tmp_path, bits):
    base = {"in": (tied := normal(0)), "out": tied, "frozen": normal(1)}
    collector, result = finished(
        Parties(tmp_path), base, dict.fromkeys("abc", trained(base, 0)), base=base, bits=bits
    )
    for patch in (collector.patch(), make_patch(result.mean, base=base, bits=bits)):
        assert 0 < len(patch) - COUNT * bits // 8 < 150


def test_a_patch_streams_from_a_resumed_collector(tmp_path, monkeypatch):
    monkeypatch.setattr("secagg._values.patch._WINDOW_BYTES", 1024)
    parties, base = Parties(tmp_path), model()
    updates = {name: trained(base, seed) for seed, name in enumerate("abc")}
    collector, result = finished(parties, base, updates, base=base, bits=16, format_version=3)
    collector.save(tmp_path / "round")
    with (tmp_path / "patch").open("wb") as file:
        assert Collector.load(tmp_path / "round", parties.hub, base=base).patch(into=file) == b""
    tensors = {}
    with (tmp_path / "patch").open("rb") as file:
        assert apply_patch(file, base=base, each=tensors.__setitem__) is None
    assert_same_bits(tensors, result.mean)


def test_a_patch_for_another_base_or_with_any_damage_is_refused():
    base = {"w": normal(0, count=300), "b": normal(1, count=2)}
    patch = make_patch({"w": base["w"] * 2, "b": base["b"] * 2}, base=base, bits=8)
    other = base | {"b": np.nextafter(base["b"], np.float32(9))}
    with pytest.raises(PeerError, match="for another base"):
        apply_patch(patch, base=other)
    damaged = [patch[:size] for size in range(len(patch))] + [patch + b"\0"]
    damaged += [patch[:at] + bytes([patch[at] ^ 1]) + patch[at + 1 :] for at in range(len(patch))]
    for each in damaged:
        for form in (each, io.BytesIO(each)):
            with pytest.raises(PeerError):
                apply_patch(form, base=base)


def test_the_bytes_are_those_of_the_format_page():
    def blob(data):
        return struct.pack("<I", len(data)) + data

    base = np.arange(300, dtype=np.float32) - 5
    words = np.resize(np.array([100, -3, 0], np.int8), 300)
    heading = blob(b"w") + blob(b"float32") + blob(struct.pack("<Q", 300))
    digest = blake3(b"secagg base" + heading + blake3(base.tobytes()).digest()).digest()
    entry = blob(b"w") + struct.pack("<BBQ", 2, 1, 300) + struct.pack("<BBd?", 0, 1, 0.25, False)
    listing = blob(digest) + struct.pack("<I", 1) + entry + struct.pack("<Q", 0)
    body = b"SECAGG\x03\x10" + blob(listing) + words.tobytes()
    expected = body + blake3(body).digest()
    stepped = base + words * np.float32(0.25)
    assert make_patch({"w": stepped}, base={"w": base}, bits=8) == expected
    assert apply_patch(expected, base={"w": base})["w"].tolist() == stepped.tolist()


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_make_patch_rounds_only_what_bears_it(bits):
    base = model()
    stepped = trained(base, 0)
    stepped["exp_avg_sq"][::2] = 0
    patched = apply_patch(make_patch(stepped, base=base, bits=bits), base=base)
    assert_same_bits(rounded(stepped, base, bits), patched)
    for name in ("bias", "running_var", "steps", "frozen"):
        assert patched[name].tobytes() == stepped[name].tobytes()
    assert patched["exp_avg_sq"].min() == 0
    for name in ("in", "out", "turned", "double"):
        largest = np.abs(stepped[name] - base[name]).max()
        assert np.abs(patched[name] - stepped[name]).max() <= largest / (2 ** (bits - 1) - 1) + 3e-7


def test_infinities_stay_or_arrive_as_they_are():
    base = {"mask": normal(0), "diverged": normal(1)}
    base["mask"][:2] = -np.inf, np.nan
    stepped = {name: values + np.float32(0.5) for name, values in base.items()}
    stepped["diverged"][0] = np.inf
    patch = make_patch(stepped, base=base, bits=8)
    patched = apply_patch(patch, base=base)
    assert len(patch) < 5 * COUNT + 200
    assert patched["diverged"].tobytes() == stepped["diverged"].tobytes()
    np.testing.assert_allclose(patched["mask"], stepped["mask"], atol=1e-6)


@pytest.mark.parametrize("bits", [8, 16])
def test_rounding_does_not_add_up_beside_an_unrounded_model(bits):
    """Each step is far under half of a bfloat16's last place."""
    held = OrderedDict(w=torch.full((1000,), 1.5, dtype=torch.bfloat16))
    unrounded = held["w"].float()
    for _ in range(100):
        unrounded = unrounded - torch.linspace(0, 1e-3, 1000)
        held = apply_patch(make_patch({"w": unrounded}, base=held, bits=bits), base=held)
    assert (type(held), held["w"].dtype) == (OrderedDict, torch.bfloat16)
    assert (held["w"].float() - unrounded).abs().max() <= 2**-8 + 1e-4


def test_bad_arguments_are_named():
    base = {"w": normal(0)}
    for stepped, options, reason in (
        ({"v": base["w"]}, {}, "only one of the model and the base has 'v'"),
        ({"w": base["w"][1:]}, {}, "shape"),
        ({"w": base["w"].astype(np.float16)}, {}, "float16"),
        (base, {"bits": 4}, "bits must be"),
        (base, {"base": None}, "needs a base"),
    ):
        with pytest.raises(UsageError, match=reason):
            make_patch(stepped, **{"base": base} | options)
    with pytest.raises(UsageError, match="bytes-like"):
        apply_patch("round.patch", base=base)


@pytest.mark.parametrize("options", [{"bits": 32}, {"bits": 32, "scheme": "lattice"}], ids=str)
def test_the_change_is_not_cast_to_the_models_dtype(options):
    """Float32 values against a bfloat16 base, as in mixed precision."""
    base = {
        "w": torch.full((300,), 1.5, dtype=torch.bfloat16),
        "b": torch.ones(2, dtype=torch.float16),
        "steps": torch.tensor(10),
    }
    updates = [
        {"w": base["w"].float() + step, "b": base["b"].float() + step, "steps": base["steps"] + i}
        for i, step in enumerate((2.0**-12, 2.0**-13, 2.0**-13))
    ]
    result = secagg.simulate(updates, [2, 1, 1], base=base, **options)
    torch.testing.assert_close(result.mean["w"], base["w"], rtol=0, atol=0)
    expected = {"w": torch.full((300,), 3 * 2.0**-14), "b": torch.full((2,), 3 * 2.0**-14)}
    expected["steps"] = torch.tensor(0.75, dtype=torch.float64)
    torch.testing.assert_close(result.change, expected, rtol=1e-6, atol=0)


def test_the_change_of_a_tensor_that_simulate_had_to_fit():
    base = {"tiny": np.array([1e-30, np.inf], np.float32)}
    updates = [{"tiny": base["tiny"] * np.float32(factor)} for factor in (2, 3, 4)]
    change = secagg.simulate(updates, base=base, bits=16).change["tiny"]
    np.testing.assert_allclose(change, [2e-30, 0], rtol=1e-6)
