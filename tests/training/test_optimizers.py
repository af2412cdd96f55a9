"""Optimizers, schedules, gradient layouts, loaders and batches as plans bring them."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from digits_plan import Digits, digits
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

from secagg import UsageError
from secagg._torch.tensors import pack_tensors, unpack_tensors
from secagg.training import DifferentialPrivacy, TrainingArgs, zero_controls
from secagg.training._dpsgd.steps import PrivateTraining
from secagg.training._fitting.corrections import FedProx, ScaffoldCorrection
from secagg.training._fitting.loop import Runner, train
from secagg.training._fitting.optimizer import apply_gradient
from secagg.training._plans.data import make_loader, to_device

DATA = digits({"a": 40})["a"]
LOADER = DataLoader(DATA, 10)


def plan_with(optimizer=None, base=Digits, **members):
    if optimizer:
        members["init_optimizer"] = lambda self: optimizer(self.model.parameters())
    torch.manual_seed(0)
    return type("Plan", (base,), members)()


def run(plan, loader=LOADER, *, options=None, **args):
    return train(plan, loader, TrainingArgs(**args), Runner(), **options or {})


class SharpnessAware(optim.Optimizer):
    """Uses the gradient at hand, moves, and then asks for another."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        moves = [(each, 0.5 * each.grad) for each in self.param_groups[0]["params"]]
        for each, move in moves:
            each.add_(move)
        with torch.enable_grad():
            closure()
        for each, move in moves:
            each.sub_(move + 0.1 * each.grad)


LINE_SEARCH = partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")


class Wrapper(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.1)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    def step(self, closure=None):
        return self.inner.step(closure)


class Subclass(optim.SGD):
    def __init__(self, parameters):
        optim.SGD([torch.ones(1)])  # Once one is made, the parent's step runs the hooks too.
        super().__init__(parameters, lr=0.1)

    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("mu", [0, 0.5])
@pytest.mark.parametrize("optimizer", [LINE_SEARCH, SharpnessAware, Wrapper, Subclass])
def test_optimizers_with_closures_match_a_loop_by_hand(optimizer, mu):
    plan, twin = (plan_with(optimizer) for _ in range(2))
    plan.model.double(), twin.model.double()
    loader = DataLoader(TensorDataset(DATA.tensors[0].double(), DATA.tensors[1]), 20)
    start, by_hand = twin.shared_parameters(), twin.init_optimizer()
    for batch in loader:

        def closure(batch=batch):
            by_hand.zero_grad()
            pull = sum((w - start[n]).square().sum() for n, w in twin.model.named_parameters())
            loss = twin.training_step(batch) + mu / 2 * pull
            loss.backward()
            return loss.detach()

        closure()
        by_hand.step(closure)
    run(plan, loader, options={"corrections": [FedProx(plan, mu)]})
    torch.testing.assert_close(plan.shared_parameters(), twin.shared_parameters())


def test_a_line_search_adds_nothing_to_scaffolds_controls():
    plan = plan_with(LINE_SEARCH)
    plan.training_step(next(iter(LOADER))).backward()
    gradient, scaffold = (
        plan.model.head.bias.grad,
        ScaffoldCorrection(plan, zero_controls(plan), {}),
    )
    run(plan, num_updates=1, options={"corrections": [scaffold]})
    torch.testing.assert_close(scaffold.controls()["scaffold/head.bias"], gradient)


class Bags(Digits):
    sparse = True

    def init_model(self):
        return nn.Sequential(nn.EmbeddingBag(17, 4, sparse=self.sparse), nn.Linear(4, 10))

    def training_step(self, batch):
        return F.cross_entropy(self.model((batch[0] * 16).long()), batch[1])


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold", "private"])
@pytest.mark.parametrize(
    "optimizer",
    [partial(optim.SGD, momentum=0.9), partial(optim.SGD, weight_decay=0.1), optim.Adam, None],
)
def test_sparse_gradients_train_under_every_strategy(optimizer, strategy):
    def trained(**members):
        plan = plan_with(optimizer or optim.SparseAdam, Bags, keep_optimizer=True, **members)
        options, args = {}, {}
        if strategy == "fedprox":
            options["corrections"] = [FedProx(plan, 0.5)]
        elif strategy == "scaffold":
            controls = {name: each + 0.1 for name, each in zero_controls(plan).items()}
            options["corrections"] = [ScaffoldCorrection(plan, controls, {})]
        elif strategy == "private":
            args["privacy"] = DifferentialPrivacy(noise_multiplier=1, max_grad_norm=1)
            options["privacy"] = PrivateTraining(plan, LOADER, TrainingArgs(**args))
        options["kept"] = run(plan, options=options, **args).kept
        run(plan, options=options, **args)
        return plan.shared_parameters()

    sparse = trained()
    assert not torch.equal(sparse["0.weight"], plan_with(base=Bags).model[0].weight)
    if optimizer and strategy != "private":
        torch.testing.assert_close(sparse, trained(sparse=False), atol=1e-3, rtol=0)


