import gc
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from digits_plan import Digits, Personal, digits, same

from secagg import StorageError, UsageError
from secagg._base import scratch
from secagg._node.sender import Sender
from secagg.federation import (
    STRATEGIES,
    Experiment,
    FedAvg,
    NodeProfile,
    ResumeError,
    SlidingWindow,
    read_partitions,
    write_predictions,
)
from secagg.federation._checkpoint import Checkpoint
from secagg.federation._clock import convergence_score
from secagg.training import TrainingArgs

ROOT = Path(__file__).parents[2]
DATA = digits({"a": 120, "b": 40, "../c": 75, "=d": 200, "hub0": 60})
MEASURED = ["wall_seconds", "aggregation_seconds"]


class Explicit(Digits):
    def validation_data(self, data):
        return data


def test_the_score_is_pooled_over_all_held_out_rows():
    result = Experiment(Explicit, DATA).run(4)
    plan = Digits()
    plan.load_shared_parameters(result.parameters)
    right = [plan.model(x).argmax(1) == y for x, y in (each.tensors for each in DATA.values())]
    assert result.score == pytest.approx(torch.cat(right).double().mean().item())
    assert result.score > 0.4
    assert result.table.index.tolist() == [0, 1, 2, 3, 4]
    assert result.table["best"].tolist() == result.table["accuracy"].cummax().tolist()


@pytest.mark.parametrize("scheme", ["lom", "jl"])
def test_protection_changes_nothing_but_rounding(scheme):
    options = {"model_args": {"width": 2}, "strategy": "regsimagg" if scheme == "jl" else "fedavg"}
    secure, plain = (
        Experiment(Digits, DATA, scheme=s, **options).run(1) for s in (scheme, "plain")
    )
    torch.testing.assert_close(secure.parameters, plain.parameters, rtol=0, atol=1e-6)


