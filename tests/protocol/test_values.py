"""What goes in comes back as its mean, or is refused with the reason."""

from collections import OrderedDict
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from parties import Parties

from secagg import RangeError, UsageError, simulate

LARGE = 4097  # the shortest tensor that gets narrow words
NARROW = {"clip": 8, "max_weight": 1000}


def large(*values, dtype="f4"):
    return np.resize(np.array(values, dtype), LARGE)


def pair(first, second, weights=None, **options):
    return simulate([first, second], weights, min_nodes=2, **options)


@pytest.mark.parametrize(
    ("scheme", "nodes"),
    [
        *(("lom", nodes) for nodes in (2, 3, 4, 5, 8, 9, 17)),
        ("jl", 2),
        *(pytest.param("jl", nodes, marks=pytest.mark.long) for nodes in (3, 4, 5, 8, 9, 17)),
    ],
)
def test_the_sum_does_not_wrap_at_the_edge_of_the_range(scheme, nodes):
    edge = large(8, -8, -8, 8, 8)
    result = simulate([edge] * nodes, [1000] * nodes, scheme=scheme, min_nodes=2, **NARROW)
    assert np.array_equal(result.mean, edge)


@pytest.mark.parametrize("nodes", [2, 3, 4, 8])
def test_default_words_hold_products_under_2_to_the_30(nodes, tmp_path):
    edge = large(1, -1) * np.nextafter(np.float32(2**20), np.float32(0))
    assert np.array_equal(simulate([edge] * nodes, [1024] * nodes, min_nodes=2).mean, edge)
    parties = Parties(tmp_path, "abcdefgh"[:nodes], min_nodes=2)
    with pytest.raises(RangeError, match=r"'values'.*under 1.074e\+09.*opened with"):
        parties.upload("a", parties.hub.open_round(1, like=edge), large(2**20), weight=1024)


def test_a_budget_that_cannot_fit_is_refused_when_the_round_opens(scheme):
    with pytest.raises(RangeError, match=r"32-bit.*leave clip out"):
        simulate([large(0)] * 3, scheme=scheme, clip=1e4, max_weight=10**6)


def test_nothing_is_clipped_silently(scheme):
    with pytest.raises(RangeError, match=r"'fc'.*clip=8.*larger clip") as caught:
        simulate([{"fc": large(0.5, 9, 100)}] * 3, scheme=scheme, **NARROW)
    assert "100" not in str(caught.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tensor_clamped_to_the_clip_is_within_it(dtype):
    clamped = torch.linspace(-1, 1, LARGE, dtype=dtype).clamp(-0.3, 0.3)
    result = simulate([clamped] * 3, clip=0.3, max_weight=1)
    assert (result.mean.double() - clamped.double()).abs().max() <= 2 * result.error_bound


def test_clip_by_name_leaves_the_other_tensors_wide():
    result = simulate([{"a": large(1), "b": large(500)}] * 3, clip={"a": 2}, max_weight=5)
    assert result.error_bounds["a"] > result.error_bounds["b"]
    assert result.mean["b"][0] == 500


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["f4", "f8", ml_dtypes.bfloat16])
def test_not_a_number_is_an_error_on_the_node(scheme, bad, dtype):
    good, spoiled = ({"w": np.array([1, value], dtype)} for value in (2, bad))
    with pytest.raises(RangeError, match=r"node1.*'w' holds NaN or infinity"):
        pair(good, spoiled, scheme=scheme)


def test_wide_and_fine_values_at_once():
    values = large(0.001, 5000)
    assert np.array_equal(simulate([values] * 3, [100, 2000, 30]).mean, values)


any_round = given(
    data=st.data(),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    options=st.sampled_from([{}, NARROW]),
    weights=st.lists(st.integers(0, 1000), min_size=3, max_size=5).filter(any),
)


@settings(max_examples=12)
@any_round
def test_the_mean_is_within_its_bound(**drawn):
    check_the_bound(**drawn)


@pytest.mark.long
@settings(max_examples=100)
@any_round
def test_many_more_means_are_within_their_bounds(**drawn):
    check_the_bound(**drawn)


def check_the_bound(data, dtype, options, weights):
    elements = st.floats(-8, 8, width=8 * np.dtype(dtype).itemsize)
    updates = [data.draw(arrays(dtype, 20, elements=elements)) for _ in weights]
    result = simulate([{"s": u, "l": large(*u, dtype=dtype)} for u in updates], weights, **options)
    exact = reference.weighted_mean(updates, weights)
    for name, mean in result.mean.items():
        cast = reference.exact(np.zeros(20) if dtype == "f8" else np.spacing(np.abs(mean[:20])))
        for got, wanted, step in zip(reference.exact(mean[:20]), exact, cast, strict=True):
            assert abs(got - wanted) <= Fraction(result.error_bounds[name]) + step / 2
    assert result.error_bound == max(result.error_bounds.values()) < 1e-3


def test_buffers(scheme):
    first, second = (
        {"var": torch.tensor([variance]), "count": torch.tensor(count)}
        for variance, count in ((50.0, 1000), (150.0, 3000))
    )
    result = pair(first, second, scheme=scheme, **NARROW)
    assert result.mean["var"].item() == 100
    assert (result.mean["count"].item(), result.mean["count"].dtype) == (2000, torch.int64)
    assert list(result.error_bounds) == ["var"]


