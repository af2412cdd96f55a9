"""FLamby's Fed-Heart-Disease benchmark with FedAvg: plain averaging, LOM and Joye-Libert.

    python examples/heart_disease.py FOLDER

FOLDER holds the four processed.*.data files of: Janosi, Steinbrunn, Pfisterer and Detrano (1988),
Heart Disease, UCI Machine Learning Repository, CC BY 4.0. FLamby's result is 0.748 +- 0.027.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

from secagg import SecaggError
from secagg.federation import Experiment
from secagg.training import TrainingArgs, TrainingPlan

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
SCHEMES = ("plain", "lom", "jl")
SEEDS = (42, 43, 44, 45, 46)
ROUNDS = 15
LEVELS = {2: (2, 3, 4), 6: (1, 2)}  # chest pain and resting ECG, each without its first level
LABEL = 13


class LogisticRegression(TrainingPlan):
    output_kind = "logits"

    def init_model(self):
        return nn.Linear(13, 1)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.001)

    def training_data(self, data):
        return data["train"]

    def validation_data(self, data):
        return data["test"]

    def training_step(self, batch):
        features, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self.model(features), labels)


def load_hospital(folder, name):
    table = pd.read_csv(folder / f"processed.{name}.data", header=None, na_values="?")
    table = table.drop(columns=[10, 11, 12]).dropna()
    one_hot = [table[column] == level for column, levels in LEVELS.items() for level in levels]
    features = np.column_stack([table.drop(columns=[*LEVELS, LABEL]), *one_hot])
    labels = (table[[LABEL]] > 0).to_numpy()
    # Switzerland has too few healthy patients to stratify.
    train, test = train_test_split(
        np.arange(len(table)),
        train_size=0.66,
        random_state=43,
        stratify=None if name == "switzerland" else labels,
    )
    features = (features - features[train].mean(0)) / (features[train].std(0, ddof=1) + 1e-9)
    x, y = torch.tensor(features, dtype=torch.float32), torch.tensor(labels, dtype=torch.float32)
    return {"train": TensorDataset(x[train], y[train]), "test": TensorDataset(x[test], y[test])}


def accuracy(hospitals, scheme, seed):
    args = TrainingArgs(num_updates=100, batch_size=4)
    experiment = Experiment(LogisticRegression, hospitals, scheme=scheme, seed=seed, args=args)
    return experiment.run(ROUNDS).score


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the four processed.*.data files are")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more.
    hospitals = {name: load_hospital(arguments.folder, name) for name in HOSPITALS}
    for name, rows in hospitals.items():
        print(f"{name}: {len(rows['train'])} training rows, {len(rows['test'])} test rows")

    print("seed", *(f"{scheme:>6}" for scheme in SCHEMES))
    scores = []
    for seed in arguments.seeds:
        scores.append([accuracy(hospitals, scheme, seed) for scheme in SCHEMES])
        print(f"{seed:4}", *(f"{score:.4f}" for score in scores[-1]), flush=True)
    print("mean", *(f"{score:.4f}" for score in np.mean(scores, axis=0)))


if __name__ == "__main__":
    try:
        main()
    except (OSError, SecaggError) as error:
        sys.exit(f"error: {error}")
