"""`aggregate --sum`."""

import json
from fractions import Fraction

import numpy as np
import pytest
from cli.rounds import HUB, run_round, set_up, train
from safetensors.numpy import load_file, save_file


def upload_all(secagg, tensors, weights=(1, 1, 1)):
    set_up(secagg)
    for name, own in zip("abd", tensors, strict=True):
        np.savez(name, **own)
    secagg(f"open 1 --like a.npz {HUB} -o r")
    for name, weight in zip("abd", weights, strict=True):
        secagg(f"protect {name}.npz --node {name}.node --request r --weight {weight} -o {name}.m")
    return f"aggregate a.m b.m d.m {HUB} --sum -o sum.npz --json"


def test_counts_add_up_exactly_whatever_their_dtype(secagg):
    deaths = [1, 2, 200], [0, 2, 201], [0, 1, 200]
    tensors = [
        {"deaths": np.array(each, "u1"), "seen": np.array(True), "large": np.array([2**60 + 1])}
        for each in deaths
    ]
    summary = json.loads(secagg(upload_all(secagg, tensors)))
    with np.load("sum.npz") as sums:
        found = {name: total.tolist() for name, total in sums.items()}
    assert found == {"deaths": [1, 5, 601], "seen": 3, "large": [3 * 2**60 + 3]}
    assert summary["integers"] == "exact"


def test_floats_are_weighted_and_within_the_printed_bound(secagg):
    values, weights = np.random.default_rng(0).random((3, 50), "f4"), (120, 80, 7)
    summary = json.loads(secagg(upload_all(secagg, [{"w": each} for each in values], weights)))
    with np.load("sum.npz") as sums:
        for total, column in zip(sums["w"].tolist(), values.T.tolist(), strict=True):
            exact = sum(Fraction(v) * weight for v, weight in zip(column, weights, strict=True))
            assert abs(Fraction(total) - exact) <= summary["error_bound"] < 1e-6


def test_a_sum_beyond_int64_is_refused(secagg):
    command = upload_all(secagg, [{"n": np.array([2**62])}] * 3)
    assert "'n' is too large for int64" in secagg.fails(command)


def test_a_sized_rounds_sum_is_of_the_models_and_not_of_their_changes(secagg):
    set_up(secagg)
    save_file({"w": np.ones(5000, "f4")}, "base.safetensors")
    mean = train("base.safetensors")
    summary, _ = run_round(secagg, 1, "base.safetensors", "sum.safetensors --sum")
    total = load_file("sum.safetensors")["w"]
    assert total == pytest.approx(3 * mean["w"], abs=summary["error_bound"], rel=0)
    assert summary["error_bound"] < 1e-4
