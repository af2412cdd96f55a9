"""`simulate` sees every value, so it gives the true mean of any of them with no option."""

import pickle
from collections import namedtuple
from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from parties import Parties

from secagg import DropoutError, Noise, RangeError, UsageError, simulate

LARGE = 5000
RANDOM = np.random.default_rng(0)


def exact_mean(updates, weights):
    weights = [Fraction(weight) for weight in weights]
    columns = zip(*(np.ravel(update).astype(float).tolist() for update in updates), strict=True)
    return [sum(map(lambda v, w: Fraction(v) * w, c, weights)) / sum(weights) for c in columns]


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 10**6, 10**12], [0.1, np.pi, 1e-9]])
@pytest.mark.parametrize("size", [7, LARGE])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_true_mean_at_every_magnitude(dtype, size, weights):
    magnitudes = [10.0**power for power in range(-30, 31, 6)]
    updates = [
        {str(m): np.resize(RANDOM.uniform(1, 2, 7) * m, size).astype(dtype) for m in magnitudes}
        | {"mixed": np.resize(RANDOM.uniform(1, 2, 7) * magnitudes[2:9], size).astype(dtype)}
        for _ in weights
    ]
    result = simulate(updates, weights)
    for name, mean in result.mean.items():
        assert (mean.dtype, mean.shape) == (dtype, (size,))
        exact = exact_mean([update[name][:7] for update in updates], weights)
        half_step = float(ml_dtypes.finfo(dtype).eps) / 2
        for got, wanted in zip(mean[:7].astype(float).tolist(), exact, strict=True):
            cast = 0 if dtype == np.float64 else wanted * half_step
            assert abs(Fraction(got) - wanted) <= result.error_bounds[name] + cast
            assert got == pytest.approx(float(wanted), rel=max(8 * half_step, 1e-13), abs=0)
        total = np.array(exact, float) * sum(weights)
        np.testing.assert_allclose(result.sum[name][:7], total, rtol=max(half_step * 8, 1e-13))


def test_ordinary_values_give_what_real_parties_get(tmp_path):
    updates = [
        {"w": RANDOM.normal(0, 0.02, LARGE).astype("f4"), "b": RANDOM.normal(0, 1e-3, 9)}
        for _ in "abc"
    ]
    parties = Parties(tmp_path)
    collector = parties.hub.open_round(1, like=updates[0])
    for name, update in zip("abc", updates, strict=True):
        collector.add(parties.upload(name, collector, update))
    real, simulated = collector.finish(), simulate(updates)
    np.testing.assert_equal(simulated.mean, real.mean)
    assert simulated.error_bounds == real.error_bounds


def test_a_few_tiny_values_among_zeros_are_not_lost():
    updates = [np.zeros(100_000, "f4") for _ in range(3)]
    updates[1][77] = 3e-12
    assert simulate(updates).mean[77] == pytest.approx(1e-12, rel=1e-6, abs=0)


@pytest.mark.parametrize("size", [4, 80])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_buffers_that_no_node_changed_come_back_as_they_were(dtype, size):
    buffers = {
        "causal": torch.full((size, size), -torch.inf, dtype=dtype).triu(1),
        "padding": torch.full((size, size), torch.finfo(dtype).min, dtype=dtype).triu(1),
        "frozen": torch.randn(size, size, dtype=dtype),
        "observer": torch.tensor(torch.inf, dtype=dtype),
        "eps": 1e-8,
    }
    partly = [torch.tensor([-torch.inf, value] * size**2, dtype=dtype) for value in (1, 2, 6)]
    mean = simulate([buffers | {"partly": each} for each in partly], [1, 1, 1.0]).mean
    assert mean.pop("partly").tolist() == [-torch.inf, 3] * size**2
    torch.testing.assert_close(mean, buffers, rtol=0, atol=0)


@pytest.mark.parametrize("values", [(np.nan,) * 3, (np.inf, np.inf, -np.inf), (np.inf, 1, np.inf)])
def test_nan_and_infinities_that_differ_stay_errors(values):
    with pytest.raises(RangeError, match="NaN or infinity"):
        simulate([np.array([1e30, value]) for value in values], [1, 0, 1])


