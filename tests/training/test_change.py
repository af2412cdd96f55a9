"""`TrainingResult.change` is the mean change before any cast, however the tensors travelled."""

import pytest
import torch
from digits_plan import Digits
from torch import nn

from secagg import Noise
from secagg.training import JointPrivacy


class Varied(Digits):
    """It has frozen tensors, small and large, tied ones, a counter and a mask of infinities."""

    def init_model(self):
        frozen, shared = nn.Linear(64, 20).requires_grad_(False), nn.Linear(20, 20)
        model = nn.Sequential(frozen, shared, nn.Tanh(), shared)
        model.register_buffer("mask", torch.full((20, 20), -torch.inf).triu(1))
        model.register_buffer("counter", torch.tensor(7))
        return model


class Half(Digits):
    def init_model(self):
        return super().init_model().bfloat16()

    def training_step(self, batch):
        return super().training_step((batch[0].bfloat16(), batch[1]))


JOINT = {"privacy": JointPrivacy(noise_multiplier=1, max_grad_norm=1, max_rows=100)}
NO_SCORES = {"validate_global": False, "validate_local": False}


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ({}, {"secure": False}),
        ({}, {}),
        ({}, {"bits": 16}),
        ({}, {"noise": Noise(1, 1)}),
        (JOINT | {"learning_rate": 0.5}, {}),
    ],
    ids=["plain", "exact", "sized", "noised", "joint"],
)
def test_the_change_takes_the_model_to_the_mean(sites, args, options):
    federation = sites(Varied, policy="allowed")
    request = federation.request(args=args)
    result = federation.round(request, **options)
    assert list(result.change) == list(request.parameters)
    for name, before in request.parameters.items():
        change = result.change[name]
        assert change.dtype == (torch.float64 if name == "counter" else torch.float32)
        torch.testing.assert_close(before + change, result.parameters[name].to(change.dtype))
        assert change.any() == name.startswith(("1.", "3.")), name


@pytest.mark.filterwarnings("ignore:an exact sum of 16-bit")
@pytest.mark.parametrize("secure", [False, True])
def test_the_change_of_a_bfloat16_model_is_not_cast(sites, secure):
    federation = sites(Half, policy="allowed")
    request = federation.request(args=NO_SCORES)
    result = federation.round(request, secure=secure)
    records = [node.last_round for node in federation.nodes.values()]
    for name, before in request.parameters.items():
        total = sum(each.samples * each.parameters[name].double() for each in records)
        expected = total / result.samples - before
        torch.testing.assert_close(result.change[name], expected.float(), rtol=1e-6, atol=1e-8)
