"""The main job, as packaging.sh runs it in each new environment: `packaging_job.py JOB`."""

import importlib.util
import re
import subprocess
import sys
from importlib import import_module, metadata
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
    for scheme in ("lom", "jl", "lattice"):
        updates = [{"w": np.full(5000, value, np.float32)} for value in VALUES]
        assert (secagg.simulate(updates, WEIGHTS, scheme=scheme).mean["w"] == MEAN).all()

    names = [f"{value}.safetensors" for value in VALUES]
    for name, value in zip(names, VALUES, strict=True):
        save_file({"w": np.full(3, value, ml_dtypes.bfloat16)}, name)
    average_files(names)
    mean = load_file("mean.safetensors")["w"]
    assert (mean.dtype, mean.tolist()) == (ml_dtypes.bfloat16, [MEAN] * 3)

    Path("a.csv").write_text("site,x,y\n" + "a,1,0\nb,2,1\nc,3,0\n" * 6)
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


def with_federation():
    with_torch()
    import torch
    from safetensors.torch import load, save

    from secagg.training import TensorBoardReceiver

    half = torch.ones(3, dtype=torch.bfloat16)
    assert torch.equal(load(save({"w": half}))["w"], half)
    TensorBoardReceiver("board")
    import_module("torch.utils.tensorboard")

    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["site", "x", "y"])
    for row in range(180):
        book.active.append(["abc"[row % 3], row % 20 / 7, int(row % 20 > 9)])
    book.save("rows.xlsx")
    done = command("train", "rows.xlsx", "--site", "site", "--label", "y", "--rounds", 2)
    assert done.returncode == 0, done.stderr


def with_stats():
    assert importlib.util.find_spec("torch") is None
    example = Path(__file__).parents[1] / "examples" / "statistics"
    subprocess.run([sys.executable, example / "make_data.py"], check=True, capture_output=True)
    done = command("run", example / "study.toml", *sorted(Path().glob("*.csv")), "--out", "run")
    assert done.returncode == 0, done.stderr
    assert "Hazard ratio" in Path("run/report.html").read_text("utf-8")


def with_bundled_libraries():
    maps = Path("/proc/self/maps").read_text().splitlines()
    for library in ("libcrypto", "libgmp"):
        assert any(f"secagg.libs/{library}" in line for line in maps), library
    module = import_module("secagg._libsecagg").__file__
    needed = subprocess.run(["ldd", module], capture_output=True, text=True, check=True).stdout
    assert not re.search(r"lib(crypto|gmp)\.so", needed), needed
    licences = {file.name: file for file in metadata.files("secagg") if "licenses" in file.parts}
    assert "LESSER GENERAL PUBLIC LICENSE" in licences["GMP.txt"].read_text()
    assert "Apache License" in licences["OpenSSL.txt"].read_text()


JOBS = {
    "numpy": with_numpy,
    "stats": with_stats,
    "torch": with_torch,
    "federation": with_federation,
    "bundled": with_bundled_libraries,
}

if __name__ == "__main__":
    package = Path(secagg.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    assert (package / "py.typed").is_file()
    assert secagg.__version__ in command("info").stdout
    JOBS[sys.argv[1]]()
