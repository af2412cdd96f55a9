"""Formats 2 and 3, mixed precision, and the notes on a round that may not be what is needed."""

import copy
import json
import re
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from cli.rounds import HUB, run_round, set_up, train
from safetensors.numpy import load_file, save_file

from secagg._cli import tools

BASE = "base.safetensors"
SIMULATE = "simulate a.safetensors b.safetensors d.safetensors -o simulated.safetensors"


def note(secagg, words):
    """The last command's one note with those words. No note may speak of Python's names."""
    lines = secagg.err.splitlines()
    assert all(line.startswith("secagg: note: ") for line in lines)
    assert not re.search(r"\w=|result\b|error_bounds", secagg.err)
    (line,) = (line for line in lines if words in line)
    return line


@pytest.fixture
def outputs_of(secagg):
    """Writes a BatchNorm model and three that were trained from it, in which channels die.

    Returns a function that gives how far a checkpoint's outputs are from plain averaging's.
    """
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 300, bias=False), torch.nn.BatchNorm1d(300))
    model[0].weight.data[:40] = 0
    model[0].weight.data[40:80] *= 1e-2
    model[0].requires_grad_(False)
    safetensors.torch.save_file(model.state_dict(), BASE)
    states = []
    for name in "abd":
        own = copy.deepcopy(model)
        optimizer = torch.optim.SGD(own[1].parameters(), 0.1)
        own[1].momentum = None
        for _ in range(3):
            optimizer.zero_grad()
            (own(torch.randn(64, 8) * 10 + 1) - 1).square().mean().backward()
            optimizer.step()
        states.append(own.state_dict())
        safetensors.torch.save_file(states[-1], f"{name}.safetensors")
    inputs = torch.randn(64, 8) * 10 + 1

    def outputs(state):
        model.load_state_dict(state)
        return model.eval()(inputs).detach()

    plain = outputs({name: sum(state[name] for state in states) / 3 for name in states[0]})

    def distance(path):
        state = safetensors.torch.load_file(path)
        assert state["1.running_var"].min() >= 0
        return float((outputs(state) - plain).abs().max() / plain.abs().max())

    return distance


@pytest.mark.parametrize("version", [2, 3])
def test_a_batch_norm_model(secagg, outputs_of, version):
    set_up(secagg)
    options = f"--bits 16 --format-version {version}"
    run_round(secagg, 1, BASE, "mean.safetensors --patch p", options)
    secagg(f"apply-patch p --base {BASE} -o ours.safetensors")
    distance = outputs_of("ours.safetensors")
    assert distance == outputs_of("mean.safetensors")
    assert distance < 0.01 if version == 3 else 0.01 < distance < np.inf


def test_simulate_uses_format_3(secagg, outputs_of):
    secagg(f"{SIMULATE} --base {BASE} --bits 16")
    assert secagg.err == ""
    assert outputs_of("simulated.safetensors") < 0.01


def test_open_keeps_to_format_2_and_says_what_that_rounds(secagg, outputs_of):
    set_up(secagg)
    line = f"open 1 --base {BASE} --bits 16 {HUB} -o r --force"
    secagg(line)
    assert "--format-version 3" in note(secagg, "'1.running_var'")
    assert json.loads(secagg("inspect r --json"))["format_version"] == 2
    secagg(f"{line} --format-version 3")
    assert secagg.err == ""
    assert json.loads(secagg("inspect r --json"))["format_version"] == 3


def two_rounds(secagg, first, second, options):
    """The changes have those sizes. Returns the follow-ups of the second round."""
    set_up(secagg)
    save_file({"w": np.zeros(5000, "f4")}, BASE)
    train(BASE, first)
    run_round(secagg, 1, BASE, "1.safetensors", options)
    train("1.safetensors", second)
    return run_round(secagg, 2, "1.safetensors", "2.safetensors --patch p", options)[1]


def test_stale_scales_are_noted_in_format_2(secagg):
    assert two_rounds(secagg, 100, 1e-3, "--bits 16") == 0
    assert "--scales; with --format-version 3" in note(secagg, "far too large")


def test_stale_scales_are_summed_again_in_format_3(secagg):
    assert two_rounds(secagg, 100, 1e-3, "--bits 16 --format-version 3") == 1
    assert secagg.err == ""


def test_a_jump_is_noted(secagg):
    two_rounds(secagg, 1e-3, 1, "--bits 16")
    assert "round 2" in note(secagg, "changes of 'w'")


def test_float32_checkpoints_against_a_16_bit_base(secagg):
    set_up(secagg)
    start = np.linspace(1, 2, 5000).astype(ml_dtypes.bfloat16)
    save_file({"w": start}, BASE)

    def move(by):
        for share, name in enumerate("abd"):
            save_file({"w": start.astype("f4") + np.float32(by * share)}, f"{name}.safetensors")

    move(0.25)
    summary, _ = run_round(secagg, 1, BASE, "1.safetensors --patch p")
    assert secagg.err == ""
    secagg(f"apply-patch p --base {BASE} -o ours.safetensors")
    mean = load_file("ours.safetensors")["w"]
    assert mean.dtype == start.dtype
    assert np.abs(mean.astype(float) - start.astype(float) - 0.25).max() <= summary["error_bound"]

    move(1e-4)
    run_round(secagg, 2, BASE, "2.safetensors")
    assert note(secagg, "erases most of the mean change").endswith("the model in float32")
    secagg(f"{SIMULATE} --base {BASE} --bits 16")
    note(secagg, "erases most of the mean change")


def test_an_exact_sum_of_16_bit_floats_is_noted(secagg):
    set_up(secagg)
    save_file({"w": np.ones(300, "f2")}, BASE)
    train(BASE)
    for line in (f"open 1 --like {BASE} {HUB} -o r", SIMULATE):
        secagg(line)
        assert "--bits 16" in note(secagg, "can be split")


def test_a_note_is_said_once_though_tied_weights_are_decoded_twice(secagg):
    set_up(secagg)
    for name in ("base", *"abd"):
        shared = torch.full((300,), 0.0 if name == "base" else 1e-3)
        torch.save({"w": shared, "tied": shared}, f"{name}.pt")
    with open("base.pt.scales", "w") as file:
        json.dump({"of_changes": True, "scales": {"w": 1e-6}}, file)
    run_round(secagg, 1, "base.pt", "mean.pt --patch p", suffix=".pt")
    note(secagg, "times as large")


def test_a_checkpoint_of_other_tensors_is_explained_in_flags(secagg):
    np.savez("a", w=np.ones(2), buffer=np.ones(2))
    np.savez("b", w=np.ones(2))
    set_up(secagg)
    secagg(f"open 1 --like a.npz {HUB} -o r")
    error = secagg.fails("protect b.npz --node b.node --request r -o b.m")
    assert "lacks 'buffer'; compare it with the round's --base or --like" in error


def test_warnings_of_other_code_are_left_to_python(secagg, monkeypatch):
    monkeypatch.setattr(tools, "thread_count", lambda: warnings.warn("x", RuntimeWarning, 1))
    with pytest.warns(RuntimeWarning, match="x"):
        secagg("info")
    assert secagg.err == ""
