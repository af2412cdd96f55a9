"""`Site` and `Server` around a loop of one's own."""

import json
import shutil
import subprocess
import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from own_loop import WEIGHTS, Federation, shift, shifted

from secagg import DropoutError, Identity, PeerError, Server, Terms, UsageError
from secagg._codec.kinds import Kind
from secagg._node import site_runs
from secagg._parties import envelope
from secagg._parties.model_feed import ModelFeed

MODEL = {"w": np.zeros(300, np.float32)}
Layer = namedtuple("Layer", "weight bias")


@pytest.fixture
def federation(tmp_path):
    federation = Federation(tmp_path)
    federation.train = shift
    return federation


@pytest.mark.parametrize(
    ("terms", "bits"),
    [({}, None), ({}, 16), ({"threshold": 2 / 3}, 8), ({"scheme": "lattice"}, None)],
    ids=str,
)
def test_rounds_give_the_weighted_mean(tmp_path, terms, bits):
    federation = Federation(tmp_path, **terms)
    federation.train, server, model = shift, federation.server(bits=bits), MODEL
    for _ in range(2):
        result = server.round(model)
        expected = model["w"] + shifted("abc")
        np.testing.assert_allclose(result.mean["w"], expected, atol=result.error_bound + 1e-6)
        model = result.mean
    assert (result.nodes, result.total_weight, len(federation.trained)) == (tuple("abc"), 6, 6)


def test_later_rounds_take_one_exchange(federation):
    server = federation.server(bits=16)
    server.round(MODEL)
    federation.sent.clear()
    server.round(MODEL)
    assert len(federation.sent) == 3


def test_train_gets_the_servers_containers_libraries_and_order(federation):
    def train(name, model, config):
        seen.append((model, config))
        return model, 1

    tied = torch.ones(2, 2, dtype=torch.bfloat16)
    state = OrderedDict(z=tied, a=tied, steps=torch.tensor(7))
    model = {
        "state": state,
        "list": [np.ones(2), 0.5, None],
        "layer": Layer(np.ones(1), np.ones(1)),
    }
    federation.train, seen = train, []
    mean = federation.server(bits=16).round(model, {"z": 1, "a": {"y": 2, "b": [3]}}).mean
    got, config = seen[0]
    assert json.dumps(config) == '{"z": 1, "a": {"y": 2, "b": [3]}}'
    for each in (got, mean):
        assert list(each) == ["state", "list", "layer"]
        assert (type(each["state"]), list(each["state"])) == (OrderedDict, ["z", "a", "steps"])
        torch.testing.assert_close(each["state"], state)
        assert [type(part) for part in each["list"]] == [np.ndarray, float, type(None)]
        assert each["layer"]._fields == ("weight", "bias")
    assert got["state"]["z"] is got["state"]["a"]


def test_train_may_change_the_model_in_place(federation):
    def train(name, model, config):
        model["w"] += WEIGHTS[name]
        return model, WEIGHTS[name]

    federation.train = train
    mean = federation.server(bits=32).round(MODEL).mean
    np.testing.assert_allclose(mean["w"], shifted("abc"), atol=1e-5)


@pytest.mark.parametrize("bits", [None, 16])
def test_a_tensor_that_train_leaves_out_has_not_changed(federation, bits):
    def train(name, model, config):
        model["local"] += 1
        return {"w": model["w"]}, 1

    federation.train = train
    assert federation.server(bits=bits).round(MODEL | {"local": np.zeros(1)}).mean["local"] == 0


def test_a_mistyped_metric_is_an_error_at_once(federation):
    federation.train = lambda name, model, config: (model, 1, {"loss": 1.0})
    with pytest.raises(UsageError, match=r"\['los'\]. Check the names"):
        federation.server(metrics=["los"]).round(MODEL)


def test_only_the_named_metrics_leave_as_weighted_means(federation):
    def train(name, model, config):
        return model, WEIGHTS[name], {"loss": WEIGHTS[name], "dice": [1, 2], "patient": 4711}

    federation.train = train
    result = federation.server(metrics=["loss", "dice"]).round(MODEL)
    assert result.metrics == {"loss": pytest.approx(shifted("abc")), "dice": [1, 2]}


