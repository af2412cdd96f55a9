import math
import runpy
import struct
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from digits_plan import Digits, Personal, digits, same
from torch.utils.data import Subset

from secagg import PeerError, SecaggRound, UsageError
from secagg.training import (
    JsonLinesReceiver,
    MetricsStream,
    TrainingNode,
    TrainingReply,
    zero_controls,
)
from secagg.training._wire.messages import Upload, binding

HELD_OUT = {"validation_ratio": 0.2}


def test_the_result_is_the_mean_of_the_nodes_by_training_rows(sites):
    federation = sites()
    result = federation.round(federation.request(args=HELD_OUT, model_args={"batch_norm": True}))
    records = [node.last_round for node in federation.nodes.values()]
    assert [record.samples for record in records] == [80, 40, 60]
    assert result.samples == 180
    for name, tensor in result.parameters.items():
        mean = sum(r.parameters[name].double() * r.samples for r in records) / 180
        exact = mean if tensor.is_floating_point() else mean.round()
        torch.testing.assert_close(tensor, exact.to(tensor.dtype), rtol=0, atol=1e-7)
    for name in ("global/accuracy", "local/accuracy", "train/loss"):
        pooled = sum(r.metrics[name] * r.samples for r in records) / 180
        assert result.metrics[name] == pytest.approx(pooled)


def test_no_reply_holds_weights_sample_count_metrics_or_local_parameters(sites):
    class Watched(Personal):
        def init_optimizer(self):
            models.append(self.model)
            return super().init_optimizer()

    def leaks(reply, record):
        tensors = {
            **models[-1].state_dict(),
            **{k: v.double() for k, v in record.parameters.items()},
        }
        needles = {name: each.numpy().tobytes()[:16] for name, each in tensors.items()}
        needles |= {f"32/{k}": v.numpy().tobytes()[:16] for k, v in record.parameters.items()}
        needles |= {order: struct.pack(order, record.samples) for order in ("<q", ">q", "<d")}
        needles["count"] = b": %d}" % record.samples
        needles["field"] = b": %d," % record.samples
        needles["loss"] = struct.pack("<d", record.metrics["train/loss"] * record.samples)
        return {name for name, needle in needles.items() if needle in reply.to_bytes()}

    models = []
    federation = sites(Watched, data=digits({"a": 617, "b": 419, "c": 523}), policy="allowed")
    request = federation.request(aux=zero_controls(Watched()))
    collector = federation.open(request)
    for name, node in federation.nodes.items():
        assert leaks(node.run(collector.request_for(name)), node.last_round) == set()

    # The same search does find them in a plain reply, which still has nothing of the local layer.
    plain = federation.reply(request, secure=False)
    assert leaks(plain, federation.a.last_round) == {
        "32/body.weight",
        "32/body.bias",
        "count",
        "<d",
        "loss",
    }
    assert b"head" not in plain.to_bytes()


@pytest.mark.parametrize(
    ("policy", "secure", "reason"),
    [("forced", False, "forces secure aggregation"), ("off", True, "secure aggregation off")],
)
def test_a_request_against_the_policy_is_refused_with_the_reason(sites, policy, secure, reason):
    federation = sites(policy=policy)
    reply = federation.reply(federation.request(), secure=secure)
    assert (reply.outcome, reply.step, reply.upload) == ("refused", "check_policy", b"")
    with pytest.raises(PeerError, match=f"'a'.*{reason}"):
        federation.open(federation.request(), secure=secure).add(reply)
    with pytest.raises(UsageError, match=reason):
        federation.a.contribute(b"request" if secure else None, {"x": torch.ones(1)})


def test_a_node_without_a_secagg_party_must_opt_out(tmp_path):
    with pytest.raises(UsageError, match='policy="off"'):
        TrainingNode("a", None, state=tmp_path)


