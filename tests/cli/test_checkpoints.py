import argparse
import collections
import datetime
import json
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch


def state(value, dtype=torch.float32):
    return {
        "file": torch.tensor([[value, 2 * value, 0], [0, 0, 0]], dtype=dtype).T,
        "bn.count": torch.tensor(1000 * value),
        "empty": torch.zeros(0, 3),
    }


def save(tensors, path):
    if path.endswith(".npz"):
        with open(path, "wb") as file:
            np.savez(file, **{name: t.numpy() for name, t in tensors.items()})
    elif path.endswith(".pt"):
        torch.save(tensors, path)
    else:
        safetensors.torch.save_file({n: t.contiguous() for n, t in tensors.items()}, path)


def load(path):
    if path.endswith(".npz"):
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return torch.load(path) if path.endswith(".pt") else safetensors.torch.load_file(path)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_formats_mix(secagg, suffix):
    save(state(1), "a.safetensors")
    save(state(2), "b.pt")
    np.savez("c", **{"bn.count": np.array(6000, ">i8"), "empty": np.zeros((0, 3), "f4")})
    with np.load("c.npz") as arrays:
        named = {f"module.{name}": array for name, array in arrays.items()}
    np.savez("c", **named, **{"module.file": state(6)["file"].numpy()})
    secagg(f"simulate a.safetensors b.pt c.npz --weights 2 0 3 -o mean{suffix}")
    torch.testing.assert_close(load(f"mean{suffix}"), state(4), rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_comes_back_in_the_first_files_format(secagg, suffix, dtype):
    save(state(1, dtype), f"a{suffix}")
    save(state(3, dtype), f"b{suffix}")
    secagg(f"simulate a{suffix} b{suffix}")
    torch.testing.assert_close(load(f"mean{suffix}"), state(2, dtype), rtol=0, atol=0)


def test_bfloat16_needs_no_torch(secagg):
    save(state(1, torch.bfloat16), "a.safetensors")
    script = "import sys, secagg._cli as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "simulate", *["a.safetensors"] * 2], check=True)
    torch.testing.assert_close(load("mean.safetensors"), state(1, torch.bfloat16))


def test_wrapped_and_prefixed_state_dicts(secagg):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"epoch": 3, "loss": torch.tensor(0.5), "optimizer": optimizer.state_dict()}
    torch.save({"net": state(1), **extras}, "a.pt")
    torch.save({"state_dict": {f"module.{n}": t for n, t in state(2).items()}}, "b.ckpt")
    torch.save(state(6), "c.bin", _use_new_zipfile_serialization=False)
    secagg("simulate a.pt b.ckpt c.bin --weights 1,1,1")
    torch.testing.assert_close(load("mean.pt"), state(3))


@pytest.mark.parametrize("beside", [state(9), torch.ones(3)])
def test_a_choice_of_state_dicts_takes_a_key(secagg, beside):
    torch.save({"other": beside, "ema": state(1)}, "a.pt")
    torch.save(state(3), "b.pt")
    assert "--key" in secagg.fails("simulate a.pt b.pt")
    assert "'ema'" in secagg.fails("simulate a.pt b.pt --key absent")
    secagg("simulate a.pt b.pt --key ema")
    torch.testing.assert_close(load("mean.pt"), state(2))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_no_file_runs_code(secagg):
    torch.save({"w": Trap()}, "a.pt")
    np.savez("a", w=np.array([Trap()]))
    assert "could run code" in secagg.fails("simulate a.pt a.pt")
    assert "a.npz" in secagg.fails("simulate a.npz a.npz")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("path", ["a.safetensors", "a.npz", "a.pt"])
