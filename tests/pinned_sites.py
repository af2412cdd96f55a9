"""Real sites that have accepted a study, each made anew for every message."""

from dataclasses import replace

import numpy as np
import torch

from secagg import Identity, PinnedSite, Study, Terms
from secagg._codec.kinds import Kind, claimed_kind
from secagg._link.messages import SiteTask
from secagg._node.site_folder import SiteFolder
from secagg._study.agreed import AgreedStudy
from secagg._study.consent import Acceptance
from secagg._study.messages import PinnedTask
from secagg._study.record import StudyRecord
from secagg._study.refusals import Refusals
from secagg.federation import RemoteSites
from secagg.training import TrainingRequest

# Its first layer is large enough for sized words. Each reading of the rows leaves a mark.
PLAN = """
import torch
from torch import nn
from secagg.training import TrainingPlan


class Net(TrainingPlan):
    persistent = ()

    def init_model(self):
        return nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 2))

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_data(self, path):
        with path.with_suffix(".reads").open("a") as marks:
            marks.write(".")
        rows = torch.load(path)
        return torch.utils.data.TensorDataset(rows, (rows[:, :3].sum(1) > 0).long())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])
"""
COLUMNS = """
[columns]
age = { type = "number", unit = "years", range = [18, 110] }
pressure = { type = "number", unit = "mmHg", range = [60, 260], missing = ["0"] }
sex = { type = "category", levels = ["female", "male"] }
ward = { type = "category", levels = ["a", "b", "c"] }
ill = { type = "category", levels = ["no", "yes"] }
"""
NAMES = ("a", "b", "c")


class Killed(BaseException):
    """Stands for a server that dies, and so sends nothing more."""


def on_plan(rounds=3, more=""):
    return f'title = "Test"\n[training]\nplan = "plan.py:Net"\nrounds = {rounds}\n{more}\n'


def on_tables(rounds=2, more="", label="ill"):
    return f'title = "Test"\n{COLUMNS}[training]\nlabel = "{label}"\nrounds = {rounds}\n{more}\n'


def clinic_lines(seed, rows=60):
    draw = np.random.default_rng(seed)
    lines = ["age,pressure,sex,ward,ill"]
    for _ in range(rows):
        age, sex, ward = (
            draw.integers(30, 80),
            draw.choice(["female", "male"]),
            draw.choice([*"abc"]),
        )
        pressure = round(draw.normal(90 + 0.8 * age, 5))
        is_ill = (age - 55) / 6 + 2 * (sex == "male") - 1 + draw.normal(0, 0.5) > 0
        lines.append(f"{age},{pressure},{sex},{ward},{'yes' if is_ill else 'no'}")
    return lines


def write_study(folder, text, plan=PLAN, names=NAMES):
    """Write the study's files and made-up data. Return the data's paths, by site."""
    folder.mkdir(exist_ok=True)
    (folder / "study.toml").write_text(text)
    (folder / "plan.py").write_bytes(plan.encode())
    paths = {}
    for seed, name in enumerate(names):
        if "[columns]" in text:
            paths[name] = folder / f"{name}.csv"
            paths[name].write_text("\n".join(clinic_lines(seed, 60 + 10 * seed)) + "\n")
        else:
            paths[name] = folder / f"{name}.pt"
            generator = torch.Generator().manual_seed(seed)
            torch.save(torch.randn(40 + 10 * seed, 20, generator=generator), paths[name])
    return paths


def step_of(message):
    """As in "hello", "state", "prepare", "train 2", "score 0", "analyses" or "second sum ask"."""
    task = SiteTask.from_bytes(message)
    if claimed_kind(task.payload) is not Kind.PINNED_TASK:
        return claimed_kind(task.payload).label if task.payload else task.step
    pinned = PinnedTask.from_bytes(task.payload)
    request = pinned.request
    if request and pinned.stage != "training":
        return pinned.stage
    if claimed_kind(request) is Kind.TRAINING_REQUEST:
        asked = TrainingRequest.from_bytes(request)
        return f"{'train' if asked.train else 'score'} {asked.round}"
    return {Kind.REQUEST: "prepare", Kind.SUM_REQUEST: "sum", None: "state"}[claimed_kind(request)]


def pinned_task(message):
    return PinnedTask.from_bytes(SiteTask.from_bytes(message).payload)


def with_task(message, **changes):
    changed = replace(pinned_task(message), **changes)
    return replace(SiteTask.from_bytes(message), payload=changed.to_bytes()).to_bytes()


class Consortium:
    """`tamper(name, step, message)` returns what the site gets. None loses the message.

    `seen` lists each `(name, step)` that was sent.
    """

    def __init__(
        self, folder, text=None, *, plan=PLAN, names=NAMES, rules=None, lines=None, **terms
    ):
        self.folder, self.names, self.out = folder, names, folder / "run"
        self.data = write_study(folder, text or on_plan(), plan, names)
        for name, own in (lines or {}).items():
            self.data[name].write_text("\n".join(own) + "\n")
        self.study = Study.load(folder / "study.toml")
        self.source = plan.encode() if "plan.py" in (text or on_plan()) else None
        self.server = Identity.generate("server")
        self.keys = [SiteFolder.create(self.config(n), n, **rules or {}).public for n in names]
        self.seen, self.tamper = [], lambda name, step, message: message
        self._is_dead = False
        self.agree(Terms(self.keys, self.server.public, study=self.study, **terms))

    def agree(self, terms):
        self.terms = terms
        for name in self.names:
            self.accept(name)

    def accept(self, name):
        site = SiteFolder.load(self.config(name))
        Acceptance(site, AgreedStudy(self.terms), self.data[name], {}, self.source).accept()

    def config(self, name):
        return self.folder / f"{name}.json"

    def exchange(self, messages):
        for name, message in messages.items():
            if self._is_dead:
                return
            self.seen.append((name, step := step_of(message)))
            try:
                message = self.tamper(name, step, message)
            except Killed:
                self._is_dead = True
                raise
            if message is not None:
                yield name, PinnedSite(self.config(name)).handle(message)

    def remote(self):
        self._is_dead = False
        return RemoteSites(self.exchange, identity=self.server, terms=self.terms)

    def run(self):
        return self.result().training

    def result(self):
        return self.study.run(self.remote(), out=self.out)

    def kill_at(self, *at):
        """The server dies as it is about to send that `(name, step)`."""

        def tamper(name, step, message):
            if (name, step) == at:
                self.tamper = lambda name, step, message: message
                raise Killed
            return message

        self.tamper = tamper

    def record(self, name):
        return StudyRecord(self.folder / f"{name}-state", self.terms.fingerprint)

    def state(self, name, stage="training"):
        return self.record(name).state(stage)

    def refusals(self, name):
        return Refusals(self.folder / f"{name}-state").all()

    def reads(self, name):
        marks = self.data[name].with_suffix(".reads")
        return len(marks.read_text()) if marks.exists() else 0

    def model_at(self, name):
        return self.state(name).part("model").leaves(copy=True, library="torch:cpu")

    def assert_all_hold(self, model):
        assert len({self.state(name).digest for name in self.names}) == 1
        held = self.model_at(self.names[0])
        assert held.keys() == model.keys()
        for name, tensor in model.items():
            torch.testing.assert_close(held[name], tensor, rtol=0, atol=0, equal_nan=True)