@pytest.mark.parametrize("strategy", ["fedavgm", "scaffold"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, strategy):
    def experiment(out):
        options = {"selection": SlidingWindow(0.8), "threshold": 0.5, "dropout": 0.15}
        return Experiment(Personal, DATA, strategy=strategy, out=out, **options)

    whole = experiment(None).run(4)
    experiment(tmp_path / "run").run(2, resume=True)
    resumed = experiment(tmp_path / "run").run(4, resume=True)
    assert same(resumed.parameters, whole.parameters)
    assert same(resumed.best_parameters, whole.best_parameters)
    pd.testing.assert_frame_equal(*(r.table.drop(columns=MEASURED) for r in (resumed, whole)))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert all(path.name.isalnum() for path in (tmp_path / "run" / "nodes").iterdir())


KILLED_RUN = """
import os, pathlib, signal, sys
from digits_plan import Personal, digits
from secagg._base import scratch
from secagg.federation import Experiment, Scaffold

scratch.MEMORY_FOLDER = pathlib.Path.cwd()

def strategy(round):
    model = Scaffold()(round)
    if round.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return model

Experiment(Personal, digits(dict.fromkeys("abc", 50)), strategy=strategy, out=sys.argv[1]).run(4)
"""


def test_a_killed_run_resumes_to_the_same_model_and_leaves_no_keys(tmp_path, monkeypatch):
    def strategy(round):
        rounds.append(round.number)
        return STRATEGIES["scaffold"]()(round)

    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", KILLED_RUN, tmp_path / "run"]
    assert subprocess.run(command, env=environment, cwd=tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".secagg-*/scratch/*"))
    monkeypatch.setattr(scratch, "MEMORY_FOLDER", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rounds, data = [], digits(dict.fromkeys("abc", 50))
    Experiment(Personal, data, strategy=strategy, out=tmp_path / "run").run(4, resume=True)
    assert rounds == [3, 4]
    assert not list(tmp_path.glob(".secagg-*"))
    whole = Experiment(Personal, data, strategy="scaffold").run(4)
    assert same(safetensors.torch.load_file(tmp_path / "run/last.safetensors"), whole.parameters)


def test_a_scratch_folder_in_use_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch.scratch_folder() as one, scratch.scratch_folder() as other:
        assert set(tmp_path.iterdir()) == {one.parent, other.parent}
    assert not list(tmp_path.iterdir())


def test_functions_that_draw_from_global_generators_resume_too(tmp_path):
    def experiment(out):
        return Experiment(
            Digits,
            DATA,
            selection=lambda context: np.random.choice(context.nodes, 3, replace=False),
            strategy=lambda r: {n: t + torch.rand(()) for n, t in r.train().parameters.items()},
            out=out,
        )

    experiment(tmp_path).run(1)
    resumed = experiment(tmp_path).run(2, resume=True)
    assert same(resumed.parameters, experiment(None).run(2).parameters)


@pytest.mark.parametrize(
    "change", [{"best_parameters": {}}, {"best_round": 5}, {"rows": [{}]}, {"seconds": {"a": "1"}}]
)
def test_a_checkpoint_that_makes_no_sense_is_a_storage_error(tmp_path, monkeypatch, change):
    save = Checkpoint.save
    monkeypatch.setattr(
        Checkpoint, "save", lambda run, folder: save(replace(run, **change), folder)
    )
    Experiment(Digits, DATA, scheme="plain", out=tmp_path).run(0)
    with pytest.raises(StorageError, match="cannot read"):
        Experiment(Digits, DATA, scheme="plain", out=tmp_path).run(1, resume=True)


def test_a_repeated_round_repeats_no_mask_and_counts_real_sizes(monkeypatch):
    def send(self, *arguments, **options):
        uploads.append(bytes(original(self, *arguments, **options)))
        return uploads[-1]

    uploads, original = [], Sender.send
    monkeypatch.setattr(Sender, "send", send)
    one, other = (Experiment(Digits, DATA).run(1) for _ in range(2))
    assert same(one.parameters, other.parameters)
    middles = {upload[len(upload) // 2 :][:32] for upload in uploads if len(upload) > 1000}
    assert len(middles) == 2 * len(DATA)
    assert sum(map(len, uploads)) == 2 * one.table["upload_bytes"].sum()


def test_a_folder_is_neither_overwritten_nor_resumed_with_other_settings(tmp_path):
    Experiment(Digits, DATA, out=tmp_path).run(1)
    with pytest.raises(StorageError, match="resume it"):
        Experiment(Digits, DATA, out=tmp_path).run(1)
    with pytest.raises(ResumeError, match="differs in strategy and seed") as caught:
        Experiment(Digits, DATA, out=tmp_path, seed=1, strategy="clipped").run(2, resume=True)
    assert caught.value.differences["seed"] == (0, 1)
    with pytest.raises(ResumeError, match="differs in bits"):
        Experiment(Digits, DATA, out=tmp_path, bits=16).run(2, resume=True)
    checkpoint = tmp_path / "checkpoint.bin"
    content = bytearray(checkpoint.read_bytes())
    content[-100] ^= 1
    checkpoint.write_bytes(content)
    with pytest.raises(StorageError, match="damaged"):
        Experiment(Digits, DATA, out=tmp_path).run(2, resume=True)
    checkpoint.unlink()
    with pytest.raises(StorageError, match="exists already"):
        Experiment(Digits, DATA, out=tmp_path).run(2, resume=True)


def test_the_best_model_is_kept_and_predicts(tmp_path):
    def spoiled_at_the_end(round):
        model = round.train().parameters
        return {name: each * (round.number < 3) for name, each in model.items()}

    result = Experiment(Explicit, DATA, strategy=spoiled_at_the_end, out=tmp_path).run(3)
    assert result.best_round == result.table["accuracy"].idxmax() < 3
    images, labels = (torch.cat([each.tensors[i] for each in DATA.values()]) for i in (0, 1))
    write_predictions(Digits(), tmp_path, images.double().numpy(), tmp_path / "p.csv")
    guesses = pd.read_csv(tmp_path / "p.csv")["argmax"].to_numpy()
    assert (guesses == labels.numpy()).mean() == pytest.approx(result.best_score)
    write_predictions(Digits(), result, images, tmp_path / "p.npy")
    assert np.array_equal(np.load(tmp_path / "p.npy").argmax(1), guesses)
    with pytest.raises(UsageError, match="local layers"):
        write_predictions(Personal(), result, images, tmp_path / "q.npy")


def test_a_loss_is_best_when_lowest():
    class Scored(Digits):
        def testing_step(self, batch):
            return {"loss": self.training_step(batch)}

    result = Experiment(Scored, DATA, args=TrainingArgs(validation_ratio=0.2, metrics="loss")).run(
        2
    )
    assert result.best_score == result.table["loss"].min() < result.table["loss"][0]


def test_a_model_that_overflows_on_one_node_is_never_the_best(tmp_path):
    class Overflowing(Digits):
        def testing_step(self, batch):
            if self.model.head.bias.any():
                return {"loss": 1.0}
            return {"loss": 1e20 if len(batch[0]) == 24 else 0.0}

    def zeros(round):
        return {name: 0 * each for name, each in round.train().parameters.items()}

    args = TrainingArgs(validation_ratio=0.2, metrics="loss")
    result = Experiment(Overflowing, DATA, args=args, strategy=zeros, out=tmp_path).run(1)
    assert (result.best_round, result.best_score, np.isnan(result.score)) == (0, 1, True)


def test_a_strategy_may_replace_its_state():
    def counting(round):
        round.state = {"count": round.state.get("count", torch.tensor(0)) + 1}
        counts.append(int(round.state["count"]))
        return round.train().parameters

    counts = []
    Experiment(Digits, DATA, strategy=counting, scheme="plain").run(2)
    assert counts == [1, 2]


def test_the_slowest_node_sets_the_round_and_the_budget_ends_the_run():
    quick = NodeProfile(seconds_per_sample=0, latency=0, jitter=0)
    slow = NodeProfile(seconds_per_sample=3, upload_speed=1000, latency=0, jitter=0)
    profiles = {**dict.fromkeys(DATA, quick), "b": slow}
    result = Experiment(Digits, DATA, profiles=profiles, budget=400).run(50)
    row = result.table.loc[1]
    assert row["compute_time"] == pytest.approx(3 * 32 + 8)
    assert row["upload_time"] == pytest.approx(row["upload_bytes"] / len(DATA) / 1000, rel=0.01)
    assert result.table["time"].iloc[-1] <= 400 < result.table["time"].iloc[-1] + row["round_time"]
    assert result.table["accuracy"][0] < result.convergence_score < result.best_score


def test_the_convergence_score_holds_the_last_best_to_the_end():
    assert convergence_score([0, 10, 30], [0.1, 0.5, 0.8], 100) == pytest.approx(0.67)


@pytest.mark.parametrize("strategy", ["fedavg", "clipped"])
def test_dropouts_give_the_survivors_mean_or_lose_the_round(strategy):
    options = {"threshold": 2 / 3, "dropout": 0.25, "strategy": strategy, "seed": 84}
    secure, plain = (Experiment(Digits, DATA, scheme=s, **options).run(3) for s in ("lom", "plain"))
    assert secure.table["nodes"].tolist() == plain.table["nodes"].tolist()
    assert set(secure.table["nodes"][1:]) == {0, 4, 5}
    torch.testing.assert_close(secure.parameters, plain.parameters, rtol=0, atol=1e-4)


def test_the_plot_shows_score_time_and_bytes(tmp_path):
    result = Experiment(Digits, DATA).run(2)
    score, time, size = result.plot(tmp_path / "plot.png").axes
    assert score.lines[0].get_ydata().tolist() == result.table["accuracy"].tolist()
    assert sum(bar.get_height() for bar in time.patches) == pytest.approx(result.table["time"][2])
    assert len(size.patches) == 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys, progress):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Experiment(Digits, DATA).run(2, progress=progress)
    printed = capsys.readouterr()
    assert ("2/2" in printed.err, printed.out) == (progress, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "none"}, "lom, jl, .*plain"),
        ({"strategy": "median"}, "regsimagg"),
        ({"strategy": FedAvg}, "an instance"),
        ({"dropout": 0.1}, "threshold"),
        ({"maximize": "false"}, "maximize must be"),
        ({"profiles": [NodeProfile()]}, "profiles must be"),
        ({"strategy": lambda r: {n: t / 0 for n, t in r.train().parameters.items()}}, "infinity"),
        ({"min_nodes": 6}, "has 5 nodes"),
        ({"args": TrainingArgs()}, "validation_ratio"),
        ({"args": TrainingArgs(validation_ratio=0.2, metrics="luck")}, "'luck' is neither"),
        ({"model_args": {"x": object()}}, "JSON"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Experiment(Digits, DATA, **options).run(1)


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(name, marks=() if name == "fedavg" else pytest.mark.long) for name in STRATEGIES],
)
def test_33_nodes_sized_as_in_fets_run_every_strategy(strategy):
    path = ROOT.parent / "shared/data/fets/partitioning_2.csv"
    if not path.exists():
        pytest.skip("the FeTS partition files are not here")
    data = digits({name: len(subjects) for name, subjects in read_partitions(path).items()})
    secure, plain = (
        Experiment(Digits, data, strategy=strategy, scheme=s).run(2) for s in ("lom", "plain")
    )
    assert secure.table["nodes"][2] == 33
    assert secure.table["train_loss"][2] < secure.table["train_loss"][1]
    torch.testing.assert_close(secure.parameters, plain.parameters, rtol=0, atol=1e-4)


def test_memory_and_node_states_are_flat_across_sessions(tmp_path):
    def strategy(round):
        if round.number in (5, 30):
            gc.collect()
            objects = gc.get_objects()
            tensors = [each for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter)]
            files = len(list(tmp_path.rglob("*")))
            marks.append((sum(each.numel() for each in tensors), files, len(objects)))
        return STRATEGIES["scaffold"]()(round)

    marks, data = [], digits(dict.fromkeys("abc", 10))
    Experiment(Personal, data, strategy=strategy, out=tmp_path).run(30)
    (early_values, early_files, early_objects), (late_values, late_files, late_objects) = marks
    assert late_values - early_values < 64 * 8 * 2  # The best model may or may not be the last.
    assert late_files == early_files
    assert late_objects - early_objects < 25 * 5  # The table grows by a row a round.
