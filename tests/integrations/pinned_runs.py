"""Parties of a pinned study, set up by the commands, and what they hold after a run."""

import torch
from safetensors.torch import load_file

from secagg import Terms
from secagg._cli import main
from secagg._node.site_folder import SiteFolder
from secagg._study.record import StudyRecord

PLAN = """
import torch
from secagg.training import TrainingPlan


class Net(TrainingPlan):
    def init_model(self):
        return torch.nn.Linear(20, 2)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.5)

    def training_data(self, path):
        rows = torch.load(path)
        return torch.utils.data.TensorDataset(rows, (rows[:, :3].sum(1) > 0).long())

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
"""
STUDY = """
title = "Signs"

[training]
plan = "plan.py:Net"
rounds = 2
strategy = "fedavgm"
args = { epochs = 3 }
"""


def secagg(*arguments):
    assert main([str(each) for each in arguments]) == 0


def agree_on_a_plan(server, configs):
    """`server` is a folder. It gets server.key, plan.py and study.terms, which the sites accept."""
    terms, plan = server / "study.terms", server / "plan.py"
    plan.write_text(PLAN)
    (server / "study.toml").write_text(STUDY)
    secagg("identity", "server", "-o", server / "server.key")
    for config in configs:
        secagg("site", config.stem, "-o", config)
    keys = [config.with_suffix(".pub") for config in configs]
    options = ["--aggregator", server / "server.pub", "--study", server / "study.toml"]
    secagg("terms", *keys, *options, "-o", terms)
    agreed = ["--plan", plan, "--fingerprint", Terms.load(terms).fingerprint]
    for seed, config in enumerate(configs):
        data = config.with_suffix(".pt")
        torch.save(torch.randn(200, 20, generator=torch.Generator().manual_seed(seed)), data)
        secagg("accept", terms, "--site", config, "--data", data, *agreed)


def assert_sites_hold_the_last_model(configs, terms, run):
    fingerprint, last = Terms.load(terms).fingerprint, load_file(run / "last.safetensors")
    states = [
        StudyRecord(SiteFolder.load(config).state, fingerprint).state("training")
        for config in configs
    ]
    (digest,) = {state.digest for state in states}
    assert (run / f"states/training/{digest.hex()}.state").exists()
    held = states[0].part("model").leaves(copy=True, library="torch:cpu")
    torch.testing.assert_close(held, last, rtol=0, atol=0)
