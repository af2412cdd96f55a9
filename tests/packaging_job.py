"""The main job, as packaging.sh runs it in each new environment: `packaging_job.py numpy|torch`."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

import secagg

WEIGHTS = [1, 2, 5]
VALUES = [8.0, 4.0, 16.0]
MEAN = 12.0


def command(*arguments):
    script = Path(sys.prefix, "bin", "secagg")
    return subprocess.run([script, *map(str, arguments)], capture_output=True, text=True)


def average_files(names):
    done = command("simulate", *names, "--weights", *WEIGHTS)
    assert done.returncode == 0, done.stderr


def with_numpy():
    assert importlib.util.find_spec("torch") is None
    for scheme in ("lom", "jl"):
        updates = [{"w": np.full(5000, value, np.float32)} for value in VALUES]
        assert (secagg.simulate(updates, WEIGHTS, scheme=scheme).mean["w"] == MEAN).all()

    names = [f"{value}.safetensors" for value in VALUES]
    for name, value in zip(names, VALUES, strict=True):
        save_file({"w": np.full(3, value, ml_dtypes.bfloat16)}, name)
    average_files(names)
    mean = load_file("mean.safetensors")["w"]
    assert (mean.dtype, mean.tolist()) == (ml_dtypes.bfloat16, [MEAN] * 3)

    Path("a.csv").write_text("site,x,y\na,1,0\nb,2,1\nc,3,0\n")
    train = ["train", "a.csv", "--site", "site", "--label", "y"]
    for needs_extra in (["simulate", *names, "-o", "mean.pt"], train):
        (line,) = command(*needs_extra).stderr.splitlines()
        assert "pip install" in line, line


def with_torch():
    assert "torch" not in sys.modules
    import torch

    models = [torch.nn.Linear(100, 50) for _ in VALUES]
    for model, value in zip(models, VALUES, strict=True):
        torch.nn.init.constant_(model.weight, value)
        torch.save(model.state_dict(), f"{value}.pt")
    for scheme in ("lom", "jl"):
        result = secagg.simulate([m.state_dict() for m in models], WEIGHTS, scheme=scheme)
        assert torch.equal(result.mean["weight"], torch.full((50, 100), MEAN))

    average_files(f"{value}.pt" for value in VALUES)
    models[0].load_state_dict(torch.load("mean.pt"))
    assert (models[0].weight == MEAN).all()


if __name__ == "__main__":
    package = Path(secagg.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    assert (package / "py.typed").is_file()
    assert secagg.__version__ in command("info").stdout
    {"numpy": with_numpy, "torch": with_torch}[sys.argv[1]]()