@pytest.mark.parametrize("field", ["parameters", "aux", "args"])
def test_a_node_that_was_sent_something_else_does_not_join(sites, field):
    federation = sites()
    request = federation.open(federation.request(aux=zero_controls(Digits()))).request_for("a")
    changed = {
        "parameters": {name: each + 1 for name, each in request.parameters.items()},
        "aux": {name: each + 1 for name, each in request.aux.items()},
        "args": replace(request.args, learning_rate=1e-9),
    }
    reply = federation.a.run(replace(request, **{field: changed[field]}))
    assert (reply.step, reply.upload) == ("join", b"")
    assert federation.a.run(request).ok


def test_a_round_is_protected_once(sites):
    federation = sites()
    assert federation.reply(federation.request()).ok
    again = federation.reply(federation.request())
    assert (again.outcome, again.step) == ("refused", "join")


@pytest.mark.parametrize(("round", "tag"), [(1, "retry"), (2, "train")])
def test_an_update_is_not_sent_again_under_another_tag_or_round(sites, round, tag):
    federation = sites()
    request = federation.request()
    assert federation.reply(request).ok
    again = federation.hub.open_round(round, like={}, tag=tag, model=binding(request))
    reply = federation.a.run(replace(request, secagg=bytes(again.request)))
    assert (reply.outcome, reply.step) == ("refused", "join")
    with pytest.raises(UsageError, match="once a round"):
        federation.open(request, tag="retry")


def test_a_range_that_the_operator_has_not_agreed_is_refused_whatever_the_data(sites):
    wide = {"model_args": {"width": 65}}  # Only large tensors rely on a clip.
    unset, agreed = sites(), sites(clip=8, max_weight=1000)
    for federation, options in [
        (unset, {"max_weight": 99}),
        (unset, {"max_weight": 100}),
        (agreed, {"max_weight": 999}),
        (agreed, {"max_weight": 1000, "clip": 7}),
    ]:
        reply = federation.reply(federation.request(**wide), **options)
        assert (reply.outcome, reply.step) == ("refused", "join")
    assert agreed.round(agreed.request(**wide), clip=8, max_weight=1000).samples == 225


@pytest.mark.parametrize("tag", ["local", "persistent"])
def test_local_layers_start_afresh_and_persistent_ones_go_on(sites, tag):
    class Plan(Digits):
        def init_model(self):
            model = super().init_model()
            torch.nn.init.ones_(model.head.bias)
            return model

        def init_optimizer(self):
            seen.append((self.model.head.bias.detach().clone(), self.model))
            return super().init_optimizer()

    seen = []
    setattr(Plan, tag, ["head"])
    federation = sites(Plan)
    first = federation.round(federation.request())
    assert set(first.parameters) == {"body.weight", "body.bias"}
    federation.round(federation.request(2), state_ids=first.state_ids)
    trained = seen[0][1].head.bias
    assert not torch.equal(trained, torch.ones(10))
    assert torch.equal(seen[3][0], trained if tag == "persistent" else torch.ones(10))


def test_a_failed_step_is_named_tells_nothing_and_leaves_the_state_usable(sites, caplog):
    class Fragile(Personal):
        def training_step(self, batch):
            if self.model_args.get("fail"):
                raise KeyError("patient 4711")
            return super().training_step(batch)

    federation = sites(Fragile)
    ids = federation.round(federation.request()).state_ids
    failed = federation.reply(federation.request(2, model_args={"fail": True}), state_ids=ids)
    assert (failed.outcome, failed.step, failed.state_id) == ("failed", "train", ids["a"])
    assert b"patient" not in failed.to_bytes()
    assert "patient 4711" in caplog.text
    reply = federation.reply(federation.request(2), state_ids=ids)
    assert reply.ok
    assert reply.wall_seconds > 0
    assert reply.cpu_seconds > 0


def test_no_upload_leaves_if_the_state_cannot_be_saved(sites):
    federation = sites()
    (federation.folder / "a").rmdir()
    reply = federation.reply(federation.request())
    assert (reply.step, reply.upload) == ("save_state", b"")
    assert str(federation.folder) not in reply.reason


