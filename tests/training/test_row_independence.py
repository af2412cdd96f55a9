"""What is computed for a row depends on that row alone, also where nothing may be refused."""

import random
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from secagg import UsageError
from secagg.training import DifferentialPrivacy, JointPrivacy, TrainingArgs, TrainingPlan
from secagg.training._dpsgd.steps import JointStep, PrivateTraining, check_private_model, local_cost
from secagg.training._fitting.loop import Runner
from secagg.training._fitting.rows import read_rows, stand_in

LOCAL = DifferentialPrivacy(noise_multiplier=1, max_grad_norm=1)
GOOD = [(x, torch.tensor(0)) for x in torch.linspace(1, 2, 24).view(6, 4).sin() + 1]
BAD_LABEL = (torch.ones(4), torch.tensor(9))
BAD_SHAPE = (torch.ones(5), torch.tensor(0))
LARGE = (torch.full((4,), 50.0), torch.tensor(1))


def entropy(plan, x, y):
    return F.cross_entropy(plan.model(x), y)


def plan_of(loss=entropy, model=lambda: nn.Linear(4, 2), **members):
    hooks = {
        "init_model": lambda self: model(),
        "init_optimizer": lambda self: torch.optim.SGD(self.model.parameters(), lr=1),
        "training_data": lambda self, data: data,
        "training_step": lambda self, batch: loss(self, *batch),
    }
    torch.manual_seed(0)
    return type("Plan", (TrainingPlan,), hooks | members)()


def summed(plan, rows, bound=1.0):
    loader = rows if isinstance(rows, DataLoader) else DataLoader(rows, 4)
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=bound, max_rows=100)
    step = JointStep(plan, loader, privacy, hides_failures=True)
    return torch.cat([each.ravel() for each in step.clipped_sum(Runner()).values()])


def assert_rows_are_apart(make, odd, place):
    """The sum is that of the other rows, plus what the odd row gives alone."""
    others = summed(make(), GOOD)
    assert others.norm() > 0
    together = summed(make(), [*GOOD[:place], odd, *GOOD[place:]])
    torch.testing.assert_close(together, others + summed(make(), [odd]), atol=1e-6, rtol=0)


def squeezed(plan, x, y):
    return F.binary_cross_entropy_with_logits(plan.model(x)[:, :1].squeeze(), y.float())


def skipping(plan, x, y):
    try:
        return entropy(plan, x, y)
    except (IndexError, RuntimeError):
        return 0 * plan.model(x).sum()


def skipping_invalid(plan, x, y):
    try:
        return -torch.distributions.Bernoulli(logits=plan.model(x)[:, 0]).log_prob(1.0 * y).mean()
    except ValueError:
        return 0 * plan.model(x).sum()


def sensing(plan, x, y):
    """Differs between `torch.func` and plain autograd, in a way that nothing could list."""
    sign = 1 if isinstance(plan.model.weight, nn.Parameter) else -1
    return sign * entropy(plan, x, y)


def exiting(plan, x, y):
    if y.max() > 1:
        sys.exit("a bad label")
    return entropy(plan, x, y)


MASK = torch.tensor([1.0, 0, 0, 0])


def masked():
    model = nn.Linear(4, 2)
    model.weight.register_hook(lambda gradient: gradient * MASK)
    return model


def masked_in_place():
    def mask(weight):
        weight.grad *= MASK

    model = nn.Linear(4, 2)
    model.weight.register_post_accumulate_grad_hook(mask)
    return model


PATHS = {
    "squeezed": partial(plan_of, squeezed),
    "skips bad batches": partial(plan_of, skipping),
    "skips invalid values": partial(plan_of, skipping_invalid),
    "senses its path": partial(plan_of, sensing),
    "exits": partial(plan_of, exiting),
    "gradient hook": partial(plan_of, model=masked),
    "accumulation hook": partial(plan_of, model=masked_in_place),
}


ODD_ROWS = {"shape": BAD_SHAPE, "label": BAD_LABEL, "type": (torch.ones(4), "text")}


@pytest.mark.parametrize("name", PATHS)
def test_no_row_chooses_anothers_path_or_copies(name):
    assert_rows_are_apart(PATHS[name], BAD_SHAPE if name == "squeezed" else BAD_LABEL, 0)


@pytest.mark.long
@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize("odd", ODD_ROWS)
@pytest.mark.parametrize("name", PATHS)
def test_no_odd_row_in_any_place_chooses_anothers_path_or_copies(name, odd, place):
    assert_rows_are_apart(PATHS[name], ODD_ROWS[odd], place)


