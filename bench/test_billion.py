"""A billion bfloat16 values among three nodes, by the command line, in two sized rounds.

After each, a node applies the round's patch to the base.

A command's own memory is what it holds beside mapped files, which the system can drop at any
time: Linux's RssAnon and RssShmem, read every two milliseconds. It needs 24 GB of disk.
"""

import filecmp
import json
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

from secagg._cli.checkpoints.safetensors_file import Writer

WIDTH = 2048
# As in a language model of that size: one large embedding, then layers.
SHAPES = {"embedding": (65536, WIDTH)} | {f"layer{n}": (8192, WIDTH) for n in range(52)}
VALUES = sum(rows * WIDTH for rows, _ in SHAPES.values())
NODES = ("a", "b", "c")
HUB = "--session run.session --identity hub.key --collector round.collector"


@pytest.fixture
def folder(tmp_path):
    if not Path("/proc/self/status").exists() or shutil.disk_usage(tmp_path).free < 25e9:
        pytest.skip("needs Linux and 24 GB of disk")
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_model(path, rows):
    """Every tensor repeats the same rows, which keeps the making cheap."""
    with path.open("wb") as file:
        writer = Writer(file, {name: ("bfloat16", shape) for name, shape in SHAPES.items()}, {})
        for name, shape in SHAPES.items():
            writer.add(name, np.tile(rows, (shape[0] // len(rows), 1)))


def run(folder, line):
    """Return the command's output, its peak of own memory in MB, and its seconds."""
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "secagg", *line.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.002)
        output = process.stdout.read()
    assert process.returncode == 0, line
    return output, peak * 1024e-6, time.perf_counter() - start


def test_a_billion_values(folder, report):
    random = np.random.default_rng(0)
    base = random.normal(0, 0.02, (64, WIDTH)).astype(ml_dtypes.bfloat16)
    models = [(base + random.normal(0, 1e-3, base.shape)).astype(base.dtype) for _ in NODES]
    for name, rows in zip(("base", *NODES), (base, *models), strict=True):
        write_model(folder / f"{name}.safetensors", rows)
    for name in (*NODES, "hub"):
        run(folder, f"identity {name} -o {name}.key")
    run(folder, "session a.pub b.pub c.pub --aggregator hub.pub -o run.session")
    peaks, seconds = defaultdict(float), {}

    def measure(party, line):
        output, peak, seconds[line.split()[0]] = run(folder, f"{line} --force")
        peaks[party] = max(peaks[party], peak)
        return output

    def each_node(line):
        for name in NODES:
            own = f"--node {name}.node --base base.safetensors -o {name}.message"
            measure("node", f"{line.format(name=name)} {own}")

    for name in NODES:
        run(folder, f"node --session run.session --identity {name}.key -o {name}.node")
    messages = " ".join(f"{name}.message" for name in NODES)
    for number, scales in ((1, ""), (2, "--scales mean.safetensors.scales")):
        sized = f"--base base.safetensors --bits 16 --format-version 3 {scales}"
        measure("hub", f"open {number} {sized} {HUB} -o request")
        each_node("protect {name}.safetensors --request request")
        if not scales:
            measure("hub", f"follow-up {messages} {HUB} -o asks")
            each_node("answer asks/{name}.ask --checkpoint {name}.safetensors")
        summary = json.loads(
            measure("hub", f"aggregate {messages} {HUB} -o mean.safetensors --patch patch --json")
        )
        with safe_open(folder / "mean.safetensors", "np") as file:
            mean = file.get_tensor("layer51")[-64:].astype(float)
        exact = np.mean([model.astype(float) for model in models], axis=0)
        assert np.abs(mean - exact).max() <= summary["error_bound"] < 1e-3
        measure("patch", "apply-patch patch --base base.safetensors -o patched.safetensors")
        assert filecmp.cmp(folder / "mean.safetensors", folder / "patched.safetensors", False)
        for name in ("patch", "patched.safetensors"):
            (folder / name).unlink()

    label = f"{VALUES / 1e9:.2f} billion bfloat16 values by the CLI"
    report(f"{label}: a node's own memory", peaks["node"], "MB", at_most=512)
    report(
        f"{label}: the aggregator's, less the sum", peaks["hub"] - 2e-6 * VALUES, "MB", at_most=512
    )
    report(f"{label}: apply-patch's own memory", peaks["patch"], "MB", at_most=512)
    report(f"{label}: patch", summary["patch_bytes"] / VALUES, "bytes/value")
    report(f"{label}: upload", summary["upload_bytes"] / VALUES, "bytes/value")
    for command in ("open", "protect", "aggregate", "apply-patch"):
        report(f"{label}: {command}, with its disk", seconds[command], "s")
