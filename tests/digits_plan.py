"""A real plan and real data for the tests of training and federation."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from secagg.training import TrainingPlan


@cache
def _digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def digits(sizes):
    """A dataset per name, of the given sizes, with no row in common."""
    images, labels = _digits()
    data, start = {}, 0
    for name, size in sizes.items():
        data[name] = TensorDataset(images[start : start + size], labels[start : start + size])
        start += size
    return data


class Digits(TrainingPlan):
    def init_model(self):
        model = nn.Sequential()
        model.body = nn.Linear(64, self.model_args.get("width", 8))
        if self.model_args.get("batch_norm"):
            model.norm = nn.BatchNorm1d(model.body.out_features)
        model.act = nn.Tanh()
        model.head = nn.Linear(model.body.out_features, 10)
        return model

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.3)

    def training_data(self, data):
        return data

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


class Personal(Digits):
    persistent = ("head",)


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
