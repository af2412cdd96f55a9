"""What privacy costs in accuracy: logistic regression on scikit-learn's digits, at epsilon 1.

Every form takes 40 full-batch steps from zero, on 1,440 rows, and is scored on the other 357.
Each has the best of the rates 0.25 to 8 in a NumPy trial with other seeds.
"""

import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from secagg import noise_multiplier
from secagg.federation import Experiment
from secagg.training import (
    DifferentialPrivacy,
    JointPrivacy,
    TrainingArgs,
    TrainingNode,
    TrainingPlan,
    TrainingRequest,
)

SITES, ROWS, STEPS, SEEDS = 10, 144, 40, 5
NOISE = {
    "noise_multiplier": noise_multiplier(epsilon=1, delta=1e-5, rounds=STEPS),
    "max_grad_norm": 1,
}
RATE, RATE_ALONE = 4, 2


class Logistic(TrainingPlan):
    def init_model(self):
        model = nn.Linear(64, 10)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        return model

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1)

    def training_data(self, data):
        return TensorDataset(*data)

    def validation_data(self, data):
        """An experiment needs a score. This one is of a made-up row, and is not used."""
        return TensorDataset(torch.zeros(1, 64), torch.zeros(1).long())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


def federated(images, labels, **args):
    parts = zip(images.split(ROWS), labels.split(ROWS), strict=True)
    data = {f"site{number}": part for number, part in enumerate(parts)}
    result = Experiment(Logistic, data, args=TrainingArgs(batch_size=ROWS, **args)).run(STEPS)
    return result.parameters, result.epsilon


def joint(images, labels, folder):
    privacy = JointPrivacy(**NOISE, max_rows=ROWS)
    return federated(images, labels, privacy=privacy, learning_rate=RATE)


def alone(images, labels, folder):
    privacy = DifferentialPrivacy(**NOISE)
    return federated(images, labels, privacy=privacy, learning_rate=RATE_ALONE)


def curator(images, labels, folder):
    node = TrainingNode("curator", (images, labels), plans=[Logistic], state=folder, policy="off")
    privacy = DifferentialPrivacy(**NOISE)
    args = TrainingArgs(epochs=STEPS, batch_size=len(labels), learning_rate=RATE, privacy=privacy)
    start = Logistic().shared_parameters()
    assert node.run(TrainingRequest(round=1, plan="Logistic", parameters=start, args=args)).ok
    return node.last_round.parameters, node.last_round.metrics["privacy/epsilon"]


def test_joint_dp_sgd_matches_a_trusted_curator(report, tmp_path):
    pixels, digits = load_digits(return_X_y=True)
    # Each image is centred on its own mean: one over all images would cost privacy.
    images = torch.tensor((pixels - pixels.mean(1, keepdims=True)) / 16, dtype=torch.float32)
    labels, means = torch.tensor(digits), {}
    for form in joint, curator, alone:
        scores = []
        for seed in range(SEEDS):
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            used, held_out = order[: SITES * ROWS], order[SITES * ROWS :]
            parameters, epsilon = form(images[used], labels[used], tmp_path / str(seed))
            assert 0.99 < epsilon <= 1
            outputs = nn.functional.linear(images, parameters["weight"], parameters["bias"])
            scores.append(100 * (outputs.argmax(1) == labels)[held_out].double().mean().item())
        means[form] = statistics.mean(scores)
        report(f"digits at epsilon 1, {form.__name__}: accuracy", means[form], "%")
        report(f"digits at epsilon 1, {form.__name__}: deviation", statistics.stdev(scores), "%")
    report("joint DP-SGD under a curator", means[curator] - means[joint], "points", at_most=1.5)
    report("joint DP-SGD over sites alone", means[joint] - means[alone], "points", at_least=8)
