"""What a lying server gets from nodes without rules, and that rules stop it."""

import math
from dataclasses import replace

import pytest
import torch
from pinned_sites import Consortium, Killed, on_plan
from torch import nn
from torch.utils.data import TensorDataset

from secagg import DropoutError, UsageError
from secagg._study.training.server import PinnedLoop
from secagg._torch.tensors import Parameters
from secagg.training import TrainingPlan, TrainingReply, zero_controls
from secagg.training._wire.messages import SumRequest

ONE_STEP = {"num_updates": 1, "batch_size": 1000, "learning_rate": 1.0, "metrics": "mse"}
ZERO = {"weight": torch.zeros(1, 3), "bias": torch.zeros(1)}
RATIOS = 4.49 / 20, 4.51 / 20  # They move one of 20 rows, and none of 8.


class Line(TrainingPlan):
    def init_model(self):
        return nn.Linear(3, 1)

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_data(self, data):
        return TensorDataset(data[:, :3], data[:, 3:])

    def training_step(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])


def rows(**sizes):
    generator = torch.Generator().manual_seed(0)
    return {name: 1 + torch.rand(size, 4, generator=generator) for name, size in sizes.items()}


def gradient(table):
    """Of the weight, at the model ZERO."""
    return -2 * (table[:, 3:] * table[:, :3]).mean(0, keepdim=True)


def step(federation, round, parameters=ZERO, *, args=(), **fields):
    return federation.request(round, parameters=parameters, args=ONE_STEP | dict(args), **fields)


def is_a_row(values, table):
    return bool(((table[:, : len(values)] - values).abs().amax(1) < 1e-3).any())


def test_two_validation_ratios_give_away_a_rows_features(sites):
    def attack(federation):
        one, other = (
            federation.round(step(federation, round, args={"validation_ratio": ratio}))
            for round, ratio in enumerate(RATIOS)
        )
        moved = {
            n: one.parameters[n] * one.samples - other.parameters[n] * other.samples for n in ZERO
        }
        return moved["weight"][0] / moved["bias"]

    data = rows(a=20, b=8, c=8)
    assert is_a_row(attack(sites(Line, data=data)), data["a"])
    with pytest.raises(DropoutError, match="validation_ratio"):
        attack(sites(Line, data=data, rules={"validation_ratio": RATIOS[0]}))


def test_two_validation_ratios_give_away_a_record_without_any_training(sites):
    def attack(federation):
        def squared_error(weight, bias):
            model, totals = {"weight": weight[None], "bias": torch.tensor([bias])}, []
            for ratio in RATIOS:
                args = {"validation_ratio": ratio}
                result = federation.round(
                    step(federation, next(rounds), model, args=args, train=False)
                )
                totals.append(result.metrics["global/mse"] * result.scored_rows["global/mse"])
            return totals[1] - totals[0]

        label = math.sqrt(squared_error(torch.zeros(3), 0.0))
        return torch.tensor([*(math.sqrt(squared_error(w, label)) for w in torch.eye(3)), label])

    data, rounds = rows(a=20, b=8, c=8), iter(range(99))
    assert is_a_row(attack(sites(Line, data=data, min_noise_multiplier=10)), data["a"])
    with pytest.raises(DropoutError, match="validation_ratio"):
        attack(sites(Line, data=data, rules={"validation_ratio": RATIOS[0]}))


def scaffold(federation, round, **options):
    return federation.open(step(federation, round, aux=zero_controls(Line())), **options)


def test_a_state_id_left_out_gives_away_that_nodes_gradient(sites):
    def attack(federation):
        ids = federation.drive(scaffold(federation, 1)).state_ids
        whole = federation.drive(scaffold(federation, 2, state_ids=ids))
        without = federation.drive(scaffold(federation, 3, state_ids={n: ids[n] for n in "ab"}))
        return 3 * (without.aux["scaffold/weight"] - whole.aux["scaffold/weight"])

    data = rows(a=9, b=8, c=7)
    torch.testing.assert_close(attack(sites(Line, data=data)), gradient(data["c"]))
    with pytest.raises(DropoutError, match="state"):
        attack(sites(Line, data=data, rules={"sums": ["scaffold"]}))


def test_under_rules_the_digest_names_the_state_and_all_go_back_together(sites):
    federation = sites(Line, data=rows(a=9, b=8, c=7), rules={"sums": ["scaffold"]})
    first = federation.drive(scaffold(federation, 1)).state_ids
    second = federation.drive(scaffold(federation, 2, state_ids=first)).state_ids
    request = scaffold(federation, 3, state_ids=second).request_for("a")
    for forged in (
        replace(request, state_id=None),
        replace(request, state_id=first["a"]),
        replace(request, state_id=first["a"], states=first),
        replace(request, state_id=None, states={}),
        scaffold(federation, 3, state_ids=second | {"a": first["a"]}).request_for("a"),
        scaffold(federation, 3, state_ids=second | {"a": "0" * 16 + "-" + "0" * 16}).request_for(
            "a"
        ),
    ):
        assert federation.a.run(forged).step == "join"
    assert federation.drive(scaffold(federation, 3, state_ids=first)).nodes == tuple("abc")


