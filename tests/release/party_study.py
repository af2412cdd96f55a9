"""A party's calls for studies. Except for `terms=`, they use only the names of release 0.2.

Those are looked up late, so that release 0.1 can still call `run_alone`.
"""

from dataclasses import replace
from pathlib import Path

import torch
from party import deliver
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from secagg import federation
from secagg.training import TrainingArgs, TrainingPlan

ARGS = TrainingArgs(epochs=1, batch_size=8, validation_ratio=0.2)
ROWS = {"a": 40, "b": 25, "c": 60, "d": 30}


class Classifier(TrainingPlan):
    persistent = ("2",)  # The last layer stays on each site, which so has state of its own.

    def init_model(self):
        # The first weight has more than 256 values, so a sized round needs a second sum for it.
        return nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 2))

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.3)

    def training_data(self, data):
        return TensorDataset(data, (data.sum(dim=1) > 0).long())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


def rows_of(name):
    return torch.randn(ROWS[name], 20, generator=torch.Generator().manual_seed(ROWS[name]))


def handle(name, message):
    site = federation.StudySite(f"{name}.json", rows_of(name), plans=[Classifier])
    return site.handle(bytes.fromhex(message)).hex()


def step_of(message):
    """Only today's release is asked this."""
    import study_sites

    return study_sites.step_of(bytes.fromhex(message))


def exchange(messages):
    for name, message in messages.items():
        yield name, deliver(name, message)


def run(rounds, options):
    """Run a study on the sites that the test serves. `options` may name a terms file."""
    if "terms" in options:
        known_by = {"terms": options.pop("terms")}
    else:
        known_by = {"roster": [f"{name}.pub" for name in ROWS if Path(f"{name}.pub").exists()]}
    sites = federation.RemoteSites(exchange, identity="server.key", **known_by)
    return outcome(sites, rounds, options)


def run_alone(names, rounds, options):
    """The same study with all data in this process, and without protection."""
    return outcome({name: rows_of(name) for name in names}, rounds, options | {"scheme": "plain"})


def outcome(sites, rounds, options):
    if "noise" in options:
        options["noise"] = secagg.Noise(*options["noise"])
    args = replace(ARGS, metrics=options.pop("metrics", ARGS.metrics))
    experiment = federation.Experiment(Classifier, sites, args=args, **options)
    result = experiment.run(rounds, resume="out" in options, progress=False)
    return {
        "model": torch.cat([each.ravel() for each in result.parameters.values()]).tolist(),
        "table": result.table.to_dict("list"),
    }
