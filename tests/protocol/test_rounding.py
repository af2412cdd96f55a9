"""Rounding never breaks a model, never shows a node's values, and never does harm in silence."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from parties import Parties

import secagg
from secagg import Collector
from secagg._native.sizes import draw_sizes

ROWS = {"a": 1103, "b": 2417, "c": 5281}


def normal(seed, count=5000):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32)


@pytest.fixture
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def network():
    layers = torch.nn.Linear(20, 512), torch.nn.ReLU(), torch.nn.BatchNorm1d(512)
    return torch.nn.Sequential(*layers, torch.nn.Linear(512, 2))


def outputs(state):
    model = network().eval()
    model.load_state_dict(state)
    return model(torch.randn(50, 20, generator=torch.Generator().manual_seed(1))).detach()


@pytest.fixture(scope="module")
def batch_norm():
    """A base, and three sites' states. Forty channels are dead, so their variance is near zero."""
    torch.manual_seed(0)
    first = network()
    first[0].bias.data[:40] = -50
    states = {}
    for name in ROWS:
        model = network()
        model.load_state_dict(first.state_dict())
        with torch.no_grad():
            for _ in range(150):
                model(torch.randn(32, 20) * 3)
        states[name] = model.state_dict()
    return first.state_dict(), states


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("options", [{"bits": 8}, {"bits": 16}, {"scheme": "lattice"}], ids=str)
def test_batch_norm_gives_the_outputs_of_plain_averaging(batch_norm, options, named, silence):
    base, states = batch_norm
    plain = {
        key: sum(ROWS[name] * state[key].double() for name, state in states.items())
        / sum(ROWS.values())
        for key in base
    }
    form = dict if named else lambda state: list(state.values())
    updates = {name: form(state) for name, state in states.items()}
    mean = secagg.simulate(updates, ROWS, base=form(base), **options).mean
    got, expected = outputs(mean if named else dict(zip(base, mean, strict=True))), outputs(plain)
    assert (got - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("bits", [8, 16])
def test_format_2_keeps_variances_from_going_negative_and_warns(tmp_path, batch_norm, bits):
    base, states = batch_norm
    with pytest.warns(RuntimeWarning, match=r"'2\.running_mean', '2\.running_var'.*version=3"):
        result = Parties(tmp_path).run(1, states, weights=ROWS, base=base, bits=bits)
    assert result.mean["2.running_var"].min() == 0
    assert result.sum["2.running_var"].min() >= 0
    assert (base["2.running_var"] + result.change["2.running_var"]).min() >= 0
    assert outputs(result.mean).isfinite().all()


@pytest.mark.parametrize(
    "name", ["bn1_running_var", "bn/moving_variance:0", "bn/var/value", "bn/~/var_ema/average"]
)
def test_each_frameworks_statistics_are_exact(name):
    update = {name: np.exp(3 * normal(0))}
    mean = secagg.simulate([update] * 3, base={name: np.ones(5000, np.float32)}, bits=8).mean
    np.testing.assert_array_equal(mean[name], update[name])


def test_an_exact_tensor_that_would_not_fit_fails_before_the_upload(tmp_path):
    """In the second sum, a refusal would tell the server of the values and count as no failure."""
    parties, base = Parties(tmp_path), {"var": np.ones(1000, np.float32)}
    collector = parties.hub.open_round(1, like=base, base=base, bits=16, format_version=3)
    with pytest.raises(secagg.RangeError, match="'var'"):
        parties.node("a").join(collector.request, base=base).protect({"var": base["var"] * 1e20})


def test_noise_takes_no_nameless_variance_below_zero():
    base = [np.full(300, 1e-3, np.float32)]
    assert secagg.simulate([base] * 3, base=base, noise=secagg.Noise(1.0, 1.0)).mean[0].min() == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_bound_holds_for_a_tensor_that_was_wrongly_taken_for_a_variance():
    base, update = np.ones(300, np.float32), np.full(300, 0.5, np.float32)
    update[0] = -0.03  # just beyond the bound on the rounding
    results = [
        secagg.simulate([update] * 3, base=base, bits=8, scales={"values": 1.75}) for _ in range(30)
    ]
    assert any(result.mean[0] == 0 for result in results)
    assert all(abs(result.mean[0] - update[0]) <= result.error_bound for result in results)


def test_frozen_statistics_cost_only_their_size(tmp_path):
    base, parties = {"running_var": np.ones(2048, np.float32)}, Parties(tmp_path)
    result = parties.run(1, dict.fromkeys("abc", base), base=base, bits=16, format_version=3)
    assert result.upload_bytes < 400


@pytest.mark.parametrize(
    ("name", "start", "scheme"),
    [
        ("exp_avg_sq", 0.0, "lattice"),
        ("exp_avg_sq", None, "lattice"),
        ("nu/dense/kernel", 0.0, "lattice"),
        ("velocity", 0.3, "lom"),
        ("7", 0.3, "lom"),
        ("7", None, "lattice"),
    ],
)
@pytest.mark.filterwarnings("ignore:at bits=")
def test_no_second_moment_comes_back_negative(name, start, scheme):
    updates = [{name: (normal(seed) ** 2).reshape(50, 100)} for seed in range(3)]
    for update in updates:
        update[name][: 25 if name == "7" else 48] = 1e-12
    base = None if start is None else {name: np.full((50, 100), start, np.float32)}
    with pytest.warns(RuntimeWarning, match="under one step.*add its error bound"):
        result = secagg.simulate(updates, base=base, bits=16, scheme=scheme)
    exact = np.mean([update[name] for update in updates], axis=0)
    assert result.mean[name].min() == 0
    assert np.abs(result.mean[name] - exact).max() <= result.error_bound


@pytest.mark.filterwarnings("ignore:at bits=")
def test_negative_values_that_are_true_stay():
    small = normal(0) * np.float32(1e-3)
    small[0] = 1  # Beside this one, all others are within the error bound.
    update = {"var": normal(1), "lora_B": small}
    base = {name: np.zeros_like(values) for name, values in update.items()}
    mean = secagg.simulate([update] * 3, base=base, bits=8).mean
    assert mean["var"].min() < -1
    assert mean["lora_B"].min() < 0


def steps_away(base, dtype, seed):
    """Each value moves by up to two units in its last place."""
    moves = np.random.default_rng(seed).integers(-2, 3, base.size)
    return (base.view(np.int16) + moves).astype(np.int16).view(dtype), moves


@pytest.mark.parametrize("count", [256, 3000])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.filterwarnings("ignore:the cast")
def test_a_sum_of_16_bit_floats_does_not_split_into_its_terms(tmp_path, dtype, count):
    base, unit = np.full(count, 1.5, dtype), float(ml_dtypes.finfo(dtype).eps)
    moved = {name: steps_away(base, dtype, seed) for seed, name in enumerate(ROWS)}
    updates = {name: values for name, (values, _) in moved.items()}
    result = Parties(tmp_path).run(1, updates, weights=ROWS, base=base, bits=32)

    weights, truth = np.array([*ROWS.values()]), np.stack([k for _, k in moved.values()], axis=1)
    choices = np.array([*itertools.product(range(-2, 3), repeat=3)])
    seen = (result.sum - 1.5 * weights.sum()) / unit
    guesses = choices[np.abs(seen[:, None] - choices @ weights).argmin(axis=1)]
    assert (guesses == truth).all(axis=1).mean() < 0.3  # Without the dither, it is every value.
    error = result.change - truth @ weights * unit / weights.sum()
    assert np.abs(error).max() <= min(result.error_bound, unit / 2)
    assert abs(error.mean()) < unit / 16


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("count", [256, 3000])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_mean_keeps_16_bit_values_that_no_node_changed(tmp_path, dtype, count, bits):
    values = normal(0, count) * np.exp(3 * normal(1, count)).clip(max=100)
    values[:6] = 0, 1, -2, 1e-7, np.inf, -np.inf
    base = {"w": values.astype(dtype), "frozen": values.astype(dtype)}
    update = base | {"w": base["w"].copy()}
    update["w"][-1] += 1
    updates = dict.fromkeys(ROWS, update)
    result = Parties(tmp_path).run(1, updates, weights=ROWS, base=base, bits=bits)
    assert (result.mean["w"][:-1] == base["w"][:-1]).all()
    assert result.change["w"][:-1].any()
    assert not result.change["frozen"].any()


def test_a_size_leaves_room_for_the_dither(tmp_path):
    base, unit = np.full(300, 1.5, np.float16), 2.0**-10
    result = Parties(tmp_path).run(1, dict.fromkeys("abc", base + unit), base=base, bits=16)
    assert 1.5 * unit <= result.scales["values"] / 3 < 2 * unit


def test_no_dither_passes_a_size_that_release_0_2_drew(tmp_path, monkeypatch):
    def without_room(extents):
        return draw_sizes([extent._replace(dtype="float32") for extent in extents])

    monkeypatch.setattr("secagg._values.encoder.draw_sizes", without_room)
    base, unit = np.full(3000, 1.5, np.float16), 2.0**-10
    result = Parties(tmp_path).run(1, dict.fromkeys("abc", base + unit), base=base, bits=16)
    assert np.abs(result.change - unit).max() < unit / 7


def test_fixed_words_warn_both_sides_of_16_bit_floats(tmp_path):
    parties, values = Parties(tmp_path), {"w": np.ones(3, np.float16)}
    with pytest.warns(RuntimeWarning, match="'w', can be split"):
        collector = parties.hub.open_round(1, like=values)
    with pytest.warns(RuntimeWarning, match="'w', can be split"):
        parties.upload("a", collector, values)


def test_a_cast_that_erases_the_change_is_named():
    base = {"w": np.full((10, 100), 1.5, ml_dtypes.bfloat16)}
    updates = [{"w": base["w"].copy()} for _ in range(10)]
    for row, update in enumerate(updates):
        update["w"][row] -= 2**-6
    with pytest.warns(RuntimeWarning, match="cast to bfloat16 erases most.*'w'"):
        secagg.simulate(updates, base=base, bits=16)


def test_a_cast_that_keeps_the_change_is_not(silence):
    base = normal(0).astype(ml_dtypes.bfloat16)
    updates = [(base + normal(seed) / 10).astype(base.dtype) for seed in (1, 2, 3)]
    assert secagg.simulate(updates, base=base, bits=16).mean.dtype == base.dtype


BASE = {"w": normal(99), "calm": normal(98)}


def updates_of(size, number=0):
    return {
        name: {
            "w": BASE["w"] + np.float32(size) * normal([number, seed]),
            "calm": BASE["calm"] + np.float32(1e-3) * normal([number, seed]),
        }
        for seed, name in enumerate("abc")
    }


@pytest.mark.parametrize("bits", [8, 16])
def test_after_a_diverged_round_the_next_is_summed_again_more_finely(tmp_path, bits, silence):
    parties, options = Parties(tmp_path), {"base": BASE, "bits": bits, "format_version": 3}
    stale = parties.run(1, updates_of(100), **options).scales
    result = parties.run(2, updates := updates_of(1e-3), scales=stale, **options)
    change = np.mean([each["w"] for each in updates.values()], axis=0) - BASE["w"]
    assert np.linalg.norm(result.change["w"] - change) < 0.1 * np.linalg.norm(change)
    assert result.scales["w"] < stale["w"] / 10_000


def test_format_2_warns_of_a_stale_scale(tmp_path):
    parties = Parties(tmp_path)
    stale = parties.run(1, updates_of(100), base=BASE, bits=16).scales
    with pytest.warns(RuntimeWarning, match="in round 2 the scales of 'w' were far too large"):
        parties.run(2, updates_of(1e-3), base=BASE, bits=16, scales=stale)


def test_a_jump_of_the_scales_names_the_round_and_the_tensors(tmp_path):
    parties = Parties(tmp_path)
    scales = parties.run(6, updates_of(1e-3), base=BASE, bits=16).scales
    garbage = updates_of(1e-3) | {"b": updates_of(1)["b"]}
    with pytest.warns(RuntimeWarning, match="in round 7 the nodes' changes of 'w' were up to"):
        parties.run(7, garbage, base=BASE, bits=16, scales=scales)


def test_rounding_that_drowns_the_change_is_named():
    updates = updates_of(1e-3)
    updates["a"]["w"] += normal(0)
    updates["b"]["w"] -= normal(0)
    with pytest.warns(RuntimeWarning, match=r"at bits=8, rounding .* of 'w'. .*use more bits"):
        secagg.simulate(updates, base=BASE, bits=8)


@pytest.mark.parametrize("bits", [8, 16])
def test_ranges_remember_a_large_round_and_ordinary_rounds_are_quiet(
    tmp_path, bits, monkeypatch, silence
):
    def watched(collector):
        asks = follow_ups(collector)
        if asks:
            summed_again.append(collector.round)
        return asks

    follow_ups, summed_again = Collector.follow_ups, []
    monkeypatch.setattr(Collector, "follow_ups", watched)
    parties, scales = Parties(tmp_path), None
    for number, size in enumerate([6, 1, 1, 3, 1, 3], start=1):
        updates = updates_of(size * 1e-3, number)
        scales = parties.run(number, updates, base=BASE, bits=bits, scales=scales).scales
    assert summed_again == [1]