def test_shapes_and_structure(scheme):
    frozen = np.arange(6.0).reshape(2, 3)
    frozen.flags.writeable = False
    update = OrderedDict(
        scalar=np.array(2.5, "f4"),
        nested={7: [np.ones(1), (np.empty((0, 3), "f4"), frozen.T)], "none": {}},
        swapped=np.arange(3, dtype=">f4"),
        numbers=[1.5, 4, True, np.float32(3)],
    )
    mean = simulate([update] * 3, [1, 2, 3], scheme=scheme).mean
    np.testing.assert_equal(mean, update)
    assert type(mean) is OrderedDict
    assert (mean["scalar"].shape, mean["scalar"].dtype) == ((), "f4")
    assert type(mean["nested"][7][1]) is tuple
    assert mean["nested"][7][1][0].shape == (0, 3)
    assert list(map(type, mean["numbers"])) == [float, int, bool, np.float32]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.uint8])
@pytest.mark.parametrize("repeats", [1, LARGE])
def test_torch_dtypes(dtype, repeats):
    first, second, wanted = (
        torch.tensor(v * repeats, dtype=dtype) for v in ([1, 2], [3, 4], [2, 3])
    )
    mean = pair(first.requires_grad_(dtype.is_floating_point), second).mean
    assert mean.dtype == dtype
    assert not mean.requires_grad
    assert torch.equal(mean, wanted)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_a_gpu():
    mean = pair(torch.ones(LARGE, device="cuda"), torch.full((LARGE,), 3.0, device="cuda")).mean
    assert mean.is_cuda
    assert (mean == 2).all()


def test_the_result_takes_the_library_of_like_whatever_the_nodes_use():
    updates = [
        {"b": np.ones(2, "f4"), "a": torch.ones(1)},
        {"a": torch.ones(1), "b": torch.ones(2)},
    ]
    like = {"a": np.zeros(1, "f4"), "b": torch.empty(2, device="meta")}
    mean = pair(*updates, like=like).mean
    assert (mean["a"].tolist(), mean["b"].tolist()) == ([1], [1, 1])
    assert [type(each) for each in mean.values()] == [np.ndarray, torch.Tensor]


def test_sums_are_float64_or_exact_integers():
    update = {"f": np.array([0.5], "f2"), "i": large(-7, dtype="i1"), "big": np.array([2**63 - 1])}
    result = simulate([update] * 3, [1, 2, 2**40])
    total = 3 + 2**40
    assert result.total_weight == total
    assert (result.sum["f"].dtype, result.sum["f"][0]) == ("f8", total / 2)
    assert (result.sum["i"].dtype, result.sum["i"][0]) == ("i8", -7 * total)
    assert result.sum["big"][0] == (2**63 - 1) * total
    assert result.mean["big"][0] == 2**63 - 1


@pytest.mark.parametrize(
    ("weighted", "wanted"), [(False, (2, 2)), (True, (2.5, 2.5)), (["c"], (2, 2.5))]
)
def test_aux_vars_are_weighted_as_the_request_says(scheme, weighted, wanted):
    aux = [{"loss": value, "c": {"fc": np.array([value])}} for value in (1.0, 3.0)]
    result = pair(0.0, 4.0, [10, 30], aux=aux, aux_weighted=weighted, scheme=scheme)
    assert (result.aux["loss"], result.aux["c"]["fc"][0]) == wanted
    assert result.mean == 3


def test_zero_weights(scheme):
    first, second = np.array([9.0, 9.0]), np.array([0.1, -0.7])
    assert np.array_equal(pair(first, second, [0, 5], scheme=scheme).mean, second)
    with pytest.raises(UsageError, match="weights add up to 0"):
        pair(first, second, [0, 0], scheme=scheme)


@pytest.mark.parametrize("weight", [-1, 1000.5, float("nan"), "3", None, True, 2**63, 1001])
def test_bad_weights(weight):
    with pytest.raises(RangeError, match="weight"):
        pair(1.0, 1.0, [1, weight], max_weight=1000)


def test_whole_weights_of_any_type():
    assert simulate([1.0] * 3, [2.0, np.int32(3), torch.tensor(4)]).total_weight == 9


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"v": np.ones(2)}, "lacks 'w' and has 'v' in excess"),
        ({"w": np.ones(3)}, r"shape \(3,\).*shape \(2,\)"),
        ({"w": np.ones(2, "f4")}, "is float32.*has float64"),
        ({"w": np.ones(2, complex)}, "complex128; convert"),
        ({"w": None}, "lacks 'w'"),
        ({"w": np.ma.masked_equal([1.0, 2.0], 1)}, "MaskedArray"),
        ({"w": torch.ones(2).to_sparse()}, "to_dense"),
        ({"w": torch.empty(2, dtype=torch.float64, device="meta")}, "cannot read"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(second, message):
    with pytest.raises(UsageError, match=message):
        pair({"w": np.ones(2)}, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 8}, "needs max_weight"),
        ({"clip": -1, "max_weight": 1}, "positive"),
        ({"clip": {"x": 1}, "max_weight": 1}, "'x', but there is no such tensor"),
        ({"aux_weighted": ["x"]}, "no such entry"),
        ({"like": {"a/b": 1.0, "a": {"b": 1.0}}}, "both named"),
        ({"cohort": ["node0", "node1"]}, "min_nodes"),
        ({"cohort": ["node0", "node1", "x"]}, "roster lacks"),
        ({"drop": ["x"]}, "drop names 'x'"),
        ({"tag": "a\nb"}, "printable"),
        ({"treshold": 0.5}, "takes 'treshold'"),
        ({"weights": [1, 2]}, "one entry for each"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        simulate([1.0] * 3, **options)
