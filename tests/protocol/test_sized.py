"""Sized rounds give the right mean, in few bytes, whatever the values."""

import warnings
from collections import namedtuple
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from parties import Parties

import secagg
from secagg import Collector, DropoutError, PeerError, RangeError, SparseGraph, UsageError

COUNT = 1001  # odd, so that narrow words need padding
WEIGHTS = {"a": 10, "b": 200, "c": 3000}


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path)


def normal(seed, scale=1.0, count=COUNT, dtype=np.float32):
    return (np.random.default_rng(seed).normal(size=count) * scale).astype(dtype)


def moved(base, scale, names="abc", seed=0):
    return {
        node: {
            k: (v + normal([seed, i], scale, v.size, "f8")).astype(v.dtype) for k, v in base.items()
        }
        for i, node in enumerate(names)
    }


def assert_within_bounds(result, updates, weights=None):
    weights = [(weights or {}).get(node, 1) for node in result.nodes]
    for name, mean in result.mean.items():
        values = [updates[node][name].astype(np.longdouble) for node in result.nodes]
        exact = sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights)
        cast = np.abs(exact) * float(ml_dtypes.finfo(mean.dtype).eps) + float(
            ml_dtypes.finfo(mean.dtype).smallest_subnormal
        )
        assert (
            np.abs(mean.astype(np.longdouble) - exact) <= result.error_bounds[name] + cast
        ).all()


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        *(("lom", bits) for bits in (8, 16, 32)),
        ("jl", 8),
        *(pytest.param("jl", bits, marks=pytest.mark.long) for bits in (16, 32)),
    ],
)
def test_two_rounds_take_bits_a_value_and_only_the_first_a_second_sum(tmp_path, scheme, bits):
    parties, base = Parties(tmp_path, scheme=scheme), {"w": normal(1), "bias": normal(2, count=7)}
    updates, scales = moved(base, 0.01), None
    for number, follow_ups in ((1, 1), (2, 0)):
        collector = parties.hub.open_round(number, like=base, base=base, bits=bits, scales=scales)
        exchange, sent = parties.exchange(collector, updates, weights=WEIGHTS, base=base), []

        def counting(messages, exchange=exchange, sent=sent):
            replies = dict(exchange(messages))
            sent.append(len(replies["a"]))
            return replies.items()

        result = secagg.drive(collector, counting)
        assert (len(sent), sum(sent)) == (1 + follow_ups, result.upload_bytes)
        assert_within_bounds(result, updates, WEIGHTS)
        assert result.error_bounds["w"] < 0.3 * 2.0 ** (1 - bits) + 1e-14
        if scheme == "lom":
            assert result.upload_bytes < COUNT * bits / 8 + 800
        scales = result.scales


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_every_float_dtype_with_strides(parties, dtype):
    base = {"w": normal(1, count=1200, dtype=dtype), "small": normal(2, count=6, dtype=dtype)}
    updates = moved(base, 0.1)
    for tensors in (base, *updates.values()):
        tensors.update({name: each.reshape(3, -1).T for name, each in tensors.items()})
    result = parties.run(1, updates, base=base, bits=16)
    assert result.mean["w"].dtype == dtype
    assert_within_bounds(result, updates)
    exact = sum(update["w"].astype(np.float64) for update in updates.values())
    np.testing.assert_allclose(result.sum["w"], exact, atol=3 * result.error_bounds["w"])


@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1.0, 1e30])
@pytest.mark.parametrize("weights", [(1, 1, 1), (10**12,) * 3, (1, 10**6, 10**12)])
def test_any_magnitude_and_weight(parties, scale, weights):
    updates, weights = (
        moved({"w": np.zeros(COUNT, "f4")}, scale),
        dict(zip("abc", weights, strict=True)),
    )
    result = parties.run(1, updates, weights=weights, bits=16)
    assert result.error_bound < 1e-3 * scale
    assert_within_bounds(result, updates, weights)


def test_a_hundredfold_jump_is_summed_again_and_spoils_no_other_tensor(tmp_path, scheme):
    parties = Parties(tmp_path, scheme=scheme)
    base = {
        "before": normal(1, count=301),
        "jumps": normal(2, count=301),
        "after": normal(3, count=301),
    }
    last = parties.run(1, moved(base, 1e-3), base=base, bits=16)
    updates = moved(base, 1e-3, seed=1)
    updates["b"]["jumps"] = moved(base, 0.1)["b"]["jumps"]
    result = parties.run(2, updates, base=base, bits=16, scales=last.scales)
    assert_within_bounds(result, updates)
    assert result.scales["jumps"] > 20 * last.scales["jumps"]
    assert result.error_bounds["before"] < 1e-6 < result.error_bounds["jumps"] < 1e-4


