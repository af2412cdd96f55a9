"""What is special to `scheme="jl"` in a whole round: its long steps, and its modulus."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from secagg import Aggregator, Identity, Node, Session, UsageError, jl, simulate


@pytest.fixture
def values():
    """15 words to a ciphertext: two steps of one thread."""
    return np.arange(15 * 130, dtype=np.float64)


@pytest.fixture
def opened(tmp_path, monkeypatch, values):
    """A collector, and the rounds that its two nodes have joined."""
    monkeypatch.setenv("SECAGG_THREADS", "1")
    *members, hub = map(Identity.generate, ["a", "b", "hub"])
    session = Session([member.public for member in members], hub.public, scheme="jl", min_nodes=2)
    collector = Aggregator(session, hub).open_round(1, like=values)
    nodes = [Node.create(tmp_path / member.name, session, member) for member in members]
    return collector, [node.join(collector.request) for node in nodes]


def press_ctrl_c_during(step):
    """Return the progress that `step` had reported when the signal stopped it."""
    calls = []
    timer = threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT))

    def progress(done, total):
        calls.append((done, total))
        if done == 0:
            timer.start()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(progress=progress)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    return calls


def test_ctrl_c_stops_each_long_step_and_loses_nothing(opened, values):
    collector, (first, second) = opened
    assert press_ctrl_c_during(first.precompute) == [(0, 130)]
    assert press_ctrl_c_during(lambda progress: second.protect(values, progress=progress)) == [
        (0, 130)
    ]
    collector.add(first.protect(values))
    collector.add(second.protect(3 * values))
    assert press_ctrl_c_during(collector.finish) == [(0, 130)]
    calls = []
    result = collector.finish(progress=lambda *call: calls.append(call))
    assert calls == [(0, 130), (128, 130), (130, 130)]
    assert result.mean.tolist() == (2 * values).tolist()


@pytest.mark.parametrize(
    "values", [np.arange(30.0), pytest.param(np.arange(15.0 * 130), marks=pytest.mark.long)]
)
def test_precompute_runs_beside_training_and_leaves_protect_no_long_step(opened, values):
    collector, rounds = opened
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(secagg_round.precompute) for secagg_round in rounds]:
            future.result()
    calls = []
    for secagg_round in rounds:
        collector.add(secagg_round.protect(-values, progress=lambda *call: calls.append(call)))
    assert calls == [(1, 1), (1, 1)]
    assert collector.finish().mean.tolist() == (-values).tolist()


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.long), {"threshold": 0.5, "drop": ["node3"]}],
    ids=["all", "drop"],
)
def test_both_schemes_give_the_same_result(options):
    rng = np.random.default_rng(0)
    updates = [
        {
            "large": rng.uniform(-1, 1, 4097).astype(np.float32),
            "small": rng.normal(size=(2, 8)),
            "steps": np.int64(1000 * node),
        }
        for node in range(4)
    ]
    options = {"aux": [{"loss": node / 2} for node in range(4)], **options}
    lom, joye_libert = (
        simulate(updates, [1, 2, 0, 9], scheme=scheme, clip={"large": 1}, max_weight=9, **options)
        for scheme in ("lom", "jl")
    )
    for part in ("mean", "sum", "aux", "total_weight", "nodes", "error_bounds"):
        np.testing.assert_equal(getattr(joye_libert, part), getattr(lom, part))


def test_a_session_takes_a_long_modulus_and_refuses_a_short_one():
    updates = [np.array([1.0]), np.array([2.0]), np.array([-9.0])]
    assert simulate(updates, scheme="jl", modulus=jl.generate_modulus(3072)).mean.tolist() == [-2]
    with pytest.raises(UsageError, match="1,024 bits"):
        simulate(updates, scheme="jl", modulus=jl.RSA_2048 >> 1024 | 1)
