"""A plan's own loaders, samplers and generators."""

import logging
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from secagg._torch.seeds import secretly_seeded, seeded
from secagg.training import (
    DifferentialPrivacy,
    TrainingArgs,
    TrainingNode,
    TrainingPlan,
    TrainingRequest,
)
from secagg.training._plans.data import make_loader

ROWS = torch.arange(40.0)
EVEN = list(range(0, 40, 2))
PRIVACY = DifferentialPrivacy(noise_multiplier=1, max_grad_norm=1)


@pytest.fixture
def run(tmp_path):
    """One site's round. Gives its weight, why it failed, and the values that the steps saw."""

    def run(load, *, site="a", round=1, **args):
        trained, scored = [], []

        class Noting(TrainingPlan):
            def init_model(self):
                return nn.Linear(1, 1)

            def init_optimizer(self):
                return torch.optim.SGD(self.model.parameters(), lr=0)

            def training_data(self, data):
                return load()

            def training_step(self, batch):
                trained.extend(batch.reshape(-1).tolist())
                return self.model(batch.float().reshape(-1, 1)).mean()

            def testing_step(self, batch):
                scored.extend(batch.reshape(-1).tolist())
                return {"loss": 0.0}

        node = TrainingNode(site, None, plans=[Noting], state=tmp_path / site, policy="off")
        settings = TrainingArgs(**{"seed": 0, "metrics": "loss", "validate_local": False, **args})
        model = Noting().shared_parameters()
        reply = node.run(
            TrainingRequest(round=round, plan="Noting", parameters=model, args=settings)
        )
        return SimpleNamespace(
            reason=reply.reason, weight=node.last_round.samples, trained=trained, scored=scored
        )

    return run


class Twice:
    """A sampler of a class that is not torch's, which takes each even row twice."""

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.sample(EVEN * 2, 40))


class AnyFive:
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(torch.randperm(40)[:5])


def sampled(sampler):
    return lambda: DataLoader(ROWS, 4, sampler=sampler)


# A loader, the rows that it draws from, and how many draws make an epoch.
KNOWN = {
    "oversampled": (sampled(WeightedRandomSampler(ROWS + 1, 200)), range(40), 200),
    "undersampled": (sampled(WeightedRandomSampler(ROWS + 1, 8, False)), range(40), 8),
    "zero weights": (sampled(WeightedRandomSampler([1, 0] * 20, 40)), EVEN, 40),
    "replacement": (sampled(RandomSampler(ROWS, True, 80)), range(40), 80),
    "subset": (sampled(SubsetRandomSampler(np.array(EVEN))), EVEN, 20),
    "list": (sampled(EVEN), EVEN, 20),
    "distributed": (sampled(DistributedSampler(ROWS, 1, 0)), range(40), 40),
    "batched": (lambda: DataLoader(ROWS, batch_sampler=BatchSampler(EVEN, 3, False)), EVEN, 20),
    "unbatched": (lambda: DataLoader(ROWS, None), range(40), 40),
}
UNKNOWN = {
    "twice": (sampled(Twice()), EVEN, 40),
    "any five": (sampled(AnyFive()), range(40), 5),
    "lists": (lambda: DataLoader(ROWS, batch_sampler=[EVEN[:3], EVEN[3:]]), EVEN, 20),
    "indexed by lists": (
        lambda: DataLoader(ROWS, None, sampler=BatchSampler(EVEN, 5, False)),
        EVEN,
        20,
    ),
    "listed batches": (lambda: DataLoader(ROWS, None, sampler=[EVEN[:3], EVEN[3:]]), EVEN, 20),
    "shard": (sampled(DistributedSampler(ROWS, 2, 0, shuffle=False)), EVEN, 20),
}


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_a_site_weighs_the_rows_that_its_sampler_draws_from(run, name):
    load, rows, draws = (KNOWN | UNKNOWN)[name]
    done = run(load)
    assert (done.weight, len(done.trained)) == (len(rows), draws)
    assert set(done.trained) <= set(rows)


@pytest.mark.parametrize("name", KNOWN)
def test_held_out_rows_come_from_the_samplers_and_are_never_trained_on(run, name):
    load, rows, draws = KNOWN[name]
    done = run(load, validation_ratio=0.25, epochs=3)
    assert (done.weight, len(done.trained)) == (0.75 * len(rows), 0.75 * draws * 3)
    assert len(set(done.scored)) == len(done.scored) == len(rows) / 4
    assert set(done.scored) <= set(rows)
    assert set(done.trained) <= set(rows) - set(done.scored)


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_split_that_cannot_be_made_is_refused(run, name):
    done = run(UNKNOWN[name][0], validation_ratio=0.25)
    assert "its own sampler" in done.reason
    assert "define validation_data" in done.reason
    assert not done.trained


