"""Fixtures for every benchmark. A target is a ratio of two timings from the same run.

A missed target is reported in the closing table. It fails nothing, as machines are noisy.
"""

import itertools
import json
import math
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import numpy as numpy_files

FIGURES = {}


def pytest_addoption(parser):
    parser.addoption("--figures", type=Path, help="write the closing table to this JSON file")


@pytest.fixture
def race(benchmark):
    """race(name=call, ...) returns each call's best time in seconds, by name.

    The calls take turns, so that noise hits all alike. A turn is `in_a_row` calls. A contender may
    be a pair (setup, call): then `call(setup())` runs, and `setup` is not timed.
    """

    def run(*, rounds=5, in_a_row=1, clock=time.perf_counter, **contenders):
        best = dict.fromkeys(contenders, math.inf)

        def one_turn_each():
            for (name, contender), _ in itertools.product(contenders.items(), range(in_a_row)):
                setup, call = contender if isinstance(contender, tuple) else (None, contender)
                arguments = (setup(),) if setup else ()
                start = clock()
                result = call(*arguments)
                best[name] = min(best[name], clock() - start)
                del result, arguments

        if benchmark.stats is None:
            benchmark.pedantic(one_turn_each, rounds=rounds)
        else:  # the fixture records one race a test
            for _ in range(rounds):
                one_turn_each()
        benchmark.extra_info.update(best)
        return best

    return run


@pytest.fixture
def report():
    """report(label, figure, unit, at_most= or at_least=) adds a row to the closing table."""

    def add(label, figure, unit="x", *, at_most=None, at_least=None):
        verdict = ""
        if at_most is not None:
            verdict = f"{'met' if figure <= at_most else 'MISSED'}: at most {at_most}"
        if at_least is not None:
            verdict = f"{'met' if figure >= at_least else 'MISSED'}: at least {at_least}"
        FIGURES[label] = {"figure": figure, "unit": unit, "target": verdict}

    return add


@pytest.fixture
def threads(monkeypatch):
    """threads(n) sets how many threads secagg uses."""
    return lambda count: monkeypatch.setenv("SECAGG_THREADS", str(count))


@pytest.fixture
def one_thread(threads):
    before = torch.get_num_threads()
    threads(1)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def resnet():
    return numpy_files.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("figures")
    width = max(map(len, FIGURES), default=0)
    for label, row in FIGURES.items():
        figure = f"{row['figure']:,.0f}" if row["figure"] >= 1000 else f"{row['figure']:.3g}"
        terminalreporter.line(f"{label:{width}} {figure:>10} {row['unit']:11} {row['target']}")
    if path := config.getoption("--figures"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(FIGURES, indent=1))