@pytest.mark.parametrize("part", ["config", "order", "values"])
def test_a_site_that_is_shown_something_else_refuses(federation, part):
    def exchange(messages):
        for name, message in messages.items():
            received = envelope.from_bytes(Kind.SERVER_MESSAGE, message)
            if name == "b" and "task" in received:
                message = envelope.to_bytes(Kind.SERVER_MESSAGE, received | others[part])
            yield name, federation.handle(name, message)

    config = {"x": 1, "y": 2}
    feed = ModelFeed(None)
    others = {
        "config": {"task": envelope.task_of(MODEL, {"x": 1, "y": 0})},
        "order": {"task": envelope.task_of(MODEL, {"y": 2, "x": 1})},
        "values": {"model": feed.publish({"w": MODEL["w"] + 1}).digest, "patch": feed.whole()},
    }
    for bits in (None, 16):
        with pytest.raises(DropoutError, match=r"b: .*not the one that the request names"):
            federation.server(exchange, bits=bits).round(MODEL, config)
    assert "b" not in federation.trained


def test_a_site_that_is_away_is_left_out_and_comes_back(tmp_path):
    federation = Federation(tmp_path, "abcd", threshold=2 / 3)
    federation.train, server = shift, federation.server()
    assert server.round(MODEL).nodes == tuple("abcd")
    federation.lost = lambda name: name == "b"
    np.testing.assert_allclose(server.round(MODEL).mean["w"], shifted("acd"))
    federation.lost = lambda name: False
    assert server.round(MODEL).nodes == tuple("abcd")
    assert len(federation.own("b").runs.node_files()) == 1


def test_a_site_that_lost_its_folder_is_greeted_again(federation):
    server = federation.server()
    server.round(MODEL)
    shutil.rmtree(federation.own("a").state)
    with pytest.raises(DropoutError, match="a: this site has no file for this run"):
        server.round(MODEL)
    assert server.round(MODEL).nodes == tuple("abc")


def test_a_run_without_progress_stops_with_the_reasons(federation):
    server = federation.server()
    federation.lost = lambda name: name == "c"
    for _ in range(2):
        with pytest.raises(DropoutError, match="c: no reply in time"):
            server.round(MODEL)
    with pytest.raises(PeerError, match=r"(?s)3 rounds in a row.*c: no reply in time"):
        server.round(MODEL)


def test_a_refusal_for_good_ends_the_run_at_once(federation):
    server = federation.server()
    federation.own("b").configure(budget={"epsilon": 1, "delta": 1e-5})
    with pytest.raises(PeerError, match=r"(?s)too many sites refuse.*b: .*without noise"):
        server.round(MODEL)


def test_other_terms_are_refused_by_the_option_that_differs(federation):
    laxer = Terms(federation.terms.nodes, federation.key.public, min_nodes=2, threshold=0.5)
    with pytest.raises(PeerError, match="threshold is 1/2, and not None; min_nodes is 2, and not"):
        Server(laxer, federation.key, federation.exchange).round(MODEL)
    assert not federation.trained


def test_two_runs_at_the_same_sites_do_not_disturb_each_other(federation):
    def interrupted(messages):
        yield from federation.exchange(messages)
        other.round(MODEL)  # between the first run's uploads and its second sum too

    other = federation.server(bits=16)
    mean = federation.server(interrupted, bits=16).round(MODEL).mean
    np.testing.assert_allclose(mean["w"], shifted("abc"), atol=1e-3)


def test_a_site_runs_without_its_list_of_runs(federation):
    (federation.folder / "a.json.runs").mkdir()
    assert federation.server().round(MODEL).nodes == tuple("abc")


def test_greetings_leave_no_node_file_and_few_tickets(federation, monkeypatch):
    monkeypatch.setattr(site_runs, "MOST_UNUSED_TICKETS", 3)
    hello = envelope.to_bytes(Kind.SERVER_MESSAGE, {"version": b"1", "step": b"hello"})
    for _ in range(10):
        federation.handle("a", hello)
    state = federation.own("a").state
    assert (len([*state.glob("*.ticket")]), [*state.glob("*.db")]) == (3, [])


def test_a_bad_result_of_train_is_explained_on_the_site_alone(federation):
    federation.train = lambda name, model, config: model
    with pytest.raises(DropoutError, match=r"last-failure\.txt") as raised:
        federation.server().round(MODEL)
    assert "train must return" not in str(raised.value)
    assert "train must return" in (federation.own("a").state / "last-failure.txt").read_text()


def test_bad_arguments_are_named(federation):
    with pytest.raises(UsageError, match="JSON values only"):
        federation.server().round(MODEL, {"device": object()})
    with pytest.raises(UsageError, match="no tensors"):
        federation.server().round({})
    with pytest.raises(UsageError, match="aggregator"):
        Server(federation.terms, Identity.generate("server"), federation.exchange)
    with pytest.raises(UsageError, match="train must be a function"):
        federation.site("a").handle(b"", None)
    assert not federation.sent


def test_neither_party_loads_torch():
    code = "import secagg, sys; secagg.Site, secagg.Server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