@pytest.mark.parametrize("model", [masked, masked_in_place])
def test_a_parameters_hooks_run(model):
    weight = summed(plan_of(model=model), GOOD)[:8].view(2, 4)
    assert weight[:, 0].all()
    assert not weight[:, 1:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_another_rows_failure_does_not_even_change_the_rounding(dtype):
    def make():
        layers = nn.Sequential(nn.Linear(4, 33), nn.GELU(), nn.Linear(33, 33), nn.Linear(33, 2))
        return plan_of(model=lambda: layers.to(dtype))

    plan = make()
    rows = [(x.to(dtype), y) for x, y in GOOD]
    ignored = (rows[0][0], torch.tensor(-100))  # It runs, and its gradient is zero.
    expected = summed(plan, [ignored, *rows])
    for x, y in BAD_LABEL, BAD_SHAPE:
        got = summed(plan, [(x.to(dtype), y), *rows])
        torch.testing.assert_close(got, expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float64, 3.6e292),
        (torch.float64, 1e149),
        (torch.float16, 6e4),
        (torch.bfloat16, 3e38),
    ],
)
def test_no_rounded_factor_takes_a_row_above_the_bound(dtype, size):
    plan = plan_of(
        lambda plan, x, y: plan.model(x).sum(), lambda: nn.Linear(1, 1, bias=False, dtype=dtype)
    )
    assert summed(plan, [(torch.tensor([size], dtype=dtype), 0)], 1e-30).abs() <= 1e-30


SHIFT = 0.0


def in_a_global(plan, x, y):
    global SHIFT
    loss = entropy(plan, x + SHIFT, y)
    SHIFT = float(x.max())
    return loss


def in_a_closure():
    seen = []

    def loss(plan, x, y):
        seen.append(x.max())
        return entropy(plan, x + sum(seen[:-1]), y)

    return plan_of(loss)


def in_the_class(plan, x, y):
    loss = entropy(plan, x + getattr(plan, "shift", 0), y)
    type(plan).shift = float(x.max())
    return loss


def in_a_namespace():
    def loss(plan, x, y):
        shift, plan.notes.shift = plan.notes.shift, float(x.max())
        return entropy(plan, x + shift, y)

    plan = plan_of(loss)
    plan.notes = SimpleNamespace(shift=0)
    return plan


def in_a_hooks_closure():
    def running_mean(gradient):
        nonlocal mean
        mean = (mean + gradient) / 2
        return mean

    mean, plan = 0, plan_of()
    plan.model.weight.register_hook(running_mean)
    return plan


def freezing(plan, x, y):
    if x.max() > 5:
        plan.model.weight.requires_grad_(False)
    return entropy(plan, x, y)


def adding_a_hook(plan, x, y):
    if x.max() > 5:
        plan.model.weight.register_hook(torch.neg)
    return entropy(plan, x, y)


def in_a_buffer():
    def loss(plan, x, y):
        plan.model.peak.copy_(torch.maximum(plan.model.peak, x.max()))
        return entropy(plan, x / plan.model.peak, y)

    plan = plan_of(loss)
    plan.model.register_buffer("peak", torch.zeros(()))
    return plan


STATES = {
    "global": partial(plan_of, in_a_global),
    "closure": in_a_closure,
    "class": partial(plan_of, in_the_class),
    "namespace": in_a_namespace,
    "hook's closure": in_a_hooks_closure,
    "frozen": partial(plan_of, freezing),
    "new hook": partial(plan_of, adding_a_hook),
    "buffer": in_a_buffer,
}


@pytest.mark.parametrize("name", STATES)
def test_a_row_leaves_nothing_for_the_next(name):
    assert_rows_are_apart(STATES[name], LARGE, 0)


def test_loading_a_row_leaves_nothing_for_the_next():
    class Scaled(list):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            plan.peak = max(plan.peak, float(x.max()))
            return x / plan.peak, y

    def total(rows):
        plan.peak = 1.0
        return summed(plan, Scaled(rows))

    plan = plan_of()
    apart = total([LARGE]) + total(GOOD)
    torch.testing.assert_close(total([LARGE, *GOOD]), apart, atol=1e-6, rtol=0)


def one_weight_each(draw):
    """A plan under which the sum's i-th value is what the i-th row drew."""
    return plan_of(
        lambda plan, x, y: plan.model(x).sum() * draw(plan), lambda: nn.Linear(4, 1, bias=False)
    )


ONE_HOT = [(x, 0) for x in torch.eye(4)]


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (lambda: None, lambda _: torch.rand(())),
        (lambda: None, lambda _: np.random.random()),
        (lambda: None, lambda _: random.random()),
        (torch.Generator, lambda own: torch.rand((), generator=own)),
        (lambda: np.random.default_rng(0), lambda own: own.random()),
        (lambda: np.random.RandomState(0), lambda own: own.rand()),
        (lambda: random.Random(0), lambda own: own.random()),
    ],
)
def test_each_row_has_a_secret_draw_of_its_own(generator, draw):
    def draws():
        plan = one_weight_each(lambda plan: draw(plan.generator))
        plan.generator = generator()
        return summed(plan, ONE_HOT).tolist()

    assert len({*draws(), *draws()}) == 8


