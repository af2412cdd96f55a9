"""The mod and the strategy, on Flower's own messages, apps and strategies, in one process."""

import shutil

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import (
    Array,
    ConfigRecord,
    Context,
    Error,
    Message,
    RecordDict,
)
from flwr.serverapp import strategy as flower
from integrations.flower_grid import (
    COUNTS,
    MODEL,
    LocalGrid,
    altered,
    arrays_of,
    assert_mean_of,
    first_messages,
    raises,
    record,
    secure,
    site_4_fails,
    update,
)
from integrations.sites import configure, make_sites

from secagg import DropoutError, UsageError
from secagg.integrations.flower._records import from_content

pytestmark = pytest.mark.usefixtures("flower_process")


@pytest.fixture
def folder(tmp_path):
    make_sites(tmp_path, threshold="2/3")
    return tmp_path


@pytest.mark.parametrize(("scheme", "threshold"), [("lom", None), ("lom", 2 / 3), ("jl", None)])
def test_a_round_gives_the_weighted_mean_in_few_exchanges(tmp_path, scheme, threshold):
    make_sites(tmp_path, scheme=scheme, threshold=threshold)
    grid = LocalGrid(tmp_path)
    result = secure(tmp_path, scheme=scheme, threshold=threshold).start(grid, record(MODEL), 1)
    assert_mean_of(COUNTS, result)
    assert grid.exchanges == 1 + (3 if threshold else 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (flower.FedAvg, {}),
        (flower.FedAvgM, {"server_momentum": 0.9}),
        (flower.FedProx, {"proximal_mu": 0.1}),
        (flower.FedAdam, {}),
        (flower.FedAdagrad, {}),
        (flower.FedYogi, {}),
    ],
)
def test_a_strategy_gives_what_it_gives_in_the_clear(folder, kind, options):
    plain = kind(**options).start(LocalGrid(folder, mods=[]), record(MODEL), 3)
    wrapped = secure(folder, kind(**options), train_metrics=["loss"], evaluate_metrics=["loss"])
    result = wrapped.start(LocalGrid(folder), record(MODEL), 3)
    model = arrays_of(result.arrays)
    np.testing.assert_allclose(model["w"], plain.arrays["w"].numpy(), atol=1e-5)
    assert (model["w"].dtype, model["steps"].dtype) == (np.float32, np.int64)
    loss = {"loss": pytest.approx(plain.train_metrics_clientapp[3]["loss"])}
    assert dict(result.train_metrics_clientapp[3]) == loss
    assert dict(result.evaluate_metrics_clientapp[3]) == loss


def test_client_side_clipping_wraps_around(folder):
    private = flower.DifferentialPrivacyClientSideFixedClipping(secure(folder), 0.0, 10.0, 4)
    assert_mean_of(COUNTS, private.start(LocalGrid(folder), record(MODEL), 1))


class Checkpointing(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (flower.FedMedian(), "median"),
        (flower.FedTrimmedAvg(), "trim"),
        (flower.Krum(), "compares"),
        (flower.Bulyan(), "compares"),
        (flower.QFedAvg(0.1), "own loss"),
        (flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 4), "clips"),
    ],
)
def test_a_strategy_that_needs_single_updates_is_refused(folder, inner, reason):
    with pytest.raises(UsageError, match=reason):
        secure(folder, inner, needs_only_mean=True)


@pytest.mark.parametrize("inner", [Checkpointing(), flower.FedAvg(evaluate_metrics_aggr_fn=max)])
def test_an_unknown_aggregation_needs_the_users_word(folder, inner):
    with pytest.raises(UsageError, match="needs_only_mean=True"):
        secure(folder, inner)
    result = secure(folder, inner, needs_only_mean=True).start(LocalGrid(folder), record(MODEL), 1)
    assert_mean_of(COUNTS, result)


def test_nothing_private_is_on_the_wire(folder):
    secrets = [
        update(MODEL, 1)["w"][:4].tobytes(),
        np.float64(77.125).tobytes(),
        b"a private note",
        b"num-examples",
    ]
    plain, masked = LocalGrid(folder, mods=[]), LocalGrid(folder)
    flower.FedAvg().start(plain, record(MODEL), 1)
    secure(folder, flower.FedAvg(), evaluate_metrics=["loss"]).start(masked, record(MODEL), 1)
    assert masked.exchanges == 3
    assert all(secret in plain.wire for secret in secrets)
    assert not any(secret in masked.wire for secret in secrets)


@pytest.mark.parametrize("kind", ["train", "train.other", "evaluate", "query", "query.other"])
def test_a_plain_request_is_refused_with_the_reason(folder, kind):
    reply = LocalGrid(folder).deliver(Message(RecordDict({"arrays": record(MODEL)}), 1, kind))
    assert "requires secure aggregation" in reply.error.reason


def test_a_site_may_allow_a_plain_type(folder):
    configure(folder, "site-1", allow_plain=["query.other"])
    grid, content = LocalGrid(folder), RecordDict({"arrays": record(MODEL)})
    assert grid.deliver(Message(content, 1, "query.other")).content["metrics"]["loss"] == 1
    assert grid.deliver(Message(content, 1, "query")).has_error()


