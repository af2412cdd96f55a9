"""One row moves the clipped sum by at most the bound, or the plan is refused with the cause."""

import copy
import itertools
import logging
import os
import random
from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

from secagg import UsageError
from secagg._torch.seeds import secretly_seeded, seeded
from secagg.training import TrainingPlan
from secagg.training._dpsgd.gradients import RowGradients
from secagg.training._dpsgd.statistics import withholding_statistics
from secagg.training._dpsgd.steps import JointStep
from secagg.training._fitting.loop import Runner
from secagg.training._wire.args import JointPrivacy

pytestmark = pytest.mark.filterwarnings(
    "ignore:None of the inputs have requires_grad|`torch.jit.script"
)

Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


def plan_of(model, loss=lambda plan, x, y: F.cross_entropy(plan.model(x), y), **members):
    hooks = {
        "init_model": lambda self: model(),
        "init_optimizer": lambda self: torch.optim.SGD(self.model.parameters(), lr=1),
        "training_data": lambda self, data: data,
        "training_step": lambda self, batch: loss(self, *self.unpack(batch)),
        "unpack": staticmethod(lambda batch: batch),
    }
    torch.manual_seed(0)
    return type("Plan", (TrainingPlan,), {**hooks, **members})()


def flat_sum(plan, rows, bound=1.0, collate=None, batch_size=4):
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=bound, max_rows=100)
    step = JointStep(plan, DataLoader(rows, batch_size, collate_fn=collate), privacy)
    return torch.cat([each.ravel() for each in step.clipped_sum(Runner()).values()])


def rows_of(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(3, 4, generator=generator), torch.tensor(n % 2)) for n in range(count)]


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.function, self.out = forward, nn.Linear(4, 2)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def net(forward, **layers):
    return lambda: Net(forward, **{name: make() for name, make in layers.items()})


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 2))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), linear())
    model[2].weight = model[0].weight
    return model


def late_learner(model, x):
    """Keeps state only after a large value, which no made-up row holds."""
    if x.abs().max() > 5:
        model.out.weight.data.mul_(-3)
        model.shift = getattr(model, "shift", 0) + 10
    return model.out(x.mean(1) + getattr(model, "shift", 0))


def cox(plan, x, y):
    risk = plan.model(x)[:, 0]
    return -((risk - risk.logcumsumexp(0)) * y).mean()


def own_reference(plan, x, y):
    return F.cross_entropy(plan.model(x), y) + plan.held.square().sum()


def holding():
    plan = plan_of(linear, own_reference)
    plan.held = plan.model[1].weight
    return plan


PLANS = {
    "linear": lambda: plan_of(linear),
    "tied": lambda: plan_of(tied),
    "float64": lambda: plan_of(
        lambda: linear().double(), lambda plan, x, y: plan.model(x.double()).square().sum()
    ),
    "folded": lambda: plan_of(net(lambda m, x: m.out(x.reshape(-1, 4)).view(len(x), 3, 2).sum(1))),
    "time first": lambda: plan_of(
        net(lambda m, x: m.out(m.rnn(x.transpose(0, 1))[0][-1]), rnn=lambda: nn.LSTM(4, 4))
    ),
    "attention across rows": lambda: plan_of(
        net(
            lambda m, x: m.out(m.block(x).mean(1)),
            block=lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0),
        )
    ),
    "convolution": lambda: plan_of(
        lambda: nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.GroupNorm(1, 3), linear())
    ),
    "sparse positions": lambda: plan_of(
        net(
            lambda m, x: m.out((x + m.at(torch.arange(3))).tanh().mean(1)),
            at=lambda: nn.Embedding(3, 4, sparse=True),
        )
    ),
    "checkpointed": lambda: plan_of(
        net(lambda m, x: checkpoint(m.out, x.mean(1) + m.out.weight[0], use_reentrant=True))
    ),
    "batch mean": lambda: plan_of(net(lambda m, x: m.out((x + 9 * x.mean(0)).mean(1)))),
    "late learner": lambda: plan_of(net(late_learner)),
    "partly cox": lambda: plan_of(
        linear, lambda plan, x, y: cox(plan, x, y) + F.cross_entropy(plan.model(x), y)
    ),
    "squeezed": lambda: plan_of(
        linear,
        lambda plan, x, y: F.binary_cross_entropy(
            plan.model(x)[:, :1].sigmoid().squeeze(), y.float()
        ),
    ),
    "own reference": holding,
    "scripted": lambda: plan_of(lambda: torch.jit.script(linear())),
    "weight norm": lambda: plan_of(
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), linear())
    ),
}
LAYOUTS = {
    "tuple": (default_collate, lambda batch: batch),
    "named": (lambda rows: Pair(*default_collate(rows)), lambda batch: (batch.x, batch.y)),
    "object": (lambda rows: Record(*default_collate(rows)), lambda batch: (batch.x, batch.y)),
    "dict, time first": (
        lambda rows: {"x": default_collate(rows)[0].transpose(0, 1), "y": default_collate(rows)[1]},
        lambda batch: (batch["x"].transpose(0, 1), batch["y"]),
    ),
    "plain labels": (
        lambda rows: (default_collate(rows)[0], [int(y) for _, y in rows]),
        lambda batch: (batch[0], torch.tensor(batch[1])),
    ),
}
SCALES = [1, 30, 1e6, 1e30, float("inf"), float("nan")]


