"""Under a budget, nothing that a server can ask shows whether a row made a step fail."""

from dataclasses import replace

import pytest
import torch
from digits_plan import Digits, Personal, digits
from torch.utils.data import DataLoader

from secagg import Budget, Noise, UsageError
from secagg._node.node_file import NodeFile
from secagg.training import DifferentialPrivacy, JointPrivacy
from secagg.training._wire.packing import Packing

DATA = {"a": 12, "b": 8, "c": 10}
LOCAL = {"privacy": DifferentialPrivacy(noise_multiplier=4, max_grad_norm=1), "epochs": 1}
JOINT = {
    "privacy": JointPrivacy(noise_multiplier=4, max_grad_norm=1, max_rows=12),
    "learning_rate": 1,
}
FAIL = {"fail": True}


def budget(folder, name):
    return {"budget": Budget(10, 1e-5, folder / f"{name}.ledger")}


class Unreadable(Digits):
    def training_data(self, data):
        if self.model_args.get("fail"):
            self.model.head.bias.data += 1e6 * data.tensors[1][0] + 1e6
            raise KeyError("patient 4711")
        return DataLoader(data, batch_size=5, drop_last=True)


def seen(reply):
    """All of a reply that does not differ from request to request."""
    return replace(reply, state_id=bool(reply.state_id) and "some", upload=bytes(len(reply.upload)))


@pytest.mark.parametrize("args", [LOCAL, JOINT], ids=["local", "joint"])
def test_unreadable_rows_change_neither_the_reply_nor_the_weight(sites, args):
    def second_round(model_args):  # The server names no state, in which a count could be kept.
        federation = sites(Unreadable, data=digits(DATA), rules=budget)
        federation.round(federation.request(args=args))
        result = federation.round(federation.request(2, args=args, model_args=model_args))
        assert result.parameters["head.bias"].abs().max() < 100
        reply = federation.reply(federation.request(3, args=args, model_args=model_args))
        return seen(reply), result.samples, result.epsilon, federation.a.secagg.failures

    assert second_round(FAIL) == second_round({})


def test_unreadable_rows_leave_local_dp_sgd_all_its_noise(sites):
    federation = sites(Unreadable, data=digits(DATA), rules=budget)
    assert federation.reply(federation.request(args=LOCAL)).ok
    request = federation.request(2, args=LOCAL, model_args=FAIL | {"width": 40})
    assert federation.reply(request).ok
    moved = federation.a.last_round.parameters["body.weight"] - request.parameters["body.weight"]
    assert float(moved.std()) == pytest.approx(0.3 * 4 / 6 * 2**0.5, rel=0.08)


@pytest.mark.parametrize("args", [LOCAL, JOINT], ids=["local", "joint"])
def test_rows_that_were_never_read_and_cannot_be_counted_are_a_failure(sites, args):
    federation = sites(Unreadable, data=dict.fromkeys(DATA, "/path/to/rows"), rules=budget)
    reply = federation.reply(federation.request(args=args, model_args=FAIL))
    assert (reply.outcome, reply.step, federation.a.secagg.failures) == ("failed", None, 1)


@pytest.mark.parametrize("args", [LOCAL, JOINT], ids=["local", "joint"])
def test_the_trial_step_does_not_show_the_first_rows_length(sites, args):
    class Sequences(Digits):
        def training_step(self, batch):
            if batch[0].shape[1] > self.model_args["longest"]:
                raise IndexError("the sequence is too long")
            return super().training_step([batch[0].mean(1), batch[1]])

    data = {
        name: torch.utils.data.TensorDataset(torch.rand(rows, 7, 64), torch.zeros(rows).long())
        for name, rows in DATA.items()
    }
    federations = (sites(Sequences, data=data, rules=budget) for _ in range(2))
    fits, too_long = (
        each.reply(each.request(args=args, model_args={"longest": longest}))
        for each, longest in zip(federations, (7, 6), strict=True)
    )
    assert fits.ok
    assert seen(too_long) == seen(fits)


@pytest.mark.parametrize("model_args", [{}, FAIL], ids=["trained", "failed"])
def test_a_later_refusal_does_not_show_a_hidden_failure(sites, model_args):
    class Fragile(Unreadable, Personal):
        pass

    federation = sites(Fragile, data=digits(DATA), rules=budget)
    ids = federation.round(federation.request(model_args=model_args), noise=Noise(4, 1)).state_ids
    request = federation.open(federation.request(2, args=LOCAL), state_ids=ids).request_for("a")
    assert federation.a.check(request).step == "load_state"


def test_a_budget_does_not_go_on_from_dp_sgd_that_it_never_counted(sites):
    federation = sites(Personal, data=digits(DATA), rules={})
    ids = federation.round(federation.request(args=LOCAL)).state_ids
    file = NodeFile.open(federation.folder / "a.db")
    file.replace_rules(replace(file.rules, **budget(federation.folder, "a")))
    request = federation.open(federation.request(2, args=LOCAL), state_ids=ids).request_for("a")
    assert federation.started("a").run(request).step == "load_state"


@pytest.mark.parametrize("field", ["bundled", "extreme"])
def test_nothing_is_repacked_after_its_rows_were_clipped(field):
    with pytest.raises(UsageError, match="with noise"):
        Packing(mode="joint", **{field: ["head.bias"]})


@pytest.mark.parametrize(("device", "is_warned"), [("cuda", True), ("cpu", False)])
def test_a_site_with_a_budget_warns_that_cuda_cannot_hide_every_failure(
    sites, caplog, device, is_warned
):
    federation = sites(data=digits(DATA), rules=budget)
    federation.a._device = torch.device(device)  # The warning comes before the device is used.
    federation.reply(federation.request(), noise=Noise(multiplier=4, clip_norm=1))
    assert ("epsilon does not cover that" in caplog.text) == is_warned
