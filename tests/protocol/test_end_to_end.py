"""Real models, separate processes, and memory."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from parties import Parties
from safetensors.torch import load_file

from secagg import Aggregator, Identity, Session


@pytest.fixture(scope="module")
def resnet():
    try:
        return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"cannot download the checkpoint: {error}")


@pytest.mark.parametrize(
    ("options", "bytes_per_value"),
    [pytest.param({}, 8.05, marks=pytest.mark.long), ({"clip": 8, "max_weight": 1000}, 4.05)],
)
def test_resnet18(tmp_path, resnet, options, bytes_per_value):
    parties, weights = Parties(tmp_path), {"a": 1000, "b": 37, "c": 412}
    torch.manual_seed(0)
    states = {
        node: {
            name: value * (1 + 0.01 * torch.randn_like(value))
            if value.is_floating_point()
            else value + weight
            for name, value in resnet.items()
        }
        for node, weight in weights.items()
    }
    collector = parties.hub.open_round(1, like=resnet, **options)
    for node, weight in weights.items():
        collector.add(parties.upload(node, collector, states[node], weight=weight))
    result = collector.finish()

    assert collector.upload_size <= bytes_per_value * sum(map(torch.numel, resnet.values()))
    assert list(result.mean) == list(resnet)
    assert result.error_bound < 1e-7
    for name, mean in result.mean.items():
        assert (mean.shape, mean.dtype) == (resnet[name].shape, resnet[name].dtype)
        exact = sum(weight * states[node][name].double() for node, weight in weights.items()) / 1449
        if mean.is_floating_point():
            assert ((mean - exact).abs() <= result.error_bounds[name] + exact.abs() / 2**24).all()
        else:
            assert mean == exact.round()


NODE = """
import sys, numpy as np, secagg
name, step = sys.argv[1:]
if step == "create":
    secagg.Node.create(f"{name}.db", secagg.Session.load("session"), secagg.Identity.load(name))
    sys.exit()
node, message = secagg.Node.open(f"{name}.db"), sys.stdin.buffer.read()
if step == "protect":
    reply = node.join(message).protect(np.full(5000, ord(name), "f4"), weight=ord(name) - 96)
else:
    reply = node.answer(message)
sys.stdout.buffer.write(reply)
"""


@pytest.mark.parametrize("senders", [2, pytest.param(3, marks=pytest.mark.long)])
def test_each_message_of_each_node_in_a_process_of_its_own(tmp_path, senders):
    def run(name, step, message=b""):
        command = [sys.executable, "-c", NODE, name, step]
        return subprocess.check_output(command, input=message, cwd=tmp_path)

    identities = [Identity.generate(name) for name in "abcd"[: senders + 1]]
    hub = Identity.generate("hub")
    session = Session(
        [each.public for each in identities], hub.public, threshold=0.5, min_nodes=senders
    )
    session.save(tmp_path / "session")
    collector = Aggregator(session, hub).open_round(1, like=np.zeros(5000, "f4"))
    for identity in identities[:senders]:
        identity.save(tmp_path / identity.name)
        run(identity.name, "create")
        collector.add(run(identity.name, "protect", collector.request))
    while asks := collector.follow_ups():
        for name, ask in asks.items():
            collector.add(run(name, "answer", ask))
    mean = np.average([97, 98, 99][:senders], weights=[1, 2, 3][:senders])
    assert (collector.finish().mean == np.float32(mean)).all()


@pytest.mark.parametrize(
    ("most_rounds", "most_nodes"), [(10, 10), pytest.param(100, 50, marks=pytest.mark.long)]
)
def test_memory_is_flat_in_rounds_and_in_nodes(tmp_path, most_rounds, most_nodes):
    values = np.ones(50_000, "f4")

    def peaks(count, rounds):
        parties = Parties(tmp_path, [f"n{index}" for index in range(count)])
        nodes = [parties.node(name) for name in parties.paths]
        for number in range(rounds):
            if number == 1:  # by now each party has its pair secrets
                tracemalloc.start()
            # Only a full collection, which is slow, empties Python's own lists of spare tuples.
            gc.collect(2 if number in (3, rounds - 1) else 0)
            tracemalloc.reset_peak()
            collector = parties.hub.open_round(number, like=values)
            for node in nodes:
                collector.add(node.join(collector.request).protect(values))
            assert collector.finish().total_weight == count
            yield tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

    few, many = list(peaks(3, most_rounds)), list(peaks(most_nodes, 4))
    assert few[-1] < 1.1 * few[3]
    assert many[-1] < 1.1 * few[3]