@cache
def built(name):
    return PLANS[name]()


@pytest.mark.long
@pytest.mark.parametrize("name", PLANS)
@settings(max_examples=20, deadline=None, database=None)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    count=st.integers(2, 7),
    place=st.integers(0, 7),
    scale=st.sampled_from(SCALES),
    label=st.sampled_from([0, 1, 1, 7]),
    bound=st.sampled_from([1e-3, 0.1, 1]),
)
def test_any_row_moves_the_sum_by_at_most_the_bound(
    name, layout, count, place, scale, label, bound
):
    check_the_bound(name, layout, count, place, scale, label, bound)


@pytest.mark.parametrize(("number", "name"), list(enumerate(PLANS)), ids=list(PLANS))
def test_one_row_moves_the_sum_by_at_most_the_bound(number, name):
    """One case for each plan. Between them they have every layout and every scale."""
    layout = list(LAYOUTS)[number % len(LAYOUTS)]
    scale = SCALES[(number + 3) % len(SCALES)]
    label = 7 if number % 4 == 3 else 1
    check_the_bound(name, layout, 3, number % 3, scale, label, 0.1)


def check_the_bound(name, layout, count, place, scale, label, bound):
    plan, rows = built(name), rows_of(count)
    collate, plan.unpack = LAYOUTS[layout]
    start = copy.deepcopy(plan.model.state_dict())
    more = [*rows[:place], (rows_of(1, 1)[0][0] * scale, torch.tensor(label)), *rows[place:]]
    without, within = (flat_sum(plan, each, bound, collate) for each in (rows, more))
    assert without.norm() > 0
    assert (within - without).norm() <= bound * (1 + 1e-5)
    torch.testing.assert_close(plan.model.state_dict(), start, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["tuple", pytest.param("plain labels", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", PLANS)
def test_the_sum_is_that_of_each_rows_own_clipped_gradient(name, layout):
    plan, rows, expected = PLANS[name](), rows_of(5), 0
    collate, plan.unpack = LAYOUTS[layout]
    for row in rows:
        plan.model.zero_grad()
        plan.training_step(collate([row] * (2 if name == "squeezed" else 1))).backward()
        own = torch.cat([each.grad.to_dense().ravel() for each in plan.model.parameters()])
        expected = expected + own.double() / max(1, own.norm() / 0.8)
    torch.testing.assert_close(flat_sum(plan, rows, 0.8, collate), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("squeezes", [False, True])
def test_an_ordinary_model_takes_its_rows_together(squeezes):
    def loss(plan, x, y):
        next(calls)
        output = plan.model(F.dropout(x))[:, 0]
        return F.binary_cross_entropy_with_logits(output.squeeze() if squeezes else output, 1.0 * y)

    calls = itertools.count()  # A snapshot cannot set it back, as it would a list.
    rows = RowGradients(plan_of(linear, loss), DataLoader(rows_of(32), 16))
    rows.clipped_sum([0], 1, lambda: None)  # with the trial on a made-up row
    calls = itertools.count()
    assert rows.clipped_sum(range(32), 1, lambda: None).rows == 32
    assert next(calls) == 2


def test_a_row_that_cannot_be_loaded_counts_as_zero_and_the_operator_is_told(caplog):
    class Damaged(list):
        def __getitem__(self, index):
            if index == 0:
                raise OSError("a damaged scan")
            return super().__getitem__(index)

    plan, rows = plan_of(linear), rows_of(4)
    torch.testing.assert_close(flat_sum(plan, Damaged(rows)), flat_sum(plan, rows[1:]))
    assert "1 of 4 rows failed" in caplog.text
    assert "a damaged scan" in caplog.text


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.random, random.random])
def test_no_seed_fixes_a_steps_randomness(draw):
    plan = plan_of(net(lambda m, x: m.out(x.mean(1) * draw())))
    with seeded(0):
        one = flat_sum(plan, rows_of(4))
    with seeded(0):
        assert not torch.allclose(one, flat_sum(plan, rows_of(4)))


def test_secret_seeding_fills_torchs_whole_state(monkeypatch):
    real = os.urandom
    monkeypatch.setattr(os, "urandom", lambda n: bytes(n) if n == 8 else real(n))
    draws = set()
    for _ in range(3):
        with secretly_seeded():
            values = torch.rand(10_000, dtype=torch.float64)
        draws.add(float(values[0]))
        assert abs(values.mean() - 0.5) < 0.02
    assert len(draws) == 3


def running_mean(model, x):
    model.mean = 0.9 * model.mean + 0.1 * x.mean().detach()
    return model.out(x.mean(1))


def with_buffer(forward):
    model = Net(forward)
    model.register_buffer("mean", torch.zeros(()))
    return model


def carried(model, x):
    last, model.last = getattr(model, "last", 0), x.mean(1).detach()
    return model.out(x.mean(1) + last)


def contrastive(plan, x, y):
    z = plan.model(x)
    return F.cross_entropy(z @ z.T, torch.arange(len(z)))


def remembering():
    seen = []
    return plan_of(net(lambda m, x: seen.append(x.mean()) or m.out(x.mean(1) + sum(seen))))


def outside(self):
    return torch.optim.SGD([*self.model.parameters(), nn.Parameter(torch.ones(()))], lr=1)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (lambda: plan_of(lambda: nn.Sequential(nn.BatchNorm1d(3), linear())), "BatchNorm at '0'"),
        (lambda: plan_of(lambda: nn.Embedding(2, 2, max_norm=1)), "max_norm"),
        (lambda: plan_of(lambda: with_buffer(running_mean)), "changes 'mean'"),
        (
            lambda: plan_of(
                lambda: with_buffer(lambda m, x: m.out(x.mean(1)) + 0 * m.mean.data.add_(x.sum()))
            ),
            "changes 'mean'",
        ),
        (lambda: plan_of(net(carried)), "self.model.last"),
        (remembering, "a global, a closure"),
        (lambda: plan_of(linear, cox), "compares the rows"),
        (lambda: plan_of(linear, contrastive), "compares the rows"),
        (lambda: plan_of(net(lambda m, x: m.out(x.view(4, 3, 4).sum(1)))), "batch of one row"),
        (lambda: plan_of(linear, lambda plan, x, y: plan.model(x)), "one loss"),
        (lambda: plan_of(tied, persistent=["3"]), "'3.1.weight', '3.1.bias' would stay"),
        (lambda: plan_of(linear, init_optimizer=outside), "part of the model"),
        (
            lambda: plan_of(
                linear, init_optimizer=lambda s: torch.optim.LBFGS(s.model.parameters())
            ),
            "LBFGS reads the loss",
        ),
    ],
)
def test_what_cannot_be_private_is_refused_with_its_cause(plan, cause):
    with pytest.raises(UsageError, match=cause):
        flat_sum(plan(), rows_of(4))