def test_diverged_weights_stop_at_protect(sites):
    class Diverging(Digits):
        def training_step(self, batch):
            return super().training_step(batch) * float("nan")

    federation = sites(Diverging)
    reply = federation.reply(federation.request())
    assert (reply.step, reply.upload) == ("protect", b"")
    assert "body" in reply.reason


def test_a_node_keeps_the_last_two_states_of_each_lineage(sites):
    federation, ids = sites(Personal), []
    other = federation.reply(federation.request(0)).state_id
    for round in range(1, 5):
        state_ids = {"a": ids[-1]} if ids else {}
        ids.append(federation.reply(federation.request(round), state_ids=state_ids).state_id)
    assert {path.stem for path in (federation.folder / "a").iterdir()} == {other, *ids[-2:]}
    for gone in (ids[0], f"../a/{other}"):
        reply = federation.reply(federation.request(5), state_ids={"a": gone})
        assert (reply.step, reply.ok) == ("load_state", False)


def test_the_same_rows_are_held_out_every_round_and_never_trained_on(sites):
    class Rows(Digits):
        def training_step(self, batch):
            trained.update(batch[2].tolist())
            return super().training_step(batch)

        def testing_step(self, batch):
            held_out[-1].update(batch[2].tolist())
            return {"accuracy": 1.0}

    trained, held_out = set(), []
    federation = sites(Rows)
    federation.a.data.tensors += (torch.arange(100),)
    for round in (1, 2):
        held_out.append(set())
        assert federation.reply(federation.request(round, args={**HELD_OUT, "seed": round})).ok
    assert held_out[0] == held_out[1] == set(range(100)) - trained
    assert len(held_out[0]) == 20


def test_a_failed_validation_is_logged_and_counts_for_nothing(sites, caplog):
    class Picky(Digits):
        def testing_step(self, batch):
            if len(batch[0]) == 20:
                raise ValueError("no such luck")
            return {"rows": len(batch[0])}

    federation = sites(Picky)
    args = {**HELD_OUT, "metrics": ["rows"]}
    result = federation.round(federation.request(args=args))
    assert result.nodes == ("a", "b", "c")
    assert result.metrics["global/rows"] == pytest.approx((10 * 10 + 15 * 15) / 25)
    assert "no such luck" in caplog.text
    scored = federation.round(federation.request(args=args, train=False))
    assert scored.metrics["global/rows"] == result.metrics["global/rows"]
    mistyped = federation.request(2, args={**HELD_OUT, "metrics": "acuracy"}, train=False)
    assert (
        federation.nodes["b"].run(federation.open(mistyped).request_for("b")).step
        == "validate_global"
    )