def test_a_group_that_was_left_out_goes_on_from_its_old_state(sites):
    data = rows(**dict.fromkeys("abcdef", 5))
    session = {"threshold": 0.5, "groups": [["a", "b"], ["c", "d"], ["e", "f"]]}
    federation = sites(Line, data=data, session=session, rules={"sums": ["scaffold"]})
    first = federation.drive(scaffold(federation, 1))
    second = federation.drive(scaffold(federation, 2, state_ids=first.state_ids), silent="f")
    assert (second.nodes, second.state_ids["e"]) == (tuple("abcd"), first.state_ids["e"])
    assert len(federation.drive(scaffold(federation, 3, state_ids=second.state_ids)).nodes) == 6


def test_failures_by_learning_rate_give_away_the_largest_gradient(sites):
    def attack(federation):
        low, high, replies = 1e7, 1e12, []
        for round in range(20):
            rate = math.sqrt(low * high)
            replies.append(federation.reply(step(federation, round, args={"learning_rate": rate})))
            low, high = (rate, high) if replies[-1].ok else (low, rate)
        return 2**63 / 3 / 9 / low, replies  # A word's range, over the nodes and the weight.

    data = {name: 1e4 * table for name, table in rows(a=9, b=8, c=7).items()}
    largest = float(gradient(data["a"]).abs().max())
    assert attack(sites(Line, data=data))[0] == pytest.approx(largest, rel=1e-4)

    federation = sites(Line, data=data, rules={"max_failures": 2})
    guess, replies = attack(federation)
    assert guess != pytest.approx(largest, rel=0.1)
    failed = [each for each in replies if not each.ok and each.step != "join"]
    assert len({(each.step, each.reason, each.wall_seconds) for each in failed}) == 1
    assert (len(failed), failed[0].step, failed[0].wall_seconds) == (2, None, 0)
    assert federation.reply(step(federation, 50)).step == "join"
    federation.a.secagg.reset_failures()
    assert federation.reply(step(federation, failed[0].round)).step == "join"  # It is spent.
    assert federation.reply(step(federation, 50)).ok


def test_under_rules_a_free_check_reads_no_data(sites):
    plain, ruled = (sites(Line, data=dict.fromkeys("abc"), rules=each) for each in (None, {}))
    assert plain.a.check(plain.open(step(plain, 1)).request_for("a")).step == "split_data"
    assert ruled.a.check(ruled.open(step(ruled, 1)).request_for("a")).ok


def train_apart(federation):
    """Only node a is left with an update. Returns each node's collector."""
    collectors = {}
    for name, node in federation.nodes.items():
        args = {"learning_rate": 1.0 if name == "a" else 1e-30}
        collectors[name] = federation.open(step(federation, 1, args=args, upload_update=False))
        assert node.run(collectors[name].request_for(name)).ok
    return collectors


def test_contributions_across_requests_give_away_one_update(sites):
    def attack(federation):
        train_apart(federation)
        collector = federation.hub.open_round(1, like=ZERO, tag="later")
        for node in federation.nodes.values():
            collector.add(node.contribute(collector.request, node.last_round.parameters))
        return -3 * collector.finish().mean["weight"]

    data = rows(a=9, b=8, c=7)
    torch.testing.assert_close(attack(sites(Line, data=data)), gradient(data["a"]))
    with pytest.raises(UsageError, match="bound to its update"):
        attack(sites(Line, data=data, rules={"sums": ["later"]}))


@pytest.mark.parametrize("rules", [None, {"sums": ["model"]}])
def test_on_every_node_a_later_sum_is_bound_to_the_request_that_trained(sites, rules):
    sums = {"model": lambda update: update.parameters}
    federation = sites(Line, data=rows(a=9, b=8, c=7), rules=rules, sums=sums)
    collectors = train_apart(federation)
    for each in collectors.values():
        each._counted = tuple("abc")  # The server pretends that its round has finished.
    for_a, for_b = (
        SumRequest.from_bytes(collectors[name].open_sum("model").pending_messages()[name])
        for name in "ab"
    )
    for forged, stops_at in (for_a, "load_update"), (replace(for_a, after=for_b.after), "join"):
        reply = TrainingReply.from_bytes(federation.nodes["b"].handle(forged.to_bytes()))
        assert (reply.ok, reply.step) == (False, stops_at)


def test_a_weighted_and_a_plain_mean_give_away_the_odd_nodes_update(sites):
    def by_scaffold(federation):
        result = federation.drive(scaffold(federation, 1))
        return (300 * result.aux["scaffold/weight"] + 230 * result.parameters["weight"]) / 70

    def by_later_sum(federation):
        collector = federation.open(step(federation, 2))
        weighted = federation.drive(collector).parameters["weight"]
        plain = federation.drive(collector.open_sum("model", weighted=False)).mean["weight"]
        return (230 * weighted - 300 * plain) / 70

    data, sums = rows(a=100, b=100, c=30), {"model": lambda update: update.parameters}
    for attack, name in (by_scaffold, "scaffold"), (by_later_sum, "model"):
        torch.testing.assert_close(attack(sites(Line, data=data, sums=sums)), gradient(data["c"]))
        with pytest.raises(DropoutError, match=name):
            attack(sites(Line, data=data, sums=sums, rules={}))


