"""Rounds with --bits: second sums, scales that pass on by themselves, and bounded memory."""

import errno
import json
import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from cli.rounds import HUB, answer, run_round, set_up, train, upload
from safetensors.numpy import load_file, save_file

from secagg import Aggregator, Identity, Node, Session

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("policy", "options", "asks", "size"),
    [
        ("", "--bits 16", 0, 2),
        ("--threshold 2/3", "--bits 8", 2, 1),
        ("--scheme lattice", "", 0, 8),
    ],
)
def test_only_the_first_round_needs_a_second_sum(secagg, policy, options, asks, size):
    set_up(secagg, policy)
    save_file(
        {"w": RANDOM.normal(0, 1, 50_000).astype("f4"), "b": np.ones(3, "f4")}, "0.safetensors"
    )
    for number in (1, 2):
        base, out = f"{number - 1}.safetensors", f"{number}.safetensors"
        wanted = train(base)
        summary, follow_ups = run_round(secagg, number, base, out, options)
        assert follow_ups == asks + (number == 1)
        assert summary["upload_bytes"] < 50_000 * size * 1.1
        for name, mean in load_file(out).items():
            assert np.abs(mean - wanted[name]).max() <= summary["error_bound"] < 3e-3


def test_a_frozen_tensor_does_not_widen_the_printed_bound(secagg):
    frozen = {"frozen": np.full(300, 1000, "f2")}
    for name, value in (("base", 0), ("a", 1), ("b", 2)):
        save_file(frozen | {"w": np.full(300, value, "f2")}, name)
    # The dither of w costs about 0.004. A cast of the frozen values would cost 0.25.
    assert json.loads(secagg("simulate a b --base base --bits 16 --json"))["error_bound"] < 1e-2


def test_a_node_that_vanishes_before_a_second_sum(secagg):
    set_up(secagg)
    save_file({"w": np.ones(300, "f4"), "b": np.ones(3, "f4")}, "base.safetensors")
    wanted = train("base.safetensors")
    upload(secagg, 1, "base.safetensors")
    assert "waits for 'd'" in secagg.fails(f"follow-up a.m b.m {HUB} -o asks")
    assert "second sum" in secagg(f"follow-up a.m b.m d.m {HUB} -o asks")
    assert "--checkpoint" in secagg.fails("answer asks/a.ask --node a.node -o x")
    assert "not those" in secagg.fails(
        answer("a", "base.safetensors") + " --checkpoint b.safetensors"
    )
    for name in "ab":
        secagg(answer(name, "base.safetensors"))
    line = f"aggregate a.m b.m {HUB} -o mean.safetensors --json"
    assert "'d'" in secagg.fails(line)
    assert json.loads(secagg(f"{line} --partial"))["skipped"] == ["w"]
    assert (load_file("mean.safetensors")["w"] == 1).all()
    np.testing.assert_allclose(load_file("mean.safetensors")["b"], wanted["b"], rtol=1e-7)

    secagg(answer("d", "base.safetensors"))
    os.rename("base.safetensors", "moved")
    late = f"aggregate a.m b.m d.m {HUB} -o mean.safetensors --force"
    assert "base.safetensors" in secagg.fails(late)
    assert "not the base" in secagg.fails(f"{late} --base a.safetensors")
    secagg(f"{late} --base moved")
    np.testing.assert_allclose(load_file("mean.safetensors")["w"], wanted["w"], atol=1e-5)