def test_a_node_without_weight_or_upload_does_not_set_the_scale():
    updates = [np.full(3, value) for value in (1e-200, 3e-200, 1e200, np.nan)]
    result = simulate(updates, [1, 1, 0, None], threshold=0.5, drop=["node3"])
    np.testing.assert_allclose(result.mean, 2e-200, rtol=1e-15)
    with pytest.raises(DropoutError, match="node3"):
        simulate(updates, [1, 1, 0, 1], drop=["node3"])


def test_large_integers_at_large_weights():
    updates = [np.full(LARGE, 2**31 - step, np.int32) for step in (1, 2, 3)]
    result = simulate(updates, [10**12] * 3)
    assert (result.mean.dtype, result.mean[0]) == (np.int32, 2**31 - 2)
    assert result.sum[0] == (2**31 - 2) * 3 * 10**12


def test_aux_vars_are_fitted_too_and_the_result_pickles():
    aux = [{"v": np.full(LARGE, value, "f4"), "loss": 1e-25} for value in (1e-10, 2e-10, 6e-10)]
    result = pickle.loads(pickle.dumps(simulate([1.0, 2.0, 3.0], [0.5, 0.3, 0.2], aux=aux)))
    np.testing.assert_allclose(result.aux["v"], 3e-10, rtol=1e-6)
    assert (result.aux["loss"], result.mean, result.sum) == (1e-25, 1.7, 1.7)
    assert result.error_bounds["aux/v"] < 1e-22
    assert (result.total_weight, len(result.nodes)) == (1, 3)


@pytest.mark.parametrize(
    "weights",
    [
        [0.5, 0.3, 0.2],
        [Fraction(5, 7), Fraction(3, 7), Fraction(2, 7)],
        np.array([5e-20, 3e-20, 2e-20]),
        [5e30, 3e30, 2e30],
        torch.tensor([0.5, 0.3, 0.2]),
        torch.tensor([50, 30, 20], dtype=torch.bfloat16),
    ],
)
def test_weights_in_any_form(weights):
    result = simulate([{"x": x, "n": int(x * 10)} for x in (1.0, 2.0, 3.0)], weights)
    assert result.mean == {"x": pytest.approx(1.7, rel=1e-15), "n": 17}
    assert result.total_weight == pytest.approx(float(sum(weights)), rel=1e-6, abs=0)
    assert result.sum["n"] == pytest.approx(17 * result.total_weight, rel=1e-6, abs=0)


def test_shares_work_with_a_declared_range():
    updates = [np.full(LARGE, value, "f4") for value in (1, 2, 3)]
    mean = simulate(updates, [0.5, 0.3, 0.2], clip=3, max_weight=1).mean
    np.testing.assert_allclose(mean, 1.7, rtol=1e-6)
    with pytest.raises(RangeError, match="so many digits"):
        simulate(updates, [0.5, 1 / np.pi, 0.2], clip=3, max_weight=1)


def test_named_tuples_and_tables_are_matched_by_name():
    Layer, Reversed = namedtuple("Layer", "weight bias"), namedtuple("Reversed", "bias weight")
    updates = [Layer(1.0, 10.0), Reversed(20.0, 2.0), {"bias": 30.0, "weight": 3.0}, (2.0, 20.0)]
    assert simulate([[each] for each in updates]).mean[0]._asdict() == {"weight": 2, "bias": 20}
    with pytest.raises(UsageError, match=r"node1.*fields 'w', 'b'"):
        simulate([updates[0], namedtuple("Other", "w b")(1.0, 2.0), updates[0]])
    counts = pd.Series({"x": 1.0, "y": 5.0})
    assert simulate([counts, counts[::-1], counts]).mean.tolist() == [1, 5]
    with pytest.raises(UsageError, match="labels differ"):
        simulate([counts, counts, counts.rename({"x": "z"})])


