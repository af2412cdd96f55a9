"""Noise inside the sum: the clipping, and that the sum holds all the noise that is accounted."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from parties import Parties

from secagg import Noise, PeerError, SparseGraph, UsageError
from secagg._values import encoder
from secagg._values.base import Base
from secagg._values.layout import Changes, Declared, Layout
from secagg._values.noise import NoisePlan
from secagg._values.update import checked_update

FAINT = 1e-5


def test_the_whole_change_is_scaled_to_the_norm_whatever_the_weight(tmp_path, scheme):
    parties = Parties(tmp_path, scheme=scheme)
    base = {"w": np.ones(9, "f4"), "steps": np.array(5), "mask": np.float32([-np.inf])}
    updates = {
        "a": base | {"w": base["w"] + 10, "steps": np.array(99)},  # with its aux var, a norm of 50
        "b": base | {"w": base["w"] + 0.1},
        "c": base | {"w": np.float32([np.nan, *[7] * 8])},
    }
    aux = {"a": {"control": 40.0}, "b": {"control": 0.2}, "c": {"control": 9.0}}
    weights, noise = {"a": 1000, "b": 1, "c": 1}, Noise(FAINT, clip_norm=5)
    result = parties.run(1, updates, weights=weights, aux=aux, base=base, noise=noise)
    assert result.mean["w"] == pytest.approx(1 + (1 + 0.1 + 0) / 3, abs=1e-3)
    assert result.aux["control"] == pytest.approx((4 + 0.2 + 0) / 3, abs=1e-3)
    assert (result.total_weight, result.mean["steps"], result.scales) == (3, 5, {})
    assert result.mean["mask"] == -np.inf


def contribution(values, base, noise):
    """The norm of a node's words without their noise, over the norm that they may have."""
    declared = [Declared(name, each.dtype.name, each.shape, True) for name, each in values.items()]
    layout = Layout(declared, None, 3, Changes(noise=noise, honest=3))
    plan, update = layout.noise_plan, checked_update(layout, values, None, 1)
    plain = encoder.noisy_words(layout, plan, 3, update, Base(base))
    plain._variance = None
    start = min(layout.offsets.values())
    words = bytearray(sum(layout.run(name).size for name in values))
    plain.write(memoryview(words), start)
    norm = np.linalg.norm(np.frombuffer(words, f"<i{plan.word_bits // 8}").astype(float))
    return norm / (plan.steps * (noise.max_rows or 1) + math.sqrt(plan.values))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("clip_norm", [1e-30, 0.3, 1e30])
@pytest.mark.parametrize("max_rows", [None, 2**20])
def test_no_change_of_any_size_passes_the_bound(dtype, clip_norm, max_rows):
    noise, limits = Noise(1, clip_norm, max_rows), np.finfo(dtype)
    smallest, largest = float(limits.smallest_subnormal), float(limits.max)
    sizes = [*np.geomspace(smallest, largest / 2, 20), largest, math.inf, math.nan]
    if dtype == "float64":
        sizes += [4e292, *np.geomspace(1e275, 1e306, 20)]  # `clip_norm / norm` is subnormal here
    for size in sizes:
        values = {"a": np.full(64, size, dtype), "b": np.full(36, -size, dtype)}
        opposite = {name: -each for name, each in values.items()}
        for base, norm in (None, 10 * float(size)), (opposite, 20 * float(size)):
            share = contribution(values, base, noise)
            assert share <= 1, size
            if 2 * clip_norm * (max_rows or 1) < norm < math.inf:
                assert share > 0.98, size


