"""Rounds among the nodes a, b and d, by the command line."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

HUB = "--session s --identity hub.key --collector c"
RANDOM = np.random.default_rng(0)


def set_up(secagg, policy=""):
    for name in ("a", "b", "d", "hub"):
        secagg(f"identity {name} -o {name}.key")
    secagg(f"session a.pub b.pub d.pub --aggregator hub.pub {policy} -o s")
    for name in "abd":
        secagg(f"node --session s --identity {name}.key -o {name}.node")


def train(base, size=1e-2):
    """Write each node's checkpoint, and return their exact mean."""
    start = load_file(base)
    models = [
        {n: (v + RANDOM.normal(0, size, v.shape)).astype(v.dtype) for n, v in start.items()}
        for _ in "abd"
    ]
    for name, model in zip("abd", models, strict=True):
        save_file(model, f"{name}.safetensors")
    return {n: sum(model[n].astype(float) for model in models) / 3 for n in start}


def upload(secagg, number, base, options="--bits 16", suffix=".safetensors"):
    secagg(f"open {number} --base {base} {options} {HUB} -o r --force")
    same = f"--request r --base {base} --force"
    for name in "abd":
        secagg(f"protect {name}{suffix} --node {name}.node {same} -o {name}.m")


def answer(name, base, suffix=".safetensors"):
    own = f"--node {name}.node --checkpoint {name}{suffix} --base {base}"
    return f"answer asks/{name}.ask {own} -o {name}.m --force"


def run_round(secagg, number, base, out, options="--bits 16", suffix=".safetensors"):
    """Return the summary, and how many follow-ups it took."""
    upload(secagg, number, base, options, suffix)
    for follow_ups in range(4):
        if secagg.run(f"aggregate a.m b.m d.m {HUB} -o {out} --json") == 0:
            return json.loads(secagg.out), follow_ups
        assert "secagg follow-up" in secagg.err
        secagg(f"follow-up a.m b.m d.m {HUB} -o asks --force")
        for name in "abd":
            secagg(answer(name, base, suffix))
    raise AssertionError("the round does not end")