def test_absent_and_cut_files_are_named(secagg, path):
    assert f"{path}: No such file" in secagg.fails(f"simulate {path} {path}")
    save({"w": torch.ones(100)}, path)
    whole = Path(path).read_bytes()
    for size in (0, 5, 40, len(whole) - 30):
        Path(path).write_bytes(whole[:size])
        assert path in secagg.fails(f"simulate {path} {path}")


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"w": torch.ones(3)}, "", "b.pt"),
        ({"v": torch.ones(2)}, "", "b.pt"),
        ({"w": torch.tensor([1, torch.nan], dtype=torch.bfloat16)}, "", "'w'"),
        ({"w": torch.ones(2), "epoch": 3}, "", "'epoch' is not a tensor"),
        ({}, "", "b.pt holds no tensors"),
        ([torch.ones(2)], "", "not a state dict"),
        (None, "--weights 1 2 3", "need 2 weights"),
        (None, "--weights 0.5 nan", "not a number"),
        (None, "--weights 0 0", "weight"),
        (None, "--clip big", "--clip takes"),
        (None, "-o mean.txt", "end it in"),
        (None, "-o mean.npz", "bfloat16"),
    ],
)
def test_bad_input_writes_nothing(secagg, second, options, message):
    first = {"w": torch.ones(2, dtype=torch.bfloat16)}
    torch.save(first, "a.pt")
    torch.save(first if second is None else second, "b.pt")
    assert message in secagg.fails(f"simulate a.pt b.pt {options}")
    assert sorted(os.listdir()) == ["a.pt", "b.pt"]


def test_fractional_weights(secagg):
    for value in (1, 2, 3):
        np.savez(str(value), w=np.full(2, float(value)))
    summary = json.loads(secagg("simulate 1.npz 2.npz 3.npz --weights 0.5 3e-1 1/5 --json"))
    assert (summary["total_weight"], load("mean.npz")["w"].tolist()) == (1, [1.7, 1.7])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_printed_bound_covers_the_cast(secagg, dtype):
    updates = [torch.rand(5000).to(dtype) for _ in range(3)]
    for number, update in enumerate(updates):
        save({"w": update}, f"{number}.pt")
    bound = json.loads(secagg("simulate 0.pt 1.pt 2.pt --json"))["error_bound"]
    error = (load("mean.pt")["w"].double() * 3 - sum(map(torch.Tensor.double, updates))).abs() / 3
    assert error.max() <= bound <= max(2 * error.max(), 1e-15)


class Settings(dict):
    pass


class History(list):
    pass


class ScoreTensor(torch.Tensor):
    pass


class Caller:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("zipped", [True, False])
def test_what_trainers_keep_beside_the_weights_is_passed_over_unrun(secagg, zipped):
    settings = Settings(rate=0.1, folder=Path("runs"), steps=range(3))
    settings.note = "attribute"
    beside = {
        "best_dice": np.mean([0.7, 0.8]),
        "logging": {"losses": [np.float32(1)], "matrix": np.eye(2), "past": History([1, 2])},
        "args": argparse.Namespace(settings=settings, day=datetime.date(2024, 1, 1)),
        "counts": collections.defaultdict(int, seen=1),
        "score": torch.tensor(0.5).as_subclass(ScoreTensor),
        "rng": (random.getstate(), np.random.get_state()),
        "hook": Caller(),
    }
    for value in (1, 3):
        content = {"network_weights": state(value), **beside}
        torch.save(content, f"{value}.pt", _use_new_zipfile_serialization=zipped)
    allowed = [Settings, History, argparse.Namespace, datetime.date, np.dtype]  # as libraries do
    with torch.serialization.safe_globals(allowed):
        secagg("simulate 1.pt 3.pt")
        assert set(allowed) <= set(torch.serialization.get_safe_globals())
    torch.testing.assert_close(load("mean.pt"), state(2))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_is_found_in_a_subclass_of_dict_and_may_be_one(secagg, zipped):
    weights = Settings(w=torch.ones(2).as_subclass(ScoreTensor))
    content = collections.defaultdict(list, model=weights, past=History([Settings(a=1), Caller()]))
    torch.save(content, "a.pt", _use_new_zipfile_serialization=zipped)
    secagg("simulate a.pt a.pt")
    assert load("mean.pt")["w"].tolist() == [1, 1]
    assert not Path("sprung").exists()