def test_a_transforms_own_generator_is_secret_too():
    class Augmented(list):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * self.transforms[0].R.rand(), 0

    def draws():
        rows = Augmented(ONE_HOT)
        rows.transforms = [SimpleNamespace(R=np.random.RandomState(0))]
        return summed(one_weight_each(lambda plan: 1), Subset(rows, range(4))).tolist()

    assert len({*draws(), *draws()}) == 8


def test_a_row_that_sets_a_seed_fixes_no_other_rows_draw():
    class Seeding(list):
        def __getitem__(self, index):
            if index == 0:
                torch.manual_seed(0)
            return super().__getitem__(index)

    plan = one_weight_each(lambda plan: torch.rand(()))
    one, other = (summed(plan, Seeding(ONE_HOT))[1:] for _ in range(2))
    assert not (one == other).any()


def cox(plan, x, y):
    risk = plan.model(x)[:, 0]
    return -(risk - risk.logcumsumexp(0)).mean()


@pytest.mark.parametrize(
    "make", [partial(plan_of, cox), partial(plan_of, lambda plan, x, y: x), in_a_buffer]
)
def test_with_hidden_failures_the_probe_tells_only_the_log(make, caplog):
    loader, args = DataLoader(GOOD, 4), TrainingArgs(privacy=LOCAL)
    with pytest.raises(UsageError):
        PrivateTraining(make(), loader, args)
    PrivateTraining(make(), loader, args, hides_failures=True).noised_mean(Runner())
    assert "does not suit DP-SGD" in caplog.text


def read(plan, data=None, **args):
    data = TensorDataset(*map(torch.stack, zip(*GOOD, strict=True))) if data is None else data
    args = TrainingArgs(privacy=LOCAL, **args)
    return read_rows(plan, data, args, "a", True, hides_failures=True)


@pytest.mark.parametrize("args", [{}, {"batch_size": 2}, {"validation_ratio": 0.3}])
def test_with_hidden_failures_a_sampler_is_ignored(args, caplog):
    plan, sampled = plan_of(), DataLoader(GOOD, 4, sampler=SubsetRandomSampler([0, 1]))
    rows, plain = read(plan, sampled, **args), read(plan, DataLoader(GOOD, 4), **args)
    assert rows.counts == plain.counts
    assert torch.equal(summed(plan, rows.training), summed(plan, plain.training))
    assert torch.equal(summed(plan, sampled), summed(plan, GOOD))
    assert "sampler is ignored" in caplog.text

    args = TrainingArgs(privacy=LOCAL, **args)
    cost = PrivateTraining(plan, rows.training, args, hides_failures=True).cost
    assert cost == local_cost(stand_in(rows.counts, args).training, args)


STORES = {
    "in a buffer": lambda plan, value: plan.model.mean.fill_(value),
    "as a buffer": lambda plan, value: setattr(plan.model, "mean", torch.tensor(value)),
    "in a parameter": lambda plan, value: plan.model.bias.data[:1].add_(value),
    "as an attribute": lambda plan, value: setattr(plan, "mean", value),
    "as a new attribute": lambda plan, value: setattr(plan, "extra", value),
    "in a scaler": lambda plan, value: plan.scaler.fit([[value]]),
    "as a scaler": lambda plan, value: setattr(plan, "scaler", StandardScaler().fit([[value]])),
    "by freezing": lambda plan, value: plan.model.bias.requires_grad_(not value),
}


def test_with_hidden_failures_a_statistic_is_as_if_never_stored(caplog):
    def loss(plan, x, y):
        shift = plan.model.mean + plan.mean + getattr(plan, "extra", 0)
        shift = shift + float(getattr(plan.scaler, "mean_", [0])[0])
        return entropy(plan, x - shift, y)

    def trained(store, value):
        def training_data(self, data):
            store(self, value)
            return data

        plan = plan_of(loss, training_data=training_data)
        plan.model.register_buffer("mean", torch.zeros(()))
        plan.mean, plan.scaler = 0.0, StandardScaler()
        return summed(plan, read(plan).training)

    expected = trained(lambda plan, value: None, 0.0)
    assert expected.norm() > 0
    for name, store in STORES.items():
        assert torch.equal(trained(store, 0.0), expected), name  # the value that the server sent
        caplog.clear()
        assert torch.equal(trained(store, 3.0), expected), name
        assert "is undone" in caplog.text, name


def observed():
    return nn.Sequential(torch.ao.quantization.FakeQuantize(), nn.Linear(4, 2))


