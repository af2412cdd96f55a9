import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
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
        (None, "--weights 0.5 0.5", "whole number"),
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
