"""What a server can see of a training node, and what the node's code is shown."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from digits_plan import Digits, digits
from torch import nn
from torch.utils.data import TensorDataset

from secagg import Budget, DropoutError, Noise, drive
from secagg._codec import wire
from secagg._codec.container import unpack
from secagg._codec.kinds import Kind
from secagg._parties.responder import Responder
from secagg.training import DifferentialPrivacy, JointPrivacy, TrainingReply
from secagg.training._site.kept import KeptStore

RULES = {"validation_ratio": 0.2}
SCORED = {"validation_ratio": 0.2, "metrics": "entropy"}


def budget(folder, name):
    return {"budget": Budget(1, 1e-5, folder / f"{name}.ledger")}


class Picky(Digits):
    """The server's model_args decide that every site but the smallest has no score."""

    def training_data(self, data):
        self.is_large = len(data) > 50
        return data

    def testing_step(self, batch):
        if self.is_large and self.model_args["by"] == "error":
            raise IndexError("a label is out of range")
        unfit = 1e15 if self.model_args["by"] == "overflow" else torch.nan
        return {"entropy": unfit if self.is_large else 0.125}


@pytest.mark.parametrize("by", ["error", "overflow", "nan"])
@pytest.mark.parametrize("bits", [None, 16])
def test_a_server_cannot_take_sites_out_of_the_metrics_sum(sites, by, bits):
    federation = sites(Picky, rules=RULES)
    request = federation.request(args=SCORED, model_args={"by": by}, spoilable_metrics=True)
    collector = federation.open(request, bits=bits)
    result = federation.drive(collector)
    assert (result.metrics_spoiled, result.metrics, result.nodes) == (True, {}, tuple("abc"))
    assert not torch.equal(result.parameters["head.bias"], request.parameters["head.bias"])
    (raw,) = collector._sum.finish(False).aux.values()
    assert raw.abs().min() > 1e6
    assert [node.secagg.failures for node in federation.nodes.values()] == [1, 0, 1]


@pytest.mark.parametrize("by", ["error", "overflow"])
def test_under_the_released_layout_a_missing_score_fails_the_step(sites, by):
    federation = sites(Picky, rules=RULES)
    request = federation.request(args=SCORED, model_args={"by": by}, train=False, report=True)
    with pytest.raises(DropoutError, match="the site failed"):
        federation.round(request)
    assert [node.secagg.failures for node in federation.nodes.values()] == [1, 0, 1]


def test_both_layouts_give_the_same_scores(sites):
    federation, args = sites(rules=RULES), {"validation_ratio": 0.2, "metrics": ["accuracy"]}
    released, spoilable = (
        federation.round(federation.request(n, args=args, train=False, report=True, **layout))
        for n, layout in enumerate([{}, {"spoilable_metrics": True}])
    )
    assert released.scored_rows == spoilable.scored_rows == {"global/accuracy": 45}
    assert (released.metrics, released.scored_nodes) == (spoilable.metrics, spoilable.scored_nodes)


def test_a_site_with_a_budget_never_spoils(sites):
    federation = sites(Picky, rules=lambda folder, name: RULES | budget(folder, name))
    args = SCORED | {"privacy": DifferentialPrivacy(noise_multiplier=20, max_grad_norm=1)}
    request = federation.request(args=args, model_args={"by": "error"}, spoilable_metrics=True)
    result = federation.round(request)
    assert (result.metrics_spoiled, result.metrics, federation.a.secagg.failures) == (False, {}, 0)


class Balanced(Digits):
    reads = 0

    def init_model(self):
        model = super().init_model()
        model.register_buffer("positives", torch.ones(1))
        return model

    def training_data(self, data):
        type(self).reads += 1
        self.model.positives.fill_(float((data.tensors[1] == 1).sum()))
        return data


def test_no_reply_shows_whether_the_server_has_guessed_a_statistic(sites):
    federation = sites(Balanced, rules=budget)
    truth = int((federation.data["a"].tensors[1] == 1).sum())
    args = {"privacy": DifferentialPrivacy(noise_multiplier=30, max_grad_norm=1)}
    for number, guess in enumerate([truth, truth + 1]):
        model = Balanced().shared_parameters() | {"positives": torch.tensor([float(guess)])}
        assert federation.reply(federation.request(number, args=args, parameters=model)).ok
        assert federation.a.last_round.parameters["positives"] == guess


def test_a_cost_that_the_budget_cannot_pay_is_refused_before_any_row_is_read(sites, monkeypatch):
    def reply(number, noise):
        privacy = DifferentialPrivacy(noise_multiplier=noise, max_grad_norm=1)
        return federation.reply(federation.request(number, args={"privacy": privacy}))

    monkeypatch.setattr(Balanced, "reads", 0)
    federation = sites(Balanced, rules=budget)
    assert (reply(1, 1e-3).outcome, Balanced.reads) == ("refused", 0)
    assert (reply(2, 30).ok, Balanced.reads) == (True, 1)
    assert reply(3, 1.5).outcome == "refused"  # which only the count of rows could show
    assert federation.a.secagg.failures == 0