def test_a_sum_of_rows_is_not_scaled_to_one_rows_norm(tmp_path):
    noise = Noise(FAINT, clip_norm=1, max_rows=50)
    updates = {"a": np.float32([30, 40]), "b": np.float32([3, 4]), "c": np.float32([600, 800])}
    assert Parties(tmp_path).run(1, updates, noise=noise).sum == pytest.approx([63, 84], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "honest"),
    [
        ({}, 7),
        ({"colluders": 2}, 5),
        ({"threshold": 2 / 3, "colluders": 1}, 4),
        ({"sparse": SparseGraph(corrupt=0.15, dropping=0.15)}, 5),
    ],
)
def test_the_fewest_honest_nodes_add_all_the_noise(tmp_path, options, honest):
    """A colluder's noise is known to the server, so only `honest` shares of a sum may count."""
    parties, zeros = Parties(tmp_path, "abcdefg", **options), np.zeros(40_000, "f4")
    fewest = parties.hub.open_round(0, like=zeros)._graph.min_survivors
    for count in range(fewest, 8):
        updates = dict.fromkeys("abcdefg"[:count], zeros)
        noisy = parties.run(count, updates, noise=Noise(1.5, clip_norm=2)).sum
        assert noisy.var() / count * honest == pytest.approx((1.5 * 2) ** 2, rel=0.05)
        assert abs(noisy.mean()) < 0.15


def test_a_node_refuses_a_request_that_counts_on_more_honest_nodes(tmp_path):
    parties = Parties(tmp_path, "abcde", threshold=0.5)
    request = parties.hub.open_round(1, like=1.0, noise=Noise(1, 1))._request
    changes = request.layout.changes._replace(honest=5)
    layout = Layout(list(request.layout.declared.values()), None, 5, changes)
    with pytest.raises(PeerError, match="among 5 nodes"):
        parties.node("a").join(replace(request, layout=layout).signed_by(parties.identities["hub"]))


def test_every_plan_covers_the_rounding_and_cannot_wrap():
    cases = itertools.product([1, 10**4, 2**34], [2, 1000], [None, 10**5], [1e-3, 1.0, 300.0])
    for values, nodes, rows, multiplier in cases:
        honest, noise = max(nodes // 2, 2), Noise(multiplier, 0.3, rows)
        plan = NoisePlan.of(noise, values=values, nodes=nodes, honest=honest, slack=9)
        assert plan.sensitivity >= 0.3 / plan.step + math.sqrt(values)
        assert plan.sensitivity * plan.step < 0.3 * 1.02
        assert plan.variance(honest) * honest >= (multiplier * plan.sensitivity) ** 2 * (1 - 1e-15)
        assert plan.deviation(honest) >= 4
        room = 2 ** (plan.word_bits - 1) - 1 - nodes * (plan.max_norm / plan.step + 1) - 9
        tail = room / (plan.deviation(honest) * math.sqrt(nodes))
        assert math.log2(2 * values) - tail**2 / 2 / math.log(2) < -60


def test_no_variance_comes_back_negative(tmp_path):
    base = {"bn.running_var": np.full(500, 0.01, "f4"), "bn.running_mean": np.zeros(500, "f4")}
    mean = Parties(tmp_path).run(1, dict.fromkeys("abc", base), base=base, noise=Noise(1, 1)).mean
    assert mean["bn.running_mean"].min() < 0 == mean["bn.running_var"].min()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"noise": Noise(1, 1), "bits": 16}, "leave bits= out"),
        ({"noise": 1.0}, "type Noise"),
        ({"noise": Noise(1e-15, 1)}, "deviation from 4"),
        ({"noise": Noise(1, 1), "aux_like": {"count": 3}}, "integers stay at their base"),
    ],
)
def test_noise_that_cannot_work_is_refused(tmp_path, options, reason):
    with pytest.raises(UsageError, match=reason):
        Parties(tmp_path).hub.open_round(1, like=np.zeros(3), **options)


@pytest.mark.parametrize("arguments", [(0, 1), (1, 0), (math.nan, 1), (1, math.inf), (1, 1, 0)])
def test_noise_checks_its_numbers(arguments):
    with pytest.raises(UsageError):
        Noise(*arguments)