def test_the_run_cannot_configure_a_site(folder):
    grid = LocalGrid(folder)
    grid.contexts[4] = Context(1, 4, {}, RecordDict(), {"secagg": str(folder / "site-4.json")})
    with pytest.raises(DropoutError, match="site 4 sent no key: the site's secagg configuration"):
        secure(folder).start(grid, record(MODEL), 1)


def replies_with_error(message, context):
    return Message(Error(0, "patient 4711"), reply_to=message)


@pytest.mark.parametrize(
    ("failing", "logged"),
    [
        (raises, "patient 4711"),
        (replies_with_error, "patient 4711"),
        (altered("arrays", "w", Array(MODEL["w"] * np.nan)), "RangeError"),
        (altered("arrays", "w", Array(MODEL["w"][:3])), "shape"),
        (altered("metrics", "num-examples", 2.5), "whole number"),
        (altered("arrays", "other", Array(MODEL["w"])), "'other', which the server did not send"),
        (altered("arrays", "steps", Array(np.array(1e30))), "do not fit the model's int64"),
    ],
)
def test_a_failed_task_tells_only_the_sites_log_why(folder, caplog, failing, logged):
    grid = LocalGrid(folder, failing)
    reply = grid.deliver(first_messages(secure(folder, train_metrics=["loss"]), grid)[1])
    assert reply.error.reason == "secagg: the site failed; the cause is in its own log"
    assert logged in caplog.text
    assert logged in (folder / "site-1-state/last-failure.txt").read_text()


def test_a_failed_site_is_named_or_survived(folder):
    with pytest.raises(DropoutError, match="site-4: the site failed"):
        secure(folder).start(LocalGrid(folder, site_4_fails), record(MODEL), 1)
    strategy = secure(folder, threshold=2 / 3)
    assert_mean_of([1, 2, 3], strategy.start(LocalGrid(folder, site_4_fails), record(MODEL), 1))


def test_a_failed_evaluation_does_not_end_the_run(folder):
    strategy = secure(folder, flower.FedAvg(), evaluate_metrics=["absent"])
    result = strategy.start(LocalGrid(folder), record(MODEL), 1)
    assert_mean_of(COUNTS, result)
    assert not result.evaluate_metrics_clientapp


@pytest.mark.parametrize("change", ["model", "order", "config", "run config", "type", "group"])
def test_a_site_that_is_told_something_else_does_not_train(folder, change):
    grid = LocalGrid(folder, raises)
    message = first_messages(secure(folder, train_metrics=["loss"]), grid)[1]
    if change == "model":
        message.content["arrays"] = record(update(MODEL, 1))
    elif change == "order":
        message.content["arrays"] = record(dict(reversed(MODEL.items())))
    elif change == "config":
        message.content["config"]["lr"] = 0.0
    elif change == "run config":
        grid.contexts[1] = Context(1, 1, grid.contexts[1].node_config, RecordDict(), {"lr": 0.0})
    elif change == "group":
        message = Message(message.content, 1, "train", group_id="7")
    else:
        message = Message(message.content, 1, "train.other")
    assert "model" in grid.deliver(message).error.reason


def test_a_repeated_message_gets_no_second_upload(folder):
    grid = LocalGrid(folder)
    message = first_messages(secure(folder), grid)[1]
    first, again = (from_content(grid.deliver(message).content) for _ in range(2))
    assert first["upload"] == again["upload"]
    shutil.rmtree(folder / "site-1-state/secagg-outbox")
    assert "never sends a second" in grid.deliver(message).error.reason


@pytest.mark.parametrize(
    ("weighted_by_key", "metrics"), [("private", []), ("num-examples", ["num-examples"])]
)
def test_the_server_cannot_move_the_weight(folder, weighted_by_key, metrics):
    grid = LocalGrid(folder)
    strategy = secure(folder, flower.FedAvg(weighted_by_key=weighted_by_key), train_metrics=metrics)
    assert "'num-examples'" in grid.deliver(first_messages(strategy, grid)[1]).error.reason


def test_a_restarted_site_rejoins_under_its_new_id(folder):
    grid, strategy = LocalGrid(folder), secure(folder)
    strategy.aggregate_train(1, grid.send_and_receive(first_messages(strategy, grid).values()))
    grid.contexts[44] = grid.contexts.pop(4)
    replies = grid.send_and_receive(
        strategy.configure_train(2, record(MODEL), ConfigRecord(), grid)
    )
    arrays, _ = strategy.aggregate_train(2, replies)
    assert_mean_of(COUNTS, flower.Result(arrays=arrays))


def test_too_small_a_sample_is_refused(folder):
    strategy = secure(folder, flower.FedAvg(fraction_train=0.5))
    with pytest.raises(DropoutError, match=r"has too few sites .*min_nodes"):
        first_messages(strategy, LocalGrid(folder))