def test_a_scale_is_the_sum_of_the_sizes_each_blurred_afresh(parties):
    updates = {node: {"w": np.full(COUNT, 0.5, "f4")} for node in "abc"}
    scales = [parties.run(n, updates, weights=WEIGHTS, bits=8).scales["w"] for n in range(12)]
    assert all(1 <= scale / (0.5 * 3210) < 1.125 for scale in scales)
    assert len(set(scales)) == len(scales)


def test_rounding_is_unbiased_so_no_step_hides_the_smaller_nodes(parties):
    updates = {
        "a": np.full(20_000, 1e-3, "f4"),
        "b": np.zeros(20_000, "f4"),
        "c": np.zeros(20_000, "f4"),
    }
    result = parties.run(1, updates, bits=8, scales={"values": 0.62})  # a step of 0.01
    assert set(np.round(result.sum, 6)) == {0, 0.01}
    assert result.sum.mean() == pytest.approx(1e-3, rel=0.15)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_the_sum_does_not_wrap_when_it_fills_the_range(parties, bits, monkeypatch):
    unblurred = (2**256).to_bytes(64, "little")
    monkeypatch.setattr("secagg._values.encoder.draw_sizes", lambda extents: [unblurred])
    values = np.resize(np.float32([1, -1]), COUNT)
    result = parties.run(1, dict.fromkeys("abc", values), bits=bits, scales={"values": 1.5})
    assert result.scales == {"values": 3.0}
    assert np.abs(result.mean - values).max() <= result.error_bound


def test_a_size_that_equals_its_range_is_within_it(parties, monkeypatch):
    def draw_sizes(extents):
        return [int(extent.largest * 2**256).to_bytes(64, "little") for extent in extents]

    monkeypatch.setattr("secagg._values.encoder.draw_sizes", draw_sizes)
    updates = dict.fromkeys("abc", np.zeros(COUNT, "f4")) | {"a": np.full(COUNT, 3, "f4")}
    result = parties.run(1, updates, bits=16, scales={"values": 1.5})  # a range of 3
    assert np.abs(result.mean - 1).max() <= result.error_bound < 1e-3


def test_a_size_has_room_for_the_dither_of_a_tensors_last_part(parties, monkeypatch):
    monkeypatch.setattr("secagg._values.encoder._MEASURED_AT_ONCE", 300)
    base = np.concatenate([np.full(300, 2**-10), np.full(300, 1.5)]).astype("f2")
    values = np.nextafter(base, np.float16(2))  # by 2^-10 at most, with a dither of half that
    result = parties.run(1, dict.fromkeys("abc", values), base=base, bits=16)
    assert result.scales["values"] >= 3 * 1.5 * 2**-10


@pytest.mark.parametrize(
    "frozen",
    [
        np.full(9999, -np.inf, "f4"),
        np.full(9999, np.nan, "f2"),
        np.arange(9999),
        np.ones(9999, bool),
    ],
    ids=lambda frozen: frozen.dtype.name,
)
def test_a_frozen_tensor_costs_its_size_alone(parties, frozen):
    base = {"w": normal(1)}
    updates = moved(base, 0.01)
    without = parties.run(1, updates, base=base, bits=16)
    base, updates = (
        base | {"frozen": frozen},
        {n: u | {"frozen": frozen.copy()} for n, u in updates.items()},
    )
    result = parties.run(2, updates, base=base, bits=16)
    assert result.upload_bytes - without.upload_bytes < 100
    assert result.mean["frozen"].tobytes() == frozen.tobytes()
    assert not np.shares_memory(result.mean["frozen"], frozen)


def test_small_tensors_have_no_size_and_are_exact(parties):
    base = {
        "mask": np.float32([-np.inf, 3e38, 1e-3]),
        "steps": np.array(7),
        "most": np.zeros(256, "f4"),
    }
    updates = {
        node: {
            "mask": np.float32([-np.inf, 3e38, level]),
            "steps": np.array(7 + 3 * level),
            "most": np.full(256, level, "f4"),
        }
        for level, node in enumerate("abc")
    }
    result = parties.run(1, updates, base=base, bits=8)
    assert result.scales == {}
    assert result.mean["mask"].tolist() == np.float32([-np.inf, 3e38, 1]).tolist()
    assert (result.mean["steps"], set(result.mean["most"])) == (10, {1})