@pytest.mark.parametrize(
    "privacy",
    [
        DifferentialPrivacy(noise_multiplier=1e-3, max_grad_norm=1),
        DifferentialPrivacy(noise_multiplier=30, max_grad_norm=1),
        JointPrivacy(noise_multiplier=30, max_grad_norm=1, max_rows=100),
    ],
    ids=["refused", "local", "joint"],
)
def test_dp_sgd_does_not_show_that_the_rows_have_never_been_read(sites, privacy):
    class Choking(Digits):
        def training_data(self, data):
            if (data.tensors[1] == 9).any():
                raise KeyError("patient 4711")
            return data

    def reply(has_rare_patient):
        images, labels = digits({"a": 100})["a"].tensors
        labels = labels % 2
        labels[17] = 9 if has_rare_patient else 1
        data = dict.fromkeys("abc", TensorDataset(images, labels))
        federation = sites(Choking, data=data, rules=lambda *site: RULES | budget(*site))
        federation.round(federation.request(args=RULES), noise=Noise(1e4, 1))
        args = RULES | {"privacy": privacy, "learning_rate": 1}
        seen = federation.reply(federation.request(2, args=args))
        return replace(seen, state_id=None, upload=bytes(len(seen.upload)))

    assert reply(True) == reply(False)


def test_two_copies_of_a_request_for_dp_sgd_are_paid_for_once(sites):
    federation = sites(rules=budget)
    args = {"privacy": DifferentialPrivacy(noise_multiplier=30, max_grad_norm=1)}
    message = federation.open(federation.request(args=args)).request_for("a").to_bytes()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: federation.started("a").handle(message), range(2))
    assert first == second
    assert len(federation.a.secagg.rules.budget.entries()) == 1


def test_a_later_sum_reads_its_update_only_once_no_retry_can_replace_it(sites, monkeypatch):
    def load(store, request_id):
        loaded.set()
        return original(store, request_id)

    federation = sites(sums={"model": lambda update: update.parameters})
    collector = federation.open(federation.request())
    federation.drive(collector)
    message = collector.open_sum("model").pending_messages()["a"]
    original, loaded = KeptStore.load, threading.Event()
    monkeypatch.setattr(KeptStore, "load", load)
    with ThreadPoolExecutor(1) as pool:
        with Responder(federation.a.secagg).one_at_a_time():  # as a retry of the training does
            reply = pool.submit(federation.a.handle, message)
            assert not loaded.wait(0.3)
        assert TrainingReply.from_bytes(reply.result()).ok


def test_a_state_does_not_show_whether_its_round_failed(sites):
    class Personal(Digits):
        persistent = ("head",)

        def init_model(self):
            model = super().init_model()
            model.head = nn.Linear(8, self.model_args["classes"])
            return model

    def later_reply(has_rare_patient):
        images, labels = digits({"a": 30})["a"].tensors
        labels = labels % 2
        labels[17] = 2 if has_rare_patient else 1
        data = dict.fromkeys("abc", TensorDataset(images, labels))
        federation = sites(Personal, data=data, rules=budget)
        first = federation.round(federation.request(model_args={"classes": 2}), noise=Noise(50, 1))
        request = federation.request(2, model_args={"classes": 3}, train=False)
        reply = federation.reply(request, state_ids=first.state_ids)
        return replace(reply, state_id=None, upload=b"")

    assert later_reply(True) == later_reply(False)


def test_a_plan_sees_model_args_in_the_order_that_the_digest_covers(sites):
    class Noting(Digits):
        def training_data(self, data):
            seen.append(list(self.model_args["scale"]))
            return data

    federation, seen = sites(Noting, rules={}), []
    request = federation.request(model_args={"scale": {"age": 0, "bmi": 1}})
    message = federation.open(request).request_for("a").to_bytes()
    fields, blobs = unpack(Kind.TRAINING_REQUEST, message)
    fields["model_args"]["scale"] = {"bmi": 1, "age": 0}
    sections = (wire.uint(len(each), 8) + each for each in (json.dumps(fields).encode(), *blobs))
    turned = message[: len(Kind.TRAINING_REQUEST.prefix())] + b"".join(sections)
    assert TrainingReply.from_bytes(federation.a.handle(turned)).ok
    assert seen == [["age", "bmi"]]


@pytest.mark.parametrize("lost", range(1, 5))
def test_a_lost_reply_is_sent_again_by_a_new_process(sites, lost):
    def exchange(messages):
        calls.append(messages)
        for name, message in messages.items():
            reply = federation.started(name).handle(message)
            if len(calls) == lost:
                assert federation.started(name).handle(message) == reply
            yield name, reply

    federation, calls = sites(session={"threshold": 2 / 3}), []
    assert drive(federation.open(federation.request(), bits=16), exchange).nodes == tuple("abc")
    assert len(calls) == 4
