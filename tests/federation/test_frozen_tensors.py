"""No tensor stops moving, or moves wrongly, without a word."""

import pytest
import torch
from study_sites import RULES, Sites
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Noise, UsageError
from secagg.federation import Experiment
from secagg.training import JointPrivacy, TrainingArgs, TrainingPlan

TOKENS = {name: torch.arange(40) + 10 * index for index, name in enumerate("abc")}
KEY = 2**61 + 1


class Sparse(TrainingPlan):
    """A site touches 4% of the embedding's rows."""

    def init_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 2))

    def init_optimizer(self):
        decay = self.model_args.get("decay", 0)
        return torch.optim.AdamW(self.model.parameters(), lr=0.1, weight_decay=decay)

    def training_data(self, data):
        return TensorDataset(data, data % 2)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


class Counting(Sparse):
    def init_model(self):
        model = super().init_model()
        model.register_buffer("seen", torch.zeros(1000))
        model.register_buffer("has_trained", torch.tensor(False))
        model.register_buffer("key", torch.tensor(KEY))
        return model

    def training_step(self, batch):
        self.model.seen[batch[0]] += 1
        self.model.has_trained.fill_(True)
        return super().training_step(batch)


class Thawing(Sparse):
    def init_model(self):
        model = super().init_model()
        model[0].requires_grad_(False)
        return model

    def init_optimizer(self):
        self.model.requires_grad_(self.model_args.get("thaws", True))
        self.model[1].requires_grad_(True)
        return super().init_optimizer()


def change(plan, **options):
    trained = Experiment(plan, TOKENS, **options).run(1).parameters
    return {
        name: trained[name].double() - each.double()
        for name, each in plan().shared_parameters().items()
    }


@pytest.mark.parametrize("bits", [None, pytest.param(16, marks=pytest.mark.long)])
@pytest.mark.filterwarnings("error:clipping")
def test_clipping_lets_an_embedding_train(bits):
    clipped, plain = (change(Sparse, strategy=name, bits=bits) for name in ("clipped", "fedavg"))
    assert (clipped["0.weight"] - plain["0.weight"]).norm() < 0.01 * plain["0.weight"].norm()


def test_the_rehearsals_made_up_sums_raise_no_alarm(tmp_path, recwarn):
    sites = Sites(tmp_path, TOKENS, RULES | {"sums": ["clipped"]}, plans=[Sparse])
    Experiment(Sparse, sites.remote(), strategy="clipped").run(0)
    assert not [each for each in recwarn if "clipping" in str(each.message)]


class Lookup(Sparse):
    def init_model(self):
        return nn.Embedding(1000, 2)


@pytest.mark.parametrize(
    ("plan", "decay", "name"),
    [(Sparse, 0.01, "0.weight"), (Counting, 0, "seen"), (Lookup, 0, "weight")],
)
def test_a_tensor_that_clipping_all_but_stops_is_named(plan, decay, name):
    with pytest.warns(RuntimeWarning, match=f"next to nothing of the changes of {name!r}"):
        change(plan, strategy="clipped", model_args={"decay": decay})


@pytest.mark.parametrize(("thaws", "most"), [(False, 0), (True, 0.2)])
def test_one_site_cannot_move_a_frozen_or_sparse_tensor_past_the_clipping(thaws, most):
    class Meddling(Sparse if thaws else Thawing):
        def training_data(self, data):
            if data is TOKENS["a"]:
                self.model[0].weight.data[:400] += 1000
            return super().training_data(data)

    with pytest.warns(RuntimeWarning, match="sent garbage"):
        moved = change(Meddling, strategy="clipped", model_args={"thaws": thaws})
    assert moved["0.weight"].abs().max() <= most


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "regsimagg"])
def test_booleans_and_large_integers_come_through(strategy):
    model = Experiment(Counting, TOKENS, strategy=strategy).run(1).parameters
    assert (model["has_trained"].item(), model["key"].item()) == (True, KEY)


@pytest.mark.parametrize(
    ("plan", "thaws", "name"),
    [(Thawing, True, "0.weight"), (Counting, False, "has_trained"), (Thawing, False, None)],
)
def test_what_a_round_with_noise_cannot_move_is_named(plan, thaws, name, caplog):
    change(plan, noise=Noise(0.01, 10), model_args={"thaws": thaws})
    said = [each.message for each in caplog.records if "a site warns" in each.message]
    assert [each.split("'")[1] for each in said] == ([name] if name else [])


def test_joint_dp_sgd_refuses_a_tensor_that_thaws_too_late():
    privacy = JointPrivacy(noise_multiplier=1, max_grad_norm=1, max_rows=40)
    with pytest.raises(UsageError, match=r"init_optimizer unfreezes '0\.weight'"):
        change(Thawing, args=TrainingArgs(privacy=privacy))