@pytest.mark.parametrize("reduction", ["mean", "none", "sum"])
def test_class_weights_that_a_single_row_loses_are_told(reduction, caplog):
    def weighted(plan, x, y):
        weight = torch.tensor([1.0, 9])
        return F.cross_entropy(plan.model(x), y, weight, reduction=reduction).mean()

    plan = plan_of(lambda: nn.Sequential(nn.Dropout(), linear()), weighted)
    flat_sum(plan, rows_of(4))
    assert ("not the mean" in caplog.text) == (reduction == "mean")
    assert plan.model[0].training


def test_more_rows_than_the_public_bound_are_refused():
    with pytest.raises(UsageError, match="max_rows=100"):
        flat_sum(plan_of(linear), rows_of(101))


def test_a_step_that_rejects_made_up_rows_still_trains():
    def checked(plan, x, y):
        assert x.min() < 0
        return F.cross_entropy(plan.model(x), y)

    rows = rows_of(4)
    torch.testing.assert_close(
        flat_sum(plan_of(linear, checked), rows), flat_sum(plan_of(linear), rows)
    )


@pytest.mark.parametrize(
    ("note", "loss", "cause"),
    [
        (
            lambda plan: setattr(plan, "weights", torch.ones(2)),
            lambda plan, x, y: F.cross_entropy(plan.model(x), y, weight=plan.weights),
            "self.weights",
        ),
        (
            lambda plan: setattr(plan, "loss", nn.CrossEntropyLoss(torch.ones(2))),
            lambda plan, x, y: plan.loss(plan.model(x), y),
            "self.loss",
        ),
        (
            lambda plan: setattr(plan.model, "mean", 0.3),
            lambda plan, x, y: F.cross_entropy(plan.model(x - plan.model.mean), y),
            "self.model.mean",
        ),
        (lambda plan: plan.model[1].bias.data.fill_(0.3), None, "'1.bias'"),
    ],
)
def test_figures_from_all_the_rows_are_refused(note, loss, cause):
    plan = plan_of(linear, loss)

    def run():
        with withholding_statistics(plan):
            note(plan)
        flat_sum(plan, rows_of(4))

    with pytest.raises(UsageError, match=f"sets {cause} while it reads the data"):
        run()