def on_plateau(self, optimizer, updates):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"init_optimizer": lambda self: torch.optim.LBFGS(self.model.parameters())}, "LBFGS"),
        ({"init_optimizer": lambda self: torch.optim.SGD([torch.ones(1)])}, "another model's"),
        ({"init_scheduler": on_plateau}, "needs a score"),
        ({"model": lambda: nn.Linear(4, 2).requires_grad_(False)}, "no parameter left"),
        ({"model": lambda: nn.Linear(4, 2, dtype=torch.complex64)}, "complex"),
        ({"model": observed}, "observer_enabled"),
    ],
)
def test_what_needs_no_row_is_refused_before_one_is_read(members, cause):
    with pytest.raises(UsageError, match=cause):
        check_private_model(plan_of(**members), LOCAL)


def test_the_early_check_freezes_nothing():
    plan = plan_of(init_optimizer=lambda self: torch.optim.SGD([self.model.bias]))
    check_private_model(plan, LOCAL)
    assert plan.model.weight.requires_grad


def test_an_optimizer_may_use_the_count_of_rows():
    def training_data(self, data):
        self.count = len(data)
        return data

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), weight_decay=1 / self.count)

    plan = plan_of(training_data=training_data, init_optimizer=init_optimizer)
    check_private_model(plan, LOCAL)
    assert summed(plan, read(plan).training).norm() > 0


FRAME = pd.DataFrame(torch.stack([x for x, _ in GOOD]).numpy(), columns=list("abcd"))


class RowsOnThePlan(Dataset):
    def __init__(self, row):
        self._row = row

    def __len__(self):
        return len(FRAME)

    def __getitem__(self, index):
        return torch.tensor(np.ravel(self._row(index)), dtype=torch.float32), torch.tensor(0)


def sum_after_storing(stored, row, *, hides_failures, **members):
    """The data hook stores something on the plan, from which the dataset then reads each row."""

    def training_data(self, data):
        self.stored = stored(self)
        return RowsOnThePlan(partial(row, self))

    plan = plan_of(training_data=training_data, **members)
    args = TrainingArgs(privacy=LOCAL)
    loader = read_rows(plan, None, args, "a", True, hides_failures=hides_failures).training
    return summed(plan, loader)


def transformed(plan, index):
    return plan.stored.transform(FRAME[index : index + 1])


KEPT = {
    "table": (lambda _: FRAME, lambda plan, i: plan.stored.iloc[i]),
    "tables": (lambda _: {"train": FRAME}, lambda plan, i: plan.stored["train"].iloc[i]),
    "column": (lambda _: FRAME["a"], lambda plan, i: [plan.stored.iloc[i]] * 4),
    "indices": (lambda _: [5, 4, 3, 2, 1, 0], lambda plan, i: FRAME.iloc[plan.stored[i]]),
    "count of rows": (lambda _: len(FRAME), lambda plan, i: FRAME.iloc[i] / plan.stored),
    "transform": (lambda _: Binarizer(threshold=1.9).fit(FRAME), transformed),
}


@pytest.mark.parametrize("hides_failures", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_a_plan_may_keep_its_rows_or_a_transform_that_learns_nothing(name, hides_failures, caplog):
    assert sum_after_storing(*KEPT[name], hides_failures=hides_failures).norm() > 0
    assert not caplog.text


DOUBTFUL = {
    "means": (lambda _: FRAME.mean(), lambda plan, i: FRAME.iloc[i] - plan.stored),
    "scaler": (lambda _: StandardScaler().fit(FRAME), transformed),
    "pipeline": (lambda _: make_pipeline(StandardScaler()).fit(FRAME), transformed),
    "whole number": (lambda _: 4, lambda plan, i: FRAME.iloc[i] / plan.stored),
    "counts": (lambda _: {0: np.int64(4), 1: 2}, lambda plan, i: FRAME.iloc[i] / plan.stored[0]),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_may_be_a_statistic_is_undone_only_with_hidden_failures(name, caplog):
    assert sum_after_storing(*DOUBTFUL[name], hides_failures=False).norm() > 0
    assert "self.stored' while it reads the data" in caplog.text
    assert not sum_after_storing(*DOUBTFUL[name], hides_failures=True).any()
    assert "self.stored' is undone" in caplog.text


def test_without_hidden_failures_a_scaler_that_the_plan_had_stays_fitted():
    def __init__(self):
        TrainingPlan.__init__(self)
        self.scaler = StandardScaler()

    def fit(plan):
        plan.scaler.fit(FRAME)

    total = sum_after_storing(
        fit,
        lambda plan, i: plan.scaler.transform(FRAME[i : i + 1]),
        hides_failures=False,
        __init__=__init__,
    )
    assert total.norm() > 0