def recording(rates):
    def optimizer(parameters):
        made = optim.SGD(parameters, lr=0.3)
        made.register_step_pre_hook(lambda *_: rates.append(made.param_groups[0]["lr"]))
        return made

    return optimizer


SCHEDULES = {
    "warm-up": (lambda o: lr_scheduler.LinearLR(o, 0.5, total_iters=2), [0.5, 0.75, 1, 1]),
    "function": (lambda o: lr_scheduler.LambdaLR(o, lambda n: n / 3), [0, 1 / 3, 2 / 3, 1]),
    "steps": (lambda o: lr_scheduler.StepLR(o, 2, 0.1), [1, 1, 0.1, 0.1]),
    "one cycle": (
        lambda o: lr_scheduler.OneCycleLR(
            o, 0.3, total_steps=4, pct_start=0.5, div_factor=2, final_div_factor=1
        ),
        [0.5, 1, 0.75, 0.5],
    ),
}


@pytest.mark.parametrize("learning_rate", [None, 0.01])
@pytest.mark.parametrize("by_hook", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_keeps_its_shape_and_peaks_at_the_rounds_rate(name, by_hook, learning_rate):
    (schedule, shape), rates = SCHEDULES[name], []

    def self_stepping(parameters):
        optimizer = recording(rates)(parameters)
        made = schedule(optimizer)
        optimizer.register_step_post_hook(lambda *_: made.step())
        return optimizer

    if by_hook:
        plan = plan_with(recording(rates), init_scheduler=lambda self, o, updates: schedule(o))
    else:
        plan = plan_with(self_stepping)
    run(plan, learning_rate=learning_rate)
    assert rates == pytest.approx([(learning_rate or 0.3) * share for share in shape])


def test_a_schedule_that_needs_a_score_is_refused():
    plan = plan_with(init_scheduler=lambda self, o, updates: lr_scheduler.ReduceLROnPlateau(o))
    with pytest.raises(UsageError, match="needs a score"):
        run(plan)


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.NAdam, optim.Rprop, LINE_SEARCH])
def test_two_rounds_with_a_kept_optimizer_are_one_long_round(optimizer):
    def decay(self, made, updates):
        return lr_scheduler.ExponentialLR(made, 0.8)

    whole, kept, fresh = (
        plan_with(optimizer, init_scheduler=decay, keep_optimizer=keep)
        for keep in (False, True, False)
    )
    assert run(whole, epochs=2, learning_rate=0.05).kept == {}
    for plan in kept, fresh:
        state = unpack_tensors(pack_tensors(run(plan, learning_rate=0.05).kept))
        run(plan, learning_rate=0.05, options={"kept": state})
    torch.testing.assert_close(kept.shared_parameters(), whole.shared_parameters())
    assert not torch.allclose(fresh.model.head.weight, whole.model.head.weight)


def test_the_aggregators_step_uses_the_plans_optimizer():
    plan, kept = plan_with(partial(optim.SGD, lr=9, momentum=0.5)), {}
    start, gradient = plan.shared_parameters(), {"head.bias": torch.ones(10, dtype=torch.float64)}
    for _ in range(2):
        kept = apply_gradient(plan, gradient, TrainingArgs(learning_rate=0.1), kept=kept)
    expected = {**start, "head.bias": start["head.bias"] - 0.1 * (1 + 1.5)}
    torch.testing.assert_close(plan.shared_parameters(), expected)


def time_first(rows):
    images, labels = default_collate(rows)
    return images.T, labels


@pytest.mark.parametrize(
    "options", [{"batch_size": 15}, {"batch_sampler": [range(3), range(3, 40)]}]
)
def test_rows_are_counted_by_the_loader_and_not_by_a_shape(options, caplog):
    plan = plan_with(training_step=lambda self, batch: self.model(batch[0].T).mean())
    assert run(plan, DataLoader(DATA, collate_fn=time_first, **options)).samples_seen == 40
    assert "guess" not in caplog.text


def test_a_guessed_count_of_rows_says_so(caplog):
    assert run(plan_with(), DataLoader(list(LOADER), batch_size=None)).samples_seen == 40
    assert "guessing" in caplog.text


def test_a_split_loader_is_still_of_its_class():
    class Inverting(DataLoader):
        def __iter__(self):
            return ((-images, labels) for images, labels in super().__iter__())

    own = Inverting(DATA, 10)
    ((images, _),) = make_loader(own, None, training=False, rows=[3, 5])
    assert torch.equal(images, -DATA.tensors[0][[3, 5]])
    assert len(own) == 4


def test_batch_objects_move_to_the_device():
    @dataclass(frozen=True)
    class Visit:
        notes: object

    batch = Visit(pack_sequence([torch.ones(2)]))
    moved = to_device(batch, torch.device("meta"))
    assert (moved.notes.data.is_meta, moved.notes.batch_sizes.is_meta) == (True, False)
    assert not batch.notes.data.is_meta
