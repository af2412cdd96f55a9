"""A study of ten real sites, whose model is large and whose training costs next to nothing."""

import json
import time
from collections import Counter
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Identity, Terms
from secagg.federation import Experiment, RemoteSites, StudySite
from secagg.training import TrainingArgs, TrainingPlan

SITES, VALUES, LAYERS = 10, 4_000_000, 8
ROWS = torch.zeros(10, 1)
TRAINING = Counter()  # CPU seconds of the plan's own code


@contextmanager
def as_training():
    start = time.process_time()
    yield
    TRAINING["seconds"] += time.process_time() - start


class RandomWalk(torch.optim.SGD):
    """Moves every value, as training would, without a gradient."""

    @torch.no_grad()
    def step(self):
        with as_training():
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(torch.randn_like(parameter), alpha=1e-3)


class Large(TrainingPlan):
    """Only two things count as training: `init_model`, and the body of the optimizer's step.

    Loading the global model into the plan's, reading the update from it, the loaders and the
    loop all count as the site's time.
    """

    higher_is_better: ClassVar = {"loss": False}

    def init_model(self):
        with as_training():
            layers = (torch.randn(VALUES // LAYERS) / 10 for _ in range(LAYERS))
            return nn.ParameterList(map(nn.Parameter, layers))

    def init_optimizer(self):
        return RandomWalk(self.model.parameters())

    def training_data(self, data):
        return TensorDataset(ROWS)

    def training_step(self, batch):
        return torch.zeros((), requires_grad=True)

    def testing_step(self, batch):
        return {"loss": 0.0}


class Study:
    """Sites with terms, rules and files on the disk. Each message meets a new `StudySite`."""

    def __init__(self, folder, **terms):
        identities = [Identity.generate(f"site{number}") for number in range(SITES)]
        self.folder, self.server = folder, Identity.generate("server")
        self.terms = Terms([each.public for each in identities], self.server.public, **terms)
        self.seconds = Counter()  # by site, since it was last cleared
        for identity in identities:
            name = identity.name
            identity.save(folder / f"{name}.key")
            config = {"version": 2, "identity": f"{name}.key", "state": name}
            config |= {"terms": self.terms.fingerprint, "validation_ratio": 0.2}
            (folder / f"{name}.json").write_text(json.dumps(config))

    def exchange(self, messages):
        for name, message in messages.items():
            start = time.process_time() - TRAINING["seconds"]
            reply = StudySite(self.folder / f"{name}.json", ROWS, plans=[Large]).handle(message)
            self.seconds[name] += time.process_time() - TRAINING["seconds"] - start
            yield name, reply

    def run(self, rounds, before_each_round=lambda: None, **options):
        def addresses():
            before_each_round()
            return [node.name for node in self.terms.nodes]

        sites = RemoteSites(
            self.exchange, identity=self.server, terms=self.terms, addresses=addresses
        )
        args = TrainingArgs(validation_ratio=0.2, metrics="loss")
        experiment = Experiment(Large, sites, args=args, history_rounds=1, **options)
        table = experiment.run(rounds, progress=False).table
        assert (table["nodes"][1:] == SITES).all()
        assert (table["scored_nodes"] == SITES).all()
        return table
