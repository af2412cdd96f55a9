"""Three nodes run two rounds of SCAFFOLD with a local layer, with and without protection."""

import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Aggregator, Identity, Node, Rules, Terms, drive
from secagg.training import (
    TrainingArgs,
    TrainingCollector,
    TrainingNode,
    TrainingPlan,
    TrainingRequest,
    zero_controls,
)

ROWS = {"a": slice(0, 300), "b": slice(300, 900), "c": slice(900, None)}
ARGS = TrainingArgs(epochs=2, validation_ratio=0.2, seed=0)
ROUNDING = 1e-6  # A few float32 steps for values near 1.


class Digits(TrainingPlan):
    persistent = ("head",)  # Each node keeps its own last layer.

    def init_model(self):
        model = nn.Sequential()
        model.body = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
        model.head = nn.Linear(32, 10)
        return model

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.2)

    def training_data(self, data):
        images, labels = data
        return TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.model(images), labels)


def train(folder, *, secure):
    images, labels = load_digits(return_X_y=True)
    ids = {name: Identity.generate(name) for name in (*ROWS, "hub")}
    terms = Terms([ids[name].public for name in ROWS], ids["hub"].public, handshake=True)
    rules = Rules(terms=terms.fingerprint, validation_ratio=0.2, sums=["scaffold"])
    session = terms.new_session()
    hub = Aggregator(session, ids["hub"]) if secure else None
    nodes = {}
    for name, rows in ROWS.items():
        party = Node.create(folder / f"{name}.db", session, ids[name], rules=rules)
        nodes[name] = TrainingNode(
            name,
            (images[rows], labels[rows]),
            plans=[Digits],
            state=folder / name,
            **({"secagg": party} if secure else {"policy": "off"}),
        )

    def exchange(messages):  # A real transport would carry these bytes.
        for name, message in messages.items():
            yield name, nodes[name].handle(message)

    if secure:
        drive(hub.handshake(), exchange)  # fresh keys for this run

    torch.manual_seed(0)
    plan = Digits()
    parameters, controls, state_ids = plan.shared_parameters(), zero_controls(plan), {}
    for round in (1, 2):
        request = TrainingRequest(
            round=round, plan="Digits", parameters=parameters, aux=controls, args=ARGS
        )
        collector = TrainingCollector(request, hub, cohort=list(ROWS), state_ids=state_ids)
        result = drive(collector, exchange)
        parameters, state_ids = result.parameters, result.state_ids
        controls = {name: controls[name] + change for name, change in result.aux.items()}
        accuracy = result.metrics["local/accuracy"]
        print(f"{'secure' if secure else 'plain '} round {round}: accuracy {accuracy:.3f}")
    if secure:
        for node in nodes.values():
            node.secagg.erase_keys()
    return {**parameters, **controls}


def main():
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        secure, plain = train(Path(one), secure=True), train(Path(other), secure=False)
    gap = max(float((secure[name] - plain[name]).abs().max()) for name in plain)
    print(f"largest difference in weights and control variates: {gap:.1e}")
    if gap > ROUNDING:
        sys.exit("that is more than float32 rounding explains")


if __name__ == "__main__":
    main()
