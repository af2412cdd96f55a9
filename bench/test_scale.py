"""Whole rounds, and how time and memory grow. Memory is read from Linux's /proc."""

import ctypes
import gc
import re
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from rounds import NARROW, WEIGHT, Parties, update
from safetensors.numpy import load_file

MODELS = {
    "1,000 values": lambda: update(1000),
    "ResNet-18": lambda: load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")),
    "100M values": lambda: update(100_000_000),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


@contextmanager
def extra_memory(peaks):
    """Append how far resident memory rose above its level at the start."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier tests freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = megabytes("VmRSS")
    yield
    peaks.append(megabytes("VmHWM") - before)


@pytest.mark.parametrize("nodes", [3, 10])
@pytest.mark.parametrize("model", MODELS)
def test_a_whole_round(race, report, threads, tmp_path, model, nodes):
    threads(1)
    values, parties = MODELS[model](), Parties(tmp_path, nodes)
    for name in parties.names:
        parties.node(name)
    best = race(
        rounds=2, clock=time.process_time, whole=lambda: parties.whole_round(values, **NARROW)
    )
    report(f"Whole round, {model}, {nodes} nodes in turn", best["whole"] * 1e3, "CPU ms")


def test_ten_times_the_values(race, report, tmp_path):
    parties, small, large = Parties(tmp_path, 10), update(10_000_000), update(100_000_000)
    best = race(
        rounds=2,
        small=lambda: parties.whole_round(small, **NARROW),
        large=lambda: parties.whole_round(large, **NARROW),
    )
    peaks = []
    for values in (small, large):
        with extra_memory(peaks):
            parties.whole_round(values, **NARROW)
    report("100M / 10M values: a round's time", best["large"] / best["small"], at_most=10)
    report("100M / 10M values: a round's memory", peaks[1] / peaks[0], at_most=10)


@pytest.mark.parametrize(("bits", "options"), [(32, NARROW), (64, {})], ids=["32", "64"])
def test_a_nodes_memory(report, tmp_path, bits, options):
    join, protect = Parties(tmp_path, 10).protecting(update(100_000_000), **options)
    joined, peaks = join(), []
    with extra_memory(peaks):
        upload = protect(joined)
    beyond = peaks[0] - len(upload) / 1e6
    assert beyond > -8, "the measure missed the upload itself"
    report(f"LOM {bits}-bit: a node's memory beyond its upload, 100M", beyond, "MB", at_most=64)


def test_the_aggregators_memory(report, tmp_path):
    """Counts the sum, the one upload in flight and the mean."""
    values, peaks = update(10_000_000), []
    for nodes in (10, 100):
        parties = Parties(tmp_path, nodes)
        parties.whole_round(update(1))  # the nodes share this process, and cache their pair secrets
        with extra_memory(peaks):
            collector = parties.open_round(values, **NARROW)
            for node in map(parties.node, parties.names):
                collector.add(node.join(collector.request).protect(values, weight=WEIGHT))
            collector.finish()
        del collector
        report(f"Aggregator's memory, 10M values, {nodes} nodes", peaks[-1], "MB")
    report("Aggregator's memory, 100 / 10 nodes", peaks[1] / peaks[0], at_most=1.05)