def changed_models(count=3):
    base = {
        "w": RANDOM.normal(0, 1, LARGE).astype("f4"),
        "mask": np.resize(np.array([0, -np.inf], "f4"), LARGE),
        "tiny": np.full(3, 1e-30, "f4"),
        "huge": np.full(3, 1e30, "f4"),
    }
    moved = [
        {"w": base["w"] + RANDOM.normal(0, 1e-3, LARGE).astype("f4")}
        | {name: base[name] * np.float32(number + 1) for name in ("tiny", "huge")}
        for number in range(count)
    ]
    return base, [base | each for each in moved]


@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize("options", [{"bits": 16}, {"scheme": "lattice"}])
def test_sized_rounds_pass_their_scales_on(options, has_base):
    base, updates = changed_models()
    options = options | {"base": base if has_base else None, "weights": [0.25, 0.5, 0.25]}
    first = simulate(updates, **options)
    second = simulate(updates, scales=first.scales, **options)
    assert second.upload_bytes < first.upload_bytes
    wanted = np.average([each["w"].astype(float) for each in updates], 0, options["weights"])
    for result in (first, second):
        assert np.abs(result.mean["w"] - wanted).max() <= result.error_bounds["w"] + 2.5e-7
        assert result.error_bounds["w"] < (2e-6 if has_base else 2e-3)
        np.testing.assert_array_equal(result.mean["mask"], base["mask"])
        np.testing.assert_allclose(result.mean["tiny"], 2e-30, rtol=1e-6)
        np.testing.assert_allclose(result.mean["huge"], 2e30, rtol=1e-6)


def test_a_tie_travels_once_only_while_every_node_keeps_it():
    shared, other = np.ones(LARGE, "f4"), np.full(LARGE, 4, "f4")
    tied, copied = {"a": shared, "b": shared}, {"a": shared, "b": shared.copy()}
    assert simulate([tied, copied, tied], bits=16).upload_bytes < 3 * LARGE
    mean = simulate([tied, {"a": shared, "b": other}, tied], bits=16).mean
    np.testing.assert_allclose([mean["a"], mean["b"] / 2], 1, atol=1e-3)


def test_named_tuples_in_a_sized_round():
    Layer, Reversed = namedtuple("Layer", "weight bias"), namedtuple("Reversed", "bias weight")
    updates = [Layer(1e-30, 1.0), Reversed(2.0, 2e-30), (3e-30, 3.0)]
    mean = simulate(updates, bits=16, base=Reversed(1.0, 0.0)).mean
    assert mean._asdict() == {"weight": pytest.approx(2e-30, rel=1e-12, abs=0), "bias": 2}


def test_noise_with_groups_and_colluders():
    base = np.ones(20_000, "f4")
    groups = [[f"node{n}" for n in range(start, start + 3)] for start in (0, 3)]
    result = simulate(
        [base] * 6, base=base, noise=Noise(2.0, 0.5), groups=groups, colluders=1, min_nodes=6
    )
    # Five nodes' noise is what is accounted, and the sixth adds its share too.
    assert (result.mean - base).std() == pytest.approx((6 / 5) ** 0.5 / 6, rel=0.05)


@pytest.mark.parametrize("whole", [0, False, np.int32(0), np.False_, torch.tensor(0)])
@pytest.mark.parametrize("place", [0, 2])
def test_a_whole_number_beside_fractions_counts_as_a_float(whole, place):
    numbers = [np.float32(0.5), 0.7]
    numbers.insert(place, whole)
    assert float(simulate(numbers).mean) == pytest.approx(0.4, abs=1e-15)
    result = simulate([{"a": [each, 3]} for each in numbers], aux=numbers, bits=16)
    assert [*map(float, result.mean["a"]), float(result.aux)] == pytest.approx([0.4, 3, 0.4])


def test_whole_numbers_of_several_types_sum_exactly():
    assert simulate([True, np.uint8(200), 2**60]).sum == 2**60 + 201


def test_arrays_of_several_dtypes_are_still_refused():
    with pytest.raises(UsageError, match="float64"):
        simulate([np.zeros(2, int), np.ones(2), np.ones(2)])
