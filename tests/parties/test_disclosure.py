"""What a server can see of a `Site`, for each row of the table."""

import json
import shutil

import numpy as np
import pytest
from own_loop import WEIGHTS, Federation, shift, shifted

from secagg import (
    Budget,
    Collector,
    DropoutError,
    Identity,
    Node,
    Noise,
    PeerError,
    Rules,
    Session,
    SparseGraph,
    StorageError,
)
from secagg._node import site_policy

MODEL = {"w": np.zeros(300, np.float32)}
BUDGET = {"budget": {"epsilon": 3, "delta": 1e-5}}


def only_c_has(score):
    """Every site has a score in a round whose config asks for one."""

    def train(name, model, config):
        return *shift(name, model, config), {"loss": 0.125} if name == "c" or config else score

    return train


@pytest.mark.parametrize(
    ("scheme", "bits", "score"),
    [
        ("lom", None, {}),
        ("lom", 16, {"loss": np.nan}),
        ("lattice", 16, {"loss": 1e30}),
        ("jl", 16, {"loss": "high"}),
    ],
)
def test_a_missing_score_spoils_the_metrics_and_not_the_model(
    tmp_path, monkeypatch, scheme, bits, score
):
    def finish(collector, **options):
        result = original(collector, **options)
        raw.extend(np.concatenate(list(result.aux.values())))
        return result

    original, raw = Collector.finish, []
    monkeypatch.setattr("secagg._parties.coordinator.MAX_LENGTH", 1)
    federation = Federation(tmp_path, scheme=scheme)
    federation.train = only_c_has(score)
    server = federation.server(bits=bits, metrics=["loss"])
    assert server.round(MODEL, {"all": True}).metrics == {"loss": 0.125}
    monkeypatch.setattr(Collector, "finish", finish)
    result = server.round(MODEL)
    np.testing.assert_allclose(result.mean["w"], shifted("abc"), atol=1e-2)
    assert result.metrics == {}
    assert min(np.abs(raw)) > 1e6  # What the server holds shows nothing of c's score.
    assert [federation.own(name).failures for name in "abc"] == [1, 1, 0]


def test_spoiling_is_rationed_like_any_failure(tmp_path):
    federation = Federation(tmp_path, rules={"max_failures": 2})
    federation.train, server = only_c_has({}), federation.server(metrics=["loss"])
    server.round(MODEL, {"all": True})
    for _ in range(2):
        server.round(MODEL)
    with pytest.raises(PeerError, match="limit of 2 failed steps"):
        server.round(MODEL)


def test_a_step_of_another_run_that_is_under_way_ends_no_run(tmp_path):
    def train(name, model, config):
        if name == "a" and config:
            with pytest.raises(DropoutError, match="under way"):
                other.round(MODEL)
        return model, WEIGHTS[name]

    federation = Federation(tmp_path, rules={"max_failures": 1})
    federation.train, other = train, federation.server()
    federation.server().round(MODEL, {"is_first": True})
    assert other.round(MODEL).nodes == tuple("abc")


@pytest.mark.parametrize(
    "step",
    [
        lambda model: 1 / 0,
        lambda model: ({"w": model["w"] + np.nan}, 1),
        lambda model: (model["w"], 1),
    ],
    ids=["raises", "nan", "other layout"],
)
def test_a_budget_hides_every_failure(tmp_path, step):
    def lengths(train):
        def exchange(messages):
            for name, reply in federation.exchange(messages):
                seen.append(len(reply))
                yield name, reply

        federation, seen = Federation(tmp_path / str(id(train)), rules=BUDGET), []
        federation.train = lambda name, model, config: train(model)
        nodes = federation.server(exchange, noise=Noise(10, 1)).round(MODEL).nodes
        return seen, nodes, federation.own("a").failures, federation.own("a").rules.budget.spent

    assert lengths(step) == lengths(lambda model: (model, 5))


def test_a_budget_is_checked_before_any_training(tmp_path):
    federation = Federation(tmp_path, rules=BUDGET)
    with pytest.raises(PeerError, match="past its budget"):
        federation.server(noise=Noise(0.1, 1)).round(MODEL)
    assert not federation.trained


def test_a_budget_refuses_a_sparse_graph(tmp_path):
    keys = [Identity.generate(name) for name in "abcs"]
    *nodes, server = (key.public for key in keys)
    session = Session(nodes, server, sparse=SparseGraph(corrupt=0.1, dropping=0.1))
    rules = Rules(terms=session.terms_fingerprint, budget=Budget(3, 1e-5, tmp_path / "ledger"))
    with pytest.raises(PeerError, match="sparse graph"):
        Node.create(tmp_path / "a.db", session, keys[0], rules=rules)


@pytest.mark.parametrize("replaced", [False, True])
def test_epsilon_does_not_start_again_when_the_state_folder_is_lost(tmp_path, replaced):
    federation = Federation(tmp_path, rules=BUDGET)
    federation.server(noise=Noise(10, 1)).round(MODEL)
    state = federation.own("a").state
    shutil.rmtree(state)
    if replaced:
        state.mkdir()
        Budget(3, 1e-5, state / "privacy.ledger")
    with pytest.raises(StorageError, match="would forget what is spent"):
        federation.site("a")


def test_a_read_only_configuration_is_told_what_to_add(tmp_path, monkeypatch):
    def read_only(path, *parts, **options):
        raise StorageError(f"cannot write {path}: Read-only file system")

    federation, path = Federation(tmp_path), tmp_path / "a.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | BUDGET))
    monkeypatch.setattr(site_policy, "write_file", read_only)
    with pytest.raises(StorageError, match='add "ledger_id"') as raised:
        federation.site("a")
    own_id = str(raised.value).split('"')[3]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ledger_id": own_id}))
    assert federation.site("a").name == "a"
