"""A whole study: its bytes in both directions, a site's CPU time, and accuracy with patches."""

import statistics
import time
from pydoc_data.topics import topics
from typing import ClassVar

import pytest
import torch
from large_study import SITES, VALUES, Study
from rounds import Parties, update
from torch import nn
from torch.utils.data import TensorDataset

from secagg.federation import Experiment, FedAdam
from secagg.training import TrainingArgs, TrainingPlan

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(("bits", "target"), [(16, 4.1), (8, 2.1)])
@pytest.mark.parametrize("strategy", ["fedavg", "fedadam"])
def test_a_studys_bytes(report, tmp_path, strategy, bits, target):
    table = Study(tmp_path).run(3, strategy=strategy, bits=bits)
    most = (table["download_bytes"] + table["upload_bytes"])[2:].max() / SITES / VALUES
    report(f"a study, {strategy}, bits={bits}: down plus up", most, "B a value", at_most=target)


@pytest.mark.parametrize("handshake", [False, True])
def test_a_study_sites_time(report, tmp_path, handshake):
    """A round is the request to train and the request to score. `protect` runs between rounds."""
    study, values = Study(tmp_path, handshake=handshake), update(VALUES)
    parties = Parties(tmp_path, SITES, handshake=handshake)
    if handshake:
        parties.shake_hands()
    join, protect = parties.protecting(values, **parties.sized(values))
    rounds, protects = [], []

    def measure():
        rounds.append(list(study.seconds.values()))
        study.seconds.clear()
        for _ in range(SITES):
            joined, start = join(), time.process_time()
            protect(joined)
            protects.append(time.process_time() - start)

    study.run(5, measure, bits=16)
    if not handshake:  # With one, the end of the run has closed the last round already.
        measure()
    site = statistics.median(seconds for round in rounds[-4:] for seconds in round)
    label = "a study's site under a handshake" if handshake else "a study's site"
    report(f"{label}: CPU time for a round", 1e9 * site / VALUES, "ns a value")
    report(f"{label} / protect", site / statistics.median(protects), at_most=4)


CONTEXT, WIDTH, ROUNDS, SEEDS = 32, 48, 20, 5


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.letters(text) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


class NextLetter(TrainingPlan):
    higher_is_better: ClassVar = {"loss": False}

    def init_model(self):
        return Transformer()

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1)

    def training_data(self, data):
        return TensorDataset(data)

    def training_step(self, batch):
        (text,) = batch
        return nn.functional.cross_entropy(self.model(text[:, :-1]).transpose(1, 2), text[:, 1:])

    def testing_step(self, batch):
        return {"loss": self.training_step(batch)}


@pytest.mark.filterwarnings("ignore:at bits=8")
def test_a_language_model_under_fedadam(report):
    """Each site has a tenth of Python's help texts, and so topics of its own.

    The rates are the best of three settings in plain runs with the first seed.
    """
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    letters = torch.tensor(list(text.encode("ascii", "ignore")))
    rows = letters.unfold(0, CONTEXT + 1, CONTEXT)
    data = {f"site{number}": part for number, part in enumerate(rows.chunk(SITES))}
    args = TrainingArgs(num_updates=4, batch_size=16, validation_ratio=0.05, metrics="loss")

    def losses(**options):
        for seed in range(SEEDS):
            strategy = FedAdam(learning_rate=0.01, beta1=0.5)
            experiment = Experiment(
                NextLetter, data, args=args, strategy=strategy, seed=seed, **options
            )
            table = experiment.run(ROUNDS, progress=False).table
            assert table["loss"][ROUNDS] < 0.6 * table["loss"][0]
            yield table["loss"][ROUNDS]

    plain = list(losses(scheme="plain"))
    report("language model, FedAdam, plain: held-out loss", statistics.mean(plain), "nats")
    for bits in 16, 8:
        gaps = [
            100 * (own / other - 1) for own, other in zip(losses(bits=bits), plain, strict=True)
        ]
        label = f"language model, FedAdam, bits={bits}: loss over plain's"
        report(f"{label}, mean", statistics.mean(gaps), "%", at_most=0.5)
        report(f"{label}, worst seed", max(gaps), "%")