def test_a_small_change_is_exact_even_where_a_double_is_not(parties):
    values = {"a": 2.0**40, "b": -(2.0**40), "c": 0.0}
    base = np.float64([2.0**-30])
    result = parties.run(1, {n: np.float64([v]) for n, v in values.items()}, base=base, bits=16)
    assert abs(Fraction(result.mean[0])) <= result.error_bound < 1e-18


def test_integers_that_changed_are_exact(parties):
    base = np.arange(COUNT, dtype=np.int64) * 2**50
    updates = {node: base + 3 * level for level, node in enumerate("abc")}
    first = parties.run(1, updates, base=base, bits=8)
    updates["c"] = updates["c"] + 3000
    second = parties.run(2, updates, base=base, bits=8, scales=first.scales)
    assert (first.mean - base).tolist() == [3] * COUNT
    assert (second.mean - base).tolist() == [1003] * COUNT


def test_tied_tensors_travel_once(parties, caplog):
    shared = normal(1, count=5000)
    base = {"embedding": shared, "head": shared}
    updates = {n: u | {"head": u["embedding"]} for n, u in moved(base, 0.01).items()}
    result = parties.run(1, updates, base=base, bits=16)
    assert result.upload_bytes < 5000 * 2 + 700
    assert np.shares_memory(result.mean["head"], result.mean["embedding"])
    assert_within_bounds(result, updates)
    assert not caplog.text

    # A refusal would tell the server whether two private tensors are equal.
    updates["a"]["head"] = updates["a"]["head"] + 1
    result = parties.run(2, updates, base=base, like=base, bits=16)
    assert (result.mean["head"] == result.mean["embedding"]).all()
    assert "only the values of 'embedding' are sent" in caplog.text


def test_tensors_that_differ_in_the_base_are_not_tied(parties):
    placeholder, base = np.zeros(COUNT, "f4"), {"x": normal(1), "y": normal(2)}
    updates = moved(base, 0.01)
    result = parties.run(1, updates, base=base, like=dict.fromkeys(base, placeholder), bits=16)
    assert_within_bounds(result, updates)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("abcde", {"threshold": 0.5}),
        ("abcdefghij", {"sparse": SparseGraph(corrupt=0.1, dropping=0.1)}),
    ],
)
def test_dropouts_and_aux_vars(tmp_path, names, options):
    parties, base = Parties(tmp_path, names, **options), {"w": normal(1)}
    updates, weights = moved(base, 0.01, names[1:]), {n: i + 1 for i, n in enumerate(names)}
    aux = {node: {"control": normal(i, 1e-12), "loss": float(i)} for i, node in enumerate(updates)}
    result = parties.run(1, updates, weights=weights, aux=aux, base=base, bits=16)
    assert result.nodes == tuple(names[1:])
    assert_within_bounds(result, updates, weights)
    exact = np.mean([each["control"].astype("f8") for each in aux.values()], axis=0)
    assert np.abs(result.aux["control"] - exact).max() <= result.error_bounds["aux/control"] < 1e-14
    assert result.aux["loss"] == (len(updates) - 1) / 2


def test_a_node_that_vanishes_before_the_second_sum(tmp_path):
    parties = Parties(tmp_path, "abcd", threshold=0.5)
    base = {"known": normal(1), "new": normal(2), "bias": normal(3, count=4)}
    updates = moved(base, 0.01, "abcd")
    collector = parties.hub.open_round(1, like=base, base=base, bits=16, scales={"known": 1.0})
    with pytest.raises(DropoutError, match="partial=True") as caught:
        secagg.drive(collector, parties.exchange(collector, updates, base=base, silent="d"))
    assert caught.value.pending == ("d",)

    partial = collector.finish(partial=True)
    assert partial.skipped == ("new",)
    assert (partial.mean["new"] == base["new"]).all()
    assert_within_bounds(partial, updates)
    following = parties.hub.open_round(2, like=base, base=base, bits=16, scales=partial.scales)
    assert (
        secagg.drive(following, parties.exchange(following, updates, base=base, silent="d")).skipped
        == ()
    )

    collector.save(tmp_path / "saved")
    collector = Collector.load(tmp_path / "saved", parties.hub, base=base)
    late = secagg.drive(collector, parties.exchange(collector, updates, base=base))
    assert late.error_bounds["new"] < 1e-4
    assert_within_bounds(late, updates)


