"""Five nodes train a small network on handwritten digits, with and without protection.

The data is the UCI set of Alpaydin and Kaynak, as it ships with scikit-learn.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from secagg.federation import Experiment
from secagg.training import TrainingPlan

ROUNDS = 15
SHARES = {"node1": 0.10, "node2": 0.15, "node3": 0.20, "node4": 0.25, "node5": 0.30}


class Digits(TrainingPlan):
    def init_model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def training_data(self, data):
        return data

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.model(images), labels)


def split_digits():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    rows = np.random.default_rng(0).permutation(len(labels))
    ends = (np.cumsum(list(SHARES.values())) * len(rows)).astype(int)
    parts = np.split(rows, ends[:-1])
    return {n: TensorDataset(images[p], labels[p]) for n, p in zip(SHARES, parts, strict=True)}


def main():
    torch.set_num_threads(1)  # The network is too small to gain from more.
    data = split_digits()
    results = {}
    for label, options in (("plain", {"scheme": "plain"}), ("secure", {"bits": 16})):
        print(f"Training on {len(data)} nodes for {ROUNDS} rounds: {label} averaging", flush=True)
        results[label] = Experiment(Digits, data, **options).run(ROUNDS)
    secure, plain = results["secure"].table[1:], results["plain"].table[1:]

    print(f"\n{'cost of a round':<40}{'bits=16':>10}{'plain':>10}{'extra':>10}")
    for label, column, scale in (
        ("upload per node (kB)", "upload_bytes", 1e-3 / len(data)),
        ("aggregating, all parties (ms)", "aggregation_seconds", 1e3),
    ):
        ours, theirs = secure[column].mean() * scale, plain[column].mean() * scale
        print(f"  {label:<38}{ours:>10.1f}{theirs:>10.1f}{ours - theirs:>+10.1f}")

    print(f"\n{'accuracy on held-out rows':<40}{'bits=16':>10}{'plain':>10}")
    for round in (1, 2, 5, 10, ROUNDS):
        pair = secure["accuracy"][round], plain["accuracy"][round]
        print(f"{f'  after round {round}':<40}{pair[0]:>10.3f}{pair[1]:>10.3f}")
    if pair[0] < max(pair[1] - 0.01, 0.95):
        raise SystemExit("The secure run learnt less than it should; please report this.")
    print("\nIn the secure run the aggregator saw sums only: no node's weights, size or accuracy.")


if __name__ == "__main__":
    main()