class Noisy:
    def __setstate__(self, state):
        Path("sprung").touch()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_class_that_another_library_has_allowed_is_not_run(secagg, zipped):
    noisy = Noisy()
    noisy.level = 1
    torch.save({"model": state(1), "x": noisy}, "a.pt", _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([Noisy]):
        secagg("simulate a.pt a.pt")
    assert not Path("sprung").exists()


def test_pickles_that_torch_cannot_read_as_weights_are_refused(secagg):
    Path("plain.pt").write_bytes(pickle.dumps({"w": Caller()}))
    torch.save({"w": Trap()}, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(state(1), "newer.pt", pickle_protocol=4)
    for path in ("plain.pt", "old.pt", "newer.pt"):
        assert "could run code" in secagg.fails(f"simulate {path} {path}")
    assert not Path("sprung").exists()


def test_a_whole_model_is_refused_and_not_mistaken_for_what_lies_beside_it(secagg):
    torch.save(torch.nn.Linear(1, 1), "a.pt")
    assert "state_dict()" in secagg.fails("simulate a.pt a.pt")
    torch.save({"model": torch.nn.Linear(1, 1), "criterion": state(1)}, "a.pt")
    assert "--key" in secagg.fails("simulate a.pt a.pt")


def test_wrappers_inside_names_and_nested_state_dicts(secagg):
    names = ["enc.w", "enc._orig_mod.w", "_module.enc._checkpoint_wrapped_module.w"]
    for number, name in enumerate(names):
        weights = {name: torch.tensor([float(number)])}
        torch.save({"state": {"model": weights | {"enc._extra_state": {}}}}, f"{number}.pt")
    secagg("simulate 0.pt 1.pt 2.pt")
    assert load("mean.pt") == {"enc.w": 1}
    assert "'enc._extra_state' in 0.pt is no tensor" in secagg.err


def tied_model(value=0.0):
    model = torch.nn.Sequential(*(torch.nn.Linear(20, 20, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, value)
    return model


@pytest.mark.parametrize(
    "order", ["a.safetensors b.pt c.safetensors", "b.pt c.safetensors a.safetensors"]
)
def test_tied_weights_in_any_form_load_back(secagg, order):
    safetensors.torch.save_model(tied_model(1), "a.safetensors")
    torch.save(tied_model(2).state_dict(), "b.pt")
    save({"1.weight": tied_model(6)[1].weight.detach()}, "c.safetensors")
    secagg(f"simulate {order} -o mean.safetensors")
    safetensors.torch.load_model(model := tied_model(), "mean.safetensors")
    assert (model[1].weight == 3).all()
    for out in ("mean.pt", "mean.npz"):
        secagg(f"simulate {order} -o {out}")
        (model := tied_model()).load_state_dict(load(out))
        assert (model[1].weight == 3).all()


@pytest.mark.parametrize("first", ["a.safetensors", "a.pt"])
def test_weights_that_a_node_trained_apart_stay_apart(secagg, first):
    safetensors.torch.save_model(tied_model(1), "a.safetensors")
    torch.save(tied_model(1).state_dict(), "a.pt")
    save({"0.weight": torch.full((20, 20), 3.0), "1.weight": torch.full((20, 20), 5.0)}, "b.npz")
    secagg(f"simulate {first} b.npz -o mean.safetensors")
    assert [tensor.unique().item() for tensor in load("mean.safetensors").values()] == [2, 3]


def test_npz_names_are_never_mixed_up(secagg):
    np.savez("a", **{"w": np.array([1.0]), "w.npy": np.array([2.0])})
    secagg("simulate a.npz a.npz -o mean.pt")
    assert load("mean.pt") == {"w": 1, "w.npy": 2}
    assert "confuses" in secagg.fails("simulate a.npz a.npz")


@pytest.mark.parametrize("path", ["a.safetensors", "a.pt"])
def test_float8_is_shown_and_refused_in_our_words(secagg, path):
    save({"w": torch.ones(2).to(torch.float8_e4m3fn)}, path)
    assert "float8_e4m3fn" in secagg(f"inspect {path}")
    assert "'w' has dtype float8_e4m3fn; convert" in secagg.fails(f"simulate {path} {path}")


def test_sizes_are_checked_before_memory_is_taken(secagg, monkeypatch):
    np.savez_compressed("packed", w=np.zeros(10**7, "f4"))
    safetensors.numpy.save_file({"w": np.zeros(10**7, "f4")}, "plain.safetensors")
    with zipfile.ZipFile("liar.npz", "w") as archive, archive.open("w.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
        np.lib.format.write_array_header_1_0(member, header)
    monkeypatch.setattr("secagg._base.system.system.memory_bytes", lambda: 10**6)
    tracemalloc.start()
    try:
        for path in ("packed.npz", "plain.safetensors"):
            assert "values: 10000000" in secagg(f"inspect {path}")
        assert "more than this machine's memory" in secagg.fails("simulate packed.npz packed.npz")
        assert "damaged" in secagg.fails("simulate liar.npz liar.npz")
        assert tracemalloc.get_traced_memory()[1] < 4 * 10**6
    finally:
        tracemalloc.stop()
