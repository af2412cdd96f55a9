"""What went into the training and experiment files in fixtures/v1."""

import torch
from stored_rounds import BY_NAME, V1
from torch import nn
from torch.utils.data import TensorDataset

from secagg.federation import Experiment
from secagg.training import TrainingArgs, TrainingNode, TrainingPlan, TrainingRequest, zero_controls

FOLDER = V1 / "training"
SOURCE = "# a plan's source\n"
ARGS = TrainingArgs(num_updates=2, batch_size=4, validation_ratio=0.25, seed=0)
DATA = {name: torch.linspace(-1, end, 16).reshape(8, 2) for end, name in enumerate("abc", start=1)}


class Tiny(TrainingPlan):
    persistent = ("1",)

    def init_model(self):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_data(self, data):
        return TensorDataset(data, (data[:, 0] > 0).long())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


def node_a(folder):
    party = BY_NAME["lom"].new_node("a", folder)
    return TrainingNode(
        "a", DATA["a"], state=folder / "states", secagg=party, policy="allowed", plans=[Tiny]
    )


def request(number):
    plan = Tiny()
    parameters = {name: torch.full_like(it, 0.5) for name, it in plan.shared_parameters().items()}
    return TrainingRequest(
        round=number, plan="Tiny", parameters=parameters, aux=zero_controls(plan), args=ARGS
    )


def experiment(out):
    return Experiment(Tiny, DATA, args=ARGS, strategy="fedavgm", out=out)


def read(name):
    return (FOLDER / name).read_bytes()