def test_a_collector_is_saved_after_every_message(tmp_path, scheme):
    parties, base = Parties(tmp_path, threshold=0.5, scheme=scheme), {"w": normal(1, count=300)}
    updates, path = moved(base, 0.01), tmp_path / "saved"
    collector = parties.hub.open_round(1, like=base, base=base, bits=16)
    while messages := collector.pending_messages() or collector.follow_ups():
        for _, reply in parties.exchange(collector, updates, base=base)(messages):
            collector.add(reply)
            collector.save(path)
            collector = Collector.load(path, parties.hub)
    with pytest.raises(UsageError, match="its base="):
        collector.finish()
    with pytest.raises(UsageError, match="not the base"):
        Collector.load(path, parties.hub, base=updates["a"])
    collector = Collector.load(path, parties.hub, base=base)
    assert_within_bounds(collector.finish(), updates)
    collector.save(path)
    assert_within_bounds(Collector.load(path, parties.hub, base=base).finish(), updates)


def test_a_base_that_is_trained_in_place_is_noticed(parties):
    model = {"w": normal(1)}
    collector = parties.hub.open_round(1, like=model, base=model, bits=16, scales={"w": 9.0})
    rounds = [parties.node(name).join(collector.request, base=model) for name in "abc"]
    for joined in rounds[1:]:
        collector.add(joined.protect({"w": model["w"] + 1}))
    start = model["w"].copy()
    model["w"] += 1
    with pytest.raises(UsageError, match="base has changed since join, in 'w'"):
        rounds[0].protect(model)
    with pytest.raises(PeerError, match="not the one that the request names"):
        parties.node("a").join(collector.request, base=model)
    collector.add(parties.node("a").join(collector.request, base={"w": start}).protect(model))
    with pytest.raises(UsageError, match="base has changed since the round was opened"):
        collector.finish()


def test_a_change_that_is_not_finite_spends_nothing(parties):
    def update():
        return {"w": normal(1), "b": np.float32([0]), "c": np.float32([0])}

    collector = parties.hub.open_round(1, like=update(), bits=16)
    joined = parties.node("a").join(collector.request)
    for name in update():
        values = update()
        values[name][0] = np.nan
        with pytest.raises(RangeError, match=f"'{name}' holds NaN"):
            joined.protect(values)
    assert not joined.spent


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bits": 12}, "8, 16 or 32"),
        ({"bits": "16"}, "8, 16 or 32"),
        ({"base": np.zeros(3)}, "also pass bits=16"),
        ({"scales": {}}, "also pass bits=16"),
        ({"bits": 16, "clip": 1.0, "max_weight": 5}, "leave clip= out"),
        ({"bits": 16, "base": np.zeros(4)}, "names, shapes and dtypes of like"),
        ({"bits": 16, "base": {"other": np.zeros(3)}}, "lacks 'values'"),
        ({"bits": 16, "scales": {"values": float("nan")}}, "the scale of 'values'"),
    ],
)
def test_options_that_do_not_fit(parties, options, reason):
    with pytest.raises(UsageError, match=reason):
        parties.hub.open_round(1, like=np.zeros(3), **options)


def test_a_cohort_too_large_for_its_bits_is_refused_when_the_round_opens():
    *nodes, hub = (secagg.Identity.generate(f"n{index}") for index in range(128))
    aggregator = secagg.Aggregator(secagg.Session([n.public for n in nodes], hub.public), hub)
    with pytest.raises(UsageError, match="use bits=16"):
        aggregator.open_round(1, like=1.0, bits=8)


def test_fixed_words_warn_when_they_are_too_coarse(parties):
    second_moments = normal(1, 1e-5, 50_000) ** 2
    second_moments[0] = 1e-3
    for number, values in enumerate((second_moments, second_moments * np.float32(1e-20))):
        with pytest.warns(RuntimeWarning, match="'values'.*bits=16"):
            parties.run(number, dict.fromkeys("abc", values))
    sparse = np.where(np.arange(50_000) % 97, 0, normal(1, 0.02, 50_000)).astype("f4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        parties.run(2, {node: {"w": sparse, "bias": np.zeros(9, "f4")} for node in "abc"})
        parties.run(3, dict.fromkeys("abc", second_moments), bits=16)


def test_named_tuples_go_by_field_and_fixed_words_say_that_they_go_by_position(parties):
    like = namedtuple("Layer", ["w", "b"])(1.0, 2.0)
    swapped = dict.fromkeys("abc", namedtuple("Layer", ["b", "w"])(2.0, 1.0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert parties.run(1, swapped, like=like, bits=16).mean == like
        assert secagg.simulate([like, *swapped.values()]).mean == like
    with pytest.warns(RuntimeWarning, match="by position"):
        parties.run(2, swapped, like=like)