def test_a_split_keeps_each_rows_chance(run):
    weights = torch.where(ROWS < 20, 1, 1e-9)
    assert max(run(sampled(WeightedRandomSampler(weights, 80)), validation_ratio=0.5).trained) < 20


def test_any_sampler_takes_another_batch_size(run):
    assert len(run(sampled(Twice()), batch_size=7, num_updates=2).trained) == 14


def test_a_loader_around_another_is_not_split(run):
    class Around(DataLoader):
        def __init__(self):
            super().__init__(ROWS, 4)
            self.inner = DataLoader(ROWS, 4)

        def __iter__(self):
            return iter(self.inner)

    assert "wraps another" in run(Around, validation_ratio=0.25).reason
    assert run(Around).trained == ROWS.tolist()


def test_a_sampler_without_a_length_is_refused(run):
    assert "give it a __len__" in run(sampled(iter(EVEN))).reason


def test_a_sampler_is_told_each_epoch_of_each_round(run):
    sampler, expected = DistributedSampler(ROWS, 1, 0), []
    for epoch in range(4):
        sampler.set_epoch(epoch)
        expected += sampler
    load = sampled(DistributedSampler(ROWS, 1, 0))
    assert run(load, epochs=2).trained + run(load, epochs=2, round=2).trained == expected


def test_a_rebuilt_loader_keeps_every_setting():
    settings = {
        "num_workers": 1,
        "collate_fn": list,
        "pin_memory": True,
        "timeout": 5,
        "multiprocessing_context": torch.multiprocessing.get_context("spawn"),
        "generator": torch.Generator(),
        "prefetch_factor": 7,
        "persistent_workers": True,
        "in_order": False,
        "drop_last": True,
    }
    own = DataLoader(ROWS, 3, shuffle=True, **settings)
    rebuilt = make_loader(own, 4, training=True, rows=EVEN)
    assert {name: getattr(rebuilt, name) for name in settings} == settings
    assert rebuilt.sampler.generator is own.generator
    assert (len(rebuilt), len(own)) == (5, 13)


class Opened(Dataset):
    offset = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.offset + index


def open_in_worker(worker):
    get_worker_info().dataset.offset = 10


def test_a_worker_of_a_split_loader_is_started_on_the_plans_dataset():
    own = DataLoader(Opened(), 4, num_workers=1, worker_init_fn=open_in_worker)
    (batch,) = make_loader(own, None, training=True, rows=[1, 3])
    assert batch.tolist() == [11, 13]


SOURCE = """
import torch
from digits_plan import Digits

class Rows(torch.utils.data.TensorDataset): ...

class Sent(Digits):
    def training_data(self, data):
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        return torch.utils.data.DataLoader(Rows(*data.tensors), 50, **options)
"""


@pytest.mark.long
def test_spawned_workers_find_a_plan_that_came_as_source(sites):
    federation, path = sites(policy="off", require_approval=False), list(sys.path)
    request = federation.request(plan="Sent", source=SOURCE, args={"batch_size": 25})
    assert federation.a.run(request).ok
    assert federation.a.last_round.samples_seen == 100
    assert sys.path == path


class Drawing(Dataset):
    def __init__(self, draw, generator):
        self.draw, self.generator = draw, generator

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return float(self.draw(self.generator))


def drawing(make):
    return lambda: Drawing(lambda generator: generator.random(), make())


def seeding_torch():
    torch.manual_seed(0)
    return DataLoader(ROWS, 4, shuffle=True)


def monai_rows(kind="Dataset", loader=None, is_composed=True, **options):
    def load():
        import monai

        shift = monai.transforms.RandShiftIntensity(1.0, prob=1)
        transform = monai.transforms.Compose([shift]) if is_composed else shift
        part = getattr(monai.data, kind)([torch.zeros(1)] * 4, transform)
        rows = Subset(ConcatDataset([part, part]), range(8))
        return getattr(monai.data, loader)(rows, batch_size=2, **options) if loader else rows

    return pytest.param(load, marks=pytest.mark.long, id=f"{kind}-{loader}-{is_composed}")