@pytest.mark.parametrize("secure", [True, False])
def test_a_report_counts_the_rows_and_nodes_that_were_scored(sites, secure):
    class Uneven(Digits):
        def validation_data(self, data):
            return Subset(data, range(len(data) // 10 * 4))

        def testing_step(self, batch):
            if len(batch[0]) == 12:
                raise KeyError("patient 4711")
            return {"one": 1.0}

    data = digits({"a": 9, "b": 30, "c": 10, "d": 20})
    federation = sites(Uneven, data=data, policy="allowed")
    request = federation.request(args={"metrics": "one"}, train=False, report=True)
    result = federation.round(request, secure=secure)
    assert (result.scored_rows, result.scored_nodes) == ({"global/one": 12}, {"global/one": 2})
    assert isinstance(federation.nodes["b"].last_round.validation_error, KeyError)
    assert result.unscored == {
        "a": "the node has no held-out rows",
        "b": "its validation failed: the details are in the node's log",
    }


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.parametrize("wild", [math.nan, math.inf, 1e20])
def test_a_wild_metric_on_one_node_spoils_that_mean_only(sites, wild, secure):
    class Wild(Digits):
        def testing_step(self, batch):
            return {"loss": wild if len(batch[0]) == 20 else 1.0, "one": 1.0}

    federation = sites(Wild, policy="allowed")
    request = federation.request(args={**HELD_OUT, "metrics": ["loss", "one"]}, train=False)
    metrics = federation.round(request, secure=secure).metrics
    assert math.isnan(metrics["global/loss"])
    assert metrics["global/one"] == 1


def test_a_node_with_one_class_is_left_out_of_roc_auc(sites):
    federation = sites()
    federation.a.data.tensors = federation.a.data.tensors[0], torch.ones(100, dtype=torch.long)
    request = federation.request(args={**HELD_OUT, "metrics": "roc_auc"}, train=False)
    pooled = federation.round(request).metrics["global/roc_auc"]
    b, c = (federation.nodes[name].last_round.metrics["global/roc_auc"] for name in "bc")
    assert pooled == pytest.approx((10 * b + 15 * c) / 25)


def test_a_validation_only_round_gives_metrics_and_changes_no_state(sites):
    federation = sites()
    trained = federation.round(federation.request(args=HELD_OUT))
    request = federation.request(args=HELD_OUT, train=False)
    result = federation.round(request, state_ids=trained.state_ids)
    assert (result.parameters, result.state_ids) == ({}, trained.state_ids)
    assert result.metrics == {"global/accuracy": pytest.approx(trained.metrics["global/accuracy"])}


def test_metrics_are_streamed_only_by_a_node_that_chose_to(sites, tmp_path):
    with MetricsStream(JsonLinesReceiver(tmp_path / "a.jsonl")) as stream:
        federation = sites(metrics=stream.sender("a"))
        federation.reply(federation.request(args=HELD_OUT))
    streamed = (tmp_path / "a.jsonl").read_text()
    assert all(tag in streamed for tag in ("global/accuracy", "train/batch_loss", "local/accuracy"))


def test_joye_libert_precomputes_while_the_node_trains(sites, monkeypatch):
    class Waiting(Digits):
        def training_step(self, batch):
            assert started.wait(30)
            return super().training_step(batch)

    def precompute(self, **options):
        started.set()
        original(self, **options)

    started, original = threading.Event(), SecaggRound.precompute
    monkeypatch.setattr(SecaggRound, "precompute", precompute)
    federation = sites(Waiting, session={"scheme": "jl"}, policy="allowed")
    request = federation.request(model_args={"width": 2})
    secure, plain = federation.round(request), federation.round(request, secure=False)
    torch.testing.assert_close(secure.parameters, plain.parameters, rtol=0, atol=1e-7)


def test_a_round_with_a_threshold_survives_a_silent_node(sites):
    data = digits(dict.fromkeys("abcd", 40))
    federation = sites(data=data, session={"threshold": 0.5})
    collector = federation.open(federation.request(), state_ids={"d": "its-old-id"})
    for name in "abc":
        collector.add(federation.nodes[name].run(collector.request_for(name)))
    assert collector.pending == ("d",)
    while asks := collector.follow_ups():
        for name, ask in asks.items():
            collector.add_answer(federation.nodes[name].secagg.answer(ask))
    result = collector.finish()
    assert (result.nodes, result.samples, result.state_ids["d"]) == (
        tuple("abc"),
        120,
        "its-old-id",
    )


def test_a_plain_upload_that_does_not_fit_leaves_the_sum_as_it_was(sites):
    federation = sites(policy="allowed")
    request = federation.request()
    collector = federation.open(request, secure=False)
    wrong = Upload({"body.bias": torch.ones(1)}, 5).to_bytes()
    with pytest.raises(PeerError, match="does not fit"):
        collector.add(TrainingReply(node="a", round=1, upload=wrong))
    collector.add(federation.a.run(collector.request_for("a")))
    assert same(collector.finish().parameters, federation.a.last_round.parameters)


def test_the_example_matches_its_unprotected_run(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/node_round.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-6


def test_nodes_take_a_handshake_as_they_take_follow_ups(sites):
    own = sites(session={"handshake": True}, rules={})
    assert own.drive(own.hub.handshake(), restart=True) == ("a", "b", "c")
    assert own.round(own.request(), bits=16).nodes == ("a", "b", "c")
    own.a.secagg.erase_keys()
    assert "lacks the keys" in own.reply(own.request(2)).reason
