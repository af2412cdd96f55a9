"""ResNet-18 on a real SuperLink behind a line of 100 Mbit/s, with and without secagg.

The SuperLink is in one network namespace and its SuperNodes are in another. A veth pair joins the
two, and nothing else. Making them takes root and iproute2.
"""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from integrations.flower_deployment import Deployment, Network
from integrations.sites import make_ruled_sites
from safetensors.numpy import load_file

SITES, ROUNDS = [1, 2, 3], 3
LINK_HOST, NODES_HOST = "192.0.2.1", "192.0.2.2"  # from a range that no real network uses
LIMIT = "tbf rate 100mbit burst 128kb latency 50ms"


def call(command):
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


@pytest.fixture
def network():
    link, nodes = (f"secagg-bench-{os.getpid()}-{side}" for side in ("link", "nodes"))
    with ExitStack() as stack:
        try:
            for name in (link, nodes):
                call(f"ip netns add {name}")
                stack.callback(call, f"ip netns delete {name}")
            call(f"ip -n {link} link add name veth0 type veth peer name veth0 netns {nodes}")
            for name, host in [(link, LINK_HOST), (nodes, NODES_HOST)]:
                call(f"ip -n {name} address add {host}/30 dev veth0")
                # One frame a packet, so that the counters hold every header, as on a real line.
                call(f"ip -n {name} link set dev veth0 gso_max_segs 1 up")
                call(f"ip -n {name} link set dev lo up")
                call(f"tc -n {name} qdisc add dev veth0 root {LIMIT}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make the network: {getattr(error, 'stderr', error)}")
        yield Network(LINK_HOST, ("ip", "netns", "exec", link), ("ip", "netns", "exec", nodes))


def run(folder, network, *, secure):
    """Return each round's seconds and bytes, and how far the run moved each weight."""
    make_ruled_sites(folder)
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    (folder / "model.safetensors").symlink_to(weights)
    app = shutil.copytree(Path(__file__).with_name("flower_app"), folder / "app")
    configs = {site: f"site={site}" for site in SITES}
    if secure:
        configs = {site: f"site={site} secagg='{folder}/site-{site}.json'" for site in SITES}
    settings = f"folder='{folder}' secure={json.dumps(secure)} sites={len(SITES)} rounds={ROUNDS}"
    with ExitStack() as stack:
        process = Deployment(folder, stack, configs, tls=False, network=network).run(app, settings)
        process.wait()
    assert (folder / "marks.json").exists(), process.output
    noted = json.loads((folder / "marks.json").read_text())
    assert len(noted["scores"]) == ROUNDS, process.output
    first, last = load_file(weights), load_file(folder / "last.safetensors")
    moved = [(last[name] - first[name]).ravel() for name in first if name.endswith("weight")]
    return np.diff(noted["marks"], axis=0), np.concatenate(moved)


def test_resnet_behind_100_megabits(report, tmp_path, network):
    plain, plain_moved = run(tmp_path / "plain", network, secure=False)
    secure, secure_moved = run(tmp_path / "secure", network, secure=True)
    assert np.linalg.norm(secure_moved - plain_moved) < np.linalg.norm(plain_moved) / 100

    label = "Flower, ResNet-18, 3 sites, 100 Mbit/s"
    for part, rounds in [("first round", slice(1)), ("later rounds", slice(1, None))]:
        means = {"plain": plain[rounds].mean(axis=0), "bits=16": secure[rounds].mean(axis=0)}
        for name, (seconds, count) in means.items():
            report(f"{label}, {part}: {name}, bytes", count / 1e6, "MB")
            report(f"{label}, {part}: {name}, time", seconds, "s")
        time_ratio, bytes_ratio = means["bits=16"] / means["plain"]
        most_bytes, most_time = (0.55, 1) if part == "later rounds" else (None, None)
        report(f"{label}, {part}: bytes / plain", bytes_ratio, at_most=most_bytes)
        report(f"{label}, {part}: time / plain", time_ratio, at_most=most_time)