DRAWN_ROWS = [
    drawing(lambda: np.random.default_rng(0)),
    drawing(np.random.default_rng),
    drawing(np.random.RandomState),
    drawing(lambda: np.random.RandomState(np.random.PCG64(0))),
    drawing(lambda: random.Random(0)),
    lambda: Drawing(lambda generator: torch.rand((), generator=generator), torch.Generator()),
    monai_rows(),
    monai_rows(is_composed=False),
    monai_rows("CacheDataset", "DataLoader"),
    monai_rows(loader="DataLoader", num_workers=1),
]
DRAWN_ORDERS = [
    lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator()),
    lambda: DataLoader(ROWS, 4, sampler=SubsetRandomSampler(EVEN, torch.Generator())),
    seeding_torch,
]


@pytest.mark.parametrize("load", DRAWN_ROWS + DRAWN_ORDERS)
def test_a_seed_repeats_a_round_and_other_rounds_and_sites_draw_anew(run, load):
    first, again = run(load, validation_ratio=0.25), run(load, validation_ratio=0.25)
    later = run(load, validation_ratio=0.25, round=2)
    assert first == again
    assert first.trained != later.trained
    assert first.weight == later.weight > 0
    assert run(load).trained != run(load, site="b").trained


def test_a_hook_that_shuffles_holds_out_the_same_rows_in_every_round(run):
    def load():
        return DataLoader(ROWS[torch.randperm(40)][np.random.permutation(40)], 4, shuffle=True)

    first, later = (run(load, validation_ratio=0.25, round=n, seed=n) for n in (1, 2))
    assert first.scored == later.scored
    assert set(first.trained).isdisjoint(later.scored)
    assert first.trained != later.trained


@pytest.mark.parametrize("library", [random, np.random])
def test_a_hook_that_seeds_python_or_numpy_does_not_repeat_the_rounds_draws(run, library):
    def load():
        library.seed(0)
        return Drawing(lambda draw: draw(), library.random)

    assert run(load) == run(load)
    assert set(run(load).trained).isdisjoint(run(load, round=2).trained)


def test_models_are_scored_on_the_same_draws_in_every_round(run):
    first, later = (run(DRAWN_ROWS[1], validation_ratio=0.5, round=n) for n in (1, 2))
    assert len(first.scored) == 4
    assert first.scored == later.scored


def test_an_unseeded_round_draws_anew_and_leaves_the_global_generators_unseeded(run):
    first, later = (run(DRAWN_ROWS[0], seed=None, round=n) for n in (1, 2))
    assert set(first.trained).isdisjoint(later.trained)
    random.seed(5)
    expected = [random.random() for _ in range(8)]
    random.seed(5)
    assert run(lambda: Drawing(lambda draw: draw(), random.random), seed=None).trained == expected


def seed_drawn_in_the_hook():
    return Drawing(lambda offset: offset, float(torch.rand((), dtype=torch.float64)))


def last_of_many_datasets():
    return Subset(ConcatDataset([*[Opened()] * 1000, DRAWN_ROWS[0]()]), range(4000, 4008))


@pytest.mark.parametrize("load", [*DRAWN_ROWS, seed_drawn_in_the_hook, last_of_many_datasets])
def test_under_dp_sgd_the_seed_fixes_no_draw(run, load, monkeypatch):
    logged = []
    # Through the log, since DP-SGD undoes whatever a row stores.
    monkeypatch.setattr(logging.getLogger("rows"), "handle", lambda note: logged.append(note.msg))

    def collate(rows):
        logging.getLogger("rows").error(float(rows[0]))
        return torch.zeros(len(rows))

    def loader():
        data = load()
        return DataLoader(
            data.dataset if isinstance(data, DataLoader) else data, 8, collate_fn=collate
        )

    for _ in range(2):
        assert not run(loader, privacy=PRIVACY).reason
    # A round's last draws are those of its eight rows. The others are made up, for a trial.
    first, second = logged[: len(logged) // 2][-8:], logged[-8:]
    assert len(first) == 8
    assert set(first).isdisjoint(second)


@pytest.mark.long
def test_a_loader_that_repeats_its_batches_still_reaches_every_row(run):
    from monai.data import ThreadDataLoader

    done = run(lambda: ThreadDataLoader(ROWS, batch_size=4, repeats=2), validation_ratio=0.25)
    assert len(done.scored) == 10
    assert sorted(done.trained) == sorted([*set(range(40)) - set(done.scored)] * 2)


def test_the_generator_of_apples_gpu_is_seeded_and_given_back(monkeypatch):
    generator, device = torch.Generator(), torch.device("mps")
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: generator.set_state(state))
    generator.manual_seed(1)
    with seeded(7, device):
        with secretly_seeded(device):
            assert generator.initial_seed() not in (0, 1, 7)
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 1