def test_a_full_disk_does_not_spend_a_second_sum(secagg, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    set_up(secagg)
    save_file({"w": np.ones(300, "f4")}, "base.safetensors")
    train("base.safetensors")
    upload(secagg, 1, "base.safetensors")
    secagg(f"follow-up a.m b.m d.m {HUB} -o asks")
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", no_room, raising=False)
        assert "No space left" in secagg.fails(answer("a", "base.safetensors"))
    secagg(answer("a", "base.safetensors"))


@pytest.mark.parametrize("base", ["base.pt", "model"])
def test_tied_weights_travel_once_and_a_folder_comes_back(secagg, base):
    model = torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    start = model[0].weight.detach().clone()
    os.mkdir("model")
    Path("model/config.json").write_text("{}")
    safetensors.torch.save_model(model, "model/model.safetensors")
    torch.save(model.state_dict(), "base.pt")
    for name in "abd":
        model[0].weight.data += 1
        if name == "a":
            safetensors.torch.save_model(model, f"{name}.any")
        else:
            torch.save(model.state_dict(), f"{name}.any")
    set_up(secagg)
    assert run_round(secagg, 1, base, "mean/", suffix=".any")[0]["upload_bytes"] < 22_000
    assert Path("mean/config.json").exists() == (base == "model")
    safetensors.torch.load_model(model, "mean/model.safetensors")
    torch.testing.assert_close(model[1].weight, start + 2, rtol=0, atol=1e-3)


def test_no_command_holds_the_model(secagg):
    """Beyond the sum, which is as large as the model here."""
    size = 2**26
    model = {str(n): np.full(2**19, n, ml_dtypes.bfloat16) for n in range(size // 2**20)}
    save_file(model, "base.safetensors")
    save_file(
        {name: values + values.dtype.type(1) for name, values in model.items()}, "a.safetensors"
    )
    for name in "bd":
        os.link("a.safetensors", f"{name}.safetensors")
    set_up(secagg)
    tracemalloc.start()
    try:
        upload(secagg, 1, "base.safetensors")
        secagg(f"follow-up a.m b.m d.m {HUB} -o asks")
        for name in "abd":
            secagg(answer(name, "base.safetensors"))
        assert tracemalloc.get_traced_memory()[1] < size / 2
        secagg(f"aggregate a.m b.m d.m {HUB} -o mean.safetensors")
        assert tracemalloc.get_traced_memory()[1] < size * 1.5
    finally:
        tracemalloc.stop()
    assert (load_file("mean.safetensors")["9"] == 10).all()


def test_simulate_takes_bits_a_base_and_noise(secagg):
    save_file({"w": np.ones(20_000, "f4")}, "base.safetensors")
    train("base.safetensors")
    line = "simulate a.safetensors b.safetensors d.safetensors --json --base"
    first = json.loads(secagg(f"{line} base.safetensors --bits 16 -o 1.safetensors"))
    wanted = train("1.safetensors")
    second = json.loads(secagg(f"{line} 1.safetensors --bits 16 -o 2.safetensors"))
    assert second["upload_bytes"] < first["upload_bytes"] < 42_000
    assert np.abs(load_file("2.safetensors")["w"] - wanted["w"]).max() <= second["error_bound"]
    secagg(f"{line} base.safetensors --noise 30 --clip-norm 0.1 -o 2.safetensors --force")
    assert load_file("2.safetensors")["w"].std() == pytest.approx(1, rel=0.05)
    assert not Path("2.safetensors.scales").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--base a.npz", "bits"),
        ("--bits 12", "invalid choice"),
        ("--scheme lomm", "invalid choice"),
        ("--bits 16 --scales a.npz", "holds no scales"),
        ("--noise 1", "--clip-norm"),
        ("--epsilon 1 --clip-norm 1", "--rounds"),
        ("--epsilon 1 --rounds 2 --noise 1 --clip-norm 1", "not both"),
    ],
)
def test_options_that_do_not_fit_together(secagg, options, message):
    np.savez("a", w=np.ones(2))
    assert message in secagg.fails(f"simulate a.npz a.npz {options}")


def test_an_error_names_flags_and_not_pythons_arguments(secagg):
    set_up(secagg)
    np.savez("a", w=np.ones(2))
    error = secagg.fails(f"open 1 --base a.npz {HUB} -o r")
    assert "--base belongs to a sized round; also pass --bits 16" in error


def test_a_round_opened_in_python_with_aux_vars_writes_only_its_mean(secagg):
    set_up(secagg)
    hub, values = Aggregator(Session.load("s"), Identity.load("hub.key")), {"w": torch.ones(2)}
    collector = hub.open_round(1, like=values, aux_like={"loss": 0.0})
    for name in "abd":
        joined = Node.open(f"{name}.node").join(collector.request)
        collector.add(joined.protect(values, aux={"loss": 1.0}))
    collector.save("c")
    secagg(f"aggregate {HUB} -o mean.safetensors")
    np.testing.assert_equal(load_file("mean.safetensors"), {"w": [1, 1]})