def test_a_plan_may_note_its_row_count_and_keep_its_data():
    plan = plan_of(linear, lambda plan, x, y: plan.model(x).sum() / plan.count)
    with withholding_statistics(plan):
        plan.count, plan.data = 4, torch.ones(4)
    assert flat_sum(plan, rows_of(4)).norm() > 0


@pytest.mark.parametrize("steps", [25, pytest.param(200, marks=pytest.mark.long)])
def test_a_sample_takes_each_row_with_its_chance(steps):
    plan = plan_of(lambda: nn.Linear(1, 1), lambda plan, x, y: plan.model(x).sum())
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=1, max_rows=200, sample_rate=0.25)
    step = JointStep(
        plan, DataLoader(TensorDataset(torch.zeros(200, 1), torch.zeros(200)), 50), privacy
    )
    sizes = np.array([float(step.clipped_sum(Runner())["bias"]) for _ in range(steps)])
    deviation = (200 * 0.25 * 0.75) ** 0.5
    assert abs(sizes.mean() - 50) < 6 * deviation / steps**0.5
    assert abs(sizes.std() - deviation) < 5.5 * deviation / (2 * steps) ** 0.5


def test_an_adapter_on_frozen_layers_trains_from_rows_that_are_dicts(caplog):
    def model():
        layers = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 2), nn.Linear(2, 12))
        layers[0].requires_grad_(False)
        return layers

    def step(self, batch):
        return F.cross_entropy(self.model(batch["input_ids"]).mT, batch["input_ids"])

    rows = [{"input_ids": torch.randint(12, (length,))} for length in (6, 6, 5, 6, 3, 6)]
    assert 0 < flat_sum(plan_of(model, training_step=step), rows, 1e-6).norm() <= 6e-6
    assert "count as zero" not in caplog.text


def test_rows_may_be_objects_as_graphs_are():
    class Graph:
        def __init__(self, x, y):
            self.x, self.y = x, y

        def apply(self, change):
            return Graph(change(self.x), change(self.y))

    def collate(graphs):
        return Graph(*default_collate([(each.x, each.y) for each in graphs]))

    plan = plan_of(linear, unpack=staticmethod(lambda graph: (graph.x, graph.y)))
    got = flat_sum(plan, [Graph(*row) for row in rows_of(4)], collate=collate)
    torch.testing.assert_close(got.float(), flat_sum(plan_of(linear), rows_of(4)).float())


@pytest.mark.long
def test_a_transformer_with_lora_trains(caplog):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def model():
        shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 12}
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(base, lora)

    def step(self, batch):
        return self.model(**batch, labels=batch["input_ids"]).loss

    rows = [{"input_ids": torch.randint(12, (6,))} for _ in range(6)]
    caplog.set_level(logging.WARNING, "secagg")
    assert 0 < flat_sum(plan_of(model, training_step=step), rows, 1e-6).norm() <= 6e-6
    assert "count as zero" not in caplog.text


@pytest.mark.long
def test_graphs_are_rows():
    geometric = pytest.importorskip("torch_geometric")

    def step(self, batch):
        pooled = geometric.nn.global_mean_pool(self.model(batch.x, batch.edge_index), batch.batch)
        return F.cross_entropy(pooled, batch.y)

    plan = plan_of(lambda: geometric.nn.GCNConv(4, 2), training_step=step)
    edges = torch.tensor([[0, 1], [1, 2]])
    rows = [geometric.data.Data(x * 50, edges, y=y[None]) for x, y in rows_of(5)]
    collate = geometric.loader.DataLoader(rows).collate_fn
    without, within = (flat_sum(plan, each, 1e-9, collate) for each in (rows[1:], rows))
    assert 0 < (within - without).norm() <= 1e-9 * (1 + 1e-5)