def test_a_named_sum_is_joined_once_and_over_the_nodes_that_counted(sites):
    federation = sites(
        Line,
        data=rows(a=5, b=6, c=7, d=8),
        rules={"sums": ["model"]},
        sums={"model": lambda update: update.parameters},
    )
    collector = federation.open(step(federation, 1, upload_update=False))
    federation.drive(collector)
    collector._counted = tuple("abc")
    with pytest.raises(DropoutError, match="counted"):
        federation.drive(collector.open_sum("model"))
    collector.finish()
    assert federation.drive(collector.open_sum("model")).total_weight == 26
    with pytest.raises(DropoutError, match="already joined"):
        federation.drive(collector.open_sum("model", tag="again", weighted=False))


def test_a_node_with_rules_sends_nothing_in_the_clear_and_keeps_its_own_range(sites):
    with pytest.raises(UsageError, match="nothing in the clear"):
        sites(rules={}, policy="allowed")
    federation = sites(rules={"clip": 8, "max_weight": 1000})
    federation.a.policy = "allowed"
    request = federation.request(model_args={"width": 65})
    assert federation.reply(request, secure=False).step == "check_policy"
    assert federation.reply(request, clip=9, max_weight=1000).step == "join"
    assert federation.round(request, clip=8, max_weight=1000).samples == 225


def test_a_request_with_other_tickets_is_refused(sites):
    federation = sites(tickets=b"one")
    assert federation.reply(federation.request(), tickets=b"two").step == "join"
    assert federation.reply(federation.request()).step == "join"
    assert federation.reply(federation.request(), tickets=b"one").ok


def test_a_step_count_that_grows_with_the_rows_gives_a_gradient_away_until_a_study_is_pinned(
    sites, tmp_path, monkeypatch
):
    data, rate = rows(a=100, b=100, c=30), 1e-6
    federation = sites(Line, data=data, rules={})
    one_step = federation.round(step(federation, 1)).parameters["weight"]
    args = {"epochs": 1, "batch_size": 10, "learning_rate": rate, "metrics": "mse"}
    epoch = federation.round(federation.request(2, parameters=ZERO, args=args)).parameters["weight"]
    found = 230 * (epoch / rate - 10 * one_step) / 210
    torch.testing.assert_close(found, gradient(data["c"]), rtol=2e-3, atol=0)

    # Whichever of the two rounds a study agrees on, its sites refuse the other.
    rounds = [{"num_updates": 1, "batch_size": 1000}, {"epochs": 1, "batch_size": 10}]
    for number, (agreed, other) in enumerate([rounds, rounds[::-1]]):
        listed = ", ".join(f"{name} = {value}" for name, value in agreed.items())
        pinned = Consortium(tmp_path / f"pinned{number}", on_plan(2, f"args = {{ {listed} }}"))
        pinned.kill_at("a", "score 1")  # It has the first sum, and the sites still have its model.
        with pytest.raises(Killed):
            pinned.run()
        changes = {"epochs": None, "num_updates": None} | other
        with monkeypatch.context() as patched:
            patched.setattr(
                PinnedLoop, "_args", lambda self, _, to=changes: replace(self._course.args(1), **to)
            )
            with pytest.raises(DropoutError, match="and the study has"):
                pinned.run()
        assert [pinned.reads(name) for name in "abc"] == [2, 2, 2]


def test_weights_on_the_metrics_give_away_the_odd_nodes_loss(sites):
    def attack(federation):
        plain = federation.round(step(federation, 1)).metrics["train/loss"]
        weighted = federation.round(step(federation, 2), aux_weighted=True).metrics["train/loss"]
        return (100 * 230 * plain - (2 * 100**2 + 30**2) * weighted) / (30 * 70)

    data = rows(a=100, b=100, c=30)
    loss = float(data["c"][:, 3].square().mean())
    assert attack(sites(Line, data=data)) == pytest.approx(loss, rel=1e-4)
    with pytest.raises(DropoutError, match="weight"):
        attack(sites(Line, data=data, rules={}))


def test_a_small_tensor_that_is_called_frozen_gets_a_size(sites):
    def attack(federation, later):
        collector = federation.open(step(federation, 1 + later, lie), bits=None if later else 16)
        result = federation.drive(collector)
        return federation.drive(collector.open_sum("model", bits=16)) if later else result

    data, lie = rows(a=9, b=8, c=7), Parameters(ZERO, frozen=["bias"])
    sums = {"model": lambda update: update.parameters}
    for later in False, True:
        assert any(attack(sites(Line, data=data, sums=sums), later).scales.values())
        with pytest.raises(DropoutError, match="frozen"):
            attack(sites(Line, data=data, sums=sums, rules={"sums": ["model"]}), later)
