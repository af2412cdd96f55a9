"""Flower's sites under terms and rules, with sized rounds and noise, and beside older sites."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import strategy as flower
from integrations.flower_grid import (
    COUNTS,
    MODEL,
    LocalGrid,
    arrays_of,
    assert_mean_of,
    first_messages,
    handler,
    raises,
    record,
    secure,
    simulated_grid,
    site_4_fails,
    update,
)
from integrations.sites import NAMES, make_ruled_sites, make_sites

from secagg import DropoutError, Noise, UsageError
from secagg.integrations.flower import SecaggStrategy

pytestmark = pytest.mark.usefixtures("flower_process")

LARGE = {"w": np.linspace(-1, 1, 5000, dtype=np.float32), "steps": np.array(5)}
BUDGET = {"budget": {"epsilon": 1000, "delta": 1e-5, "unit": "site"}}


def under_terms(folder, inner=None, **options):
    return secure(folder, inner, terms=folder / "terms", **options)


def exact_mean(model, sites=COUNTS):
    updates = [update(model, site)["w"].astype(np.float64) for site in sites]
    return np.average(updates, axis=0, weights=[COUNTS[site] for site in sites])


def test_sites_with_rules_run_under_the_terms_file_and_no_others(tmp_path):
    make_ruled_sites(tmp_path, threshold=2 / 3)
    metrics = {"train_metrics": ["loss"], "evaluate_metrics": ["loss"]}
    result = under_terms(tmp_path, flower.FedAvg(), **metrics).start(
        LocalGrid(tmp_path), record(MODEL), 1
    )
    assert_mean_of(COUNTS, result)
    assert result.evaluate_metrics_clientapp[1] == result.train_metrics_clientapp[1]
    with pytest.raises(DropoutError, match=r"site-1: .*terms"):
        secure(tmp_path, threshold=1 / 2).start(LocalGrid(tmp_path, raises), record(MODEL), 1)
    with pytest.raises(UsageError, match="the terms file sets threshold"):
        under_terms(tmp_path, threshold=2 / 3)


def test_the_servers_options_can_spell_the_terms_out(tmp_path):
    make_ruled_sites(tmp_path, min_nodes=4, colluders=2)
    strategy = secure(tmp_path, min_nodes=4, colluders=2)
    assert_mean_of(COUNTS, strategy.start(LocalGrid(tmp_path), record(MODEL), 1))


def test_a_group_that_lacks_a_site_sits_the_round_out(tmp_path):
    make_ruled_sites(tmp_path, min_nodes=2, groups=[NAMES[:2], NAMES[2:]])
    grid = LocalGrid(tmp_path)
    del grid.contexts[4]
    assert_mean_of([1, 2], under_terms(tmp_path).start(grid, record(MODEL), 1))


def test_a_failure_spends_the_round_and_counts(tmp_path):
    site, *_ = make_ruled_sites(tmp_path, {"max_failures": 2})
    grid, working = LocalGrid(tmp_path, raises), LocalGrid(tmp_path)
    message = first_messages(under_terms(tmp_path), grid)[1]
    assert "the site failed" in grid.deliver(message).error.reason
    assert site.failures == 1
    assert working.deliver(message).has_error()
    grid.deliver(first_messages(under_terms(tmp_path), grid)[1])
    assert "stopped" in working.deliver(first_messages(under_terms(tmp_path), grid)[1]).error.reason
    site.reset_failures()
    assert working.deliver(first_messages(under_terms(tmp_path), grid)[1]).has_content()
    assert site.failures == 0


class Grouping(flower.FedAvg):
    def configure_train(self, *arguments):
        return [
            Message(message.content, message.metadata.dst_node_id, "train", group_id="first")
            for message in super().configure_train(*arguments)
        ]


def as_release_0_1(grid, site):
    """That release's hello names no newer format."""
    deliver = grid.deliver

    def older(message):
        reply = deliver(message)
        if message.metadata.dst_node_id == site and reply.has_content():
            reply.content["secagg"].pop("newest", None)
        return reply

    grid.deliver = older
    return grid


def test_the_group_id_is_bound_and_rules_insist_on_that(tmp_path, monkeypatch):
    make_ruled_sites(tmp_path)
    grid = LocalGrid(tmp_path)
    message = first_messages(under_terms(tmp_path, Grouping()), grid)[1]
    for other in ("second", ""):
        assert (
            "model"
            in grid.deliver(Message(message.content, 1, "train", group_id=other)).error.reason
        )
    assert grid.deliver(message).has_content()
    monkeypatch.setattr("secagg._parties.coordinator.NEWEST", 1)
    unbound = first_messages(under_terms(tmp_path), grid)[1]
    reply = grid.deliver(Message(unbound.content, 1, "train", group_id="second"))
    assert "group_id that its request does not cover" in reply.error.reason


def test_one_older_site_keeps_the_round_in_the_older_format(tmp_path):
    make_sites(tmp_path)
    strategy = secure(tmp_path, Grouping(), train_metrics=["loss"])
    grid = as_release_0_1(LocalGrid(tmp_path), 2)
    messages = first_messages(strategy, grid)
    sent = messages[1].content["secagg"]
    assert sent["version"] == b"1"
    assert set(sent) == {
        "version",
        "step",
        "session",
        "request",
        "tickets",
        "metrics",
        "weighted_by_key",
    }
    arrays, metrics = strategy.aggregate_train(1, grid.send_and_receive(messages.values()))
    assert_mean_of(COUNTS, flower.Result(arrays=arrays))
    assert metrics["loss"] == pytest.approx(
        np.average([1 / s for s in COUNTS], 0, [*COUNTS.values()])
    )


@pytest.mark.parametrize(
    ("terms", "bits", "exchanges"),
    [({}, 16, 1), ({"threshold": 2 / 3}, 16, 3), ({"scheme": "lattice"}, None, 1)],
    ids=["bits", "threshold", "lattice"],
)
def test_sized_rounds_need_one_second_sum_and_none_after_a_resume(tmp_path, terms, bits, exchanges):
    make_ruled_sites(tmp_path, **terms)
    grid = LocalGrid(tmp_path)
    result = under_terms(tmp_path, bits=bits, train_metrics=["loss"]).start(grid, record(LARGE), 2)
    assert grid.exchanges == 1 + 2 * exchanges + 1
    model = arrays_of(result.arrays)
    np.testing.assert_allclose(model["w"], exact_mean(LARGE | {"w": exact_mean(LARGE)}), atol=1e-3)
    assert model["steps"] == 11
    loss = np.average([1 / site for site in COUNTS], weights=[*COUNTS.values()])
    assert result.train_metrics_clientapp[2]["loss"] == pytest.approx(loss, rel=1e-12)

    grid = LocalGrid(tmp_path)
    resumed = under_terms(tmp_path, bits=bits).start(grid, record(model), 1)
    assert grid.exchanges == 1 + exchanges
    np.testing.assert_allclose(resumed.arrays["w"].numpy(), exact_mean(model), atol=1e-3)
    if not terms:
        assert len(grid.wire) < len(COUNTS) * (2 * LARGE["w"].size + 2000)


def test_a_run_from_another_model_takes_no_stored_scales(tmp_path):
    make_ruled_sites(tmp_path)
    for _ in range(2):
        grid = LocalGrid(tmp_path)
        under_terms(tmp_path, bits=16).start(grid, record(LARGE), 1)
        assert grid.exchanges == 3


def test_a_handler_that_changes_its_message_does_not_move_the_base(tmp_path):
    def in_place(message, context):
        reply = handler(message, context)
        message.content["arrays"]["w"] = reply.content["arrays"]["w"]
        return reply

    make_ruled_sites(tmp_path)
    result = under_terms(tmp_path, bits=16).start(LocalGrid(tmp_path, in_place), record(LARGE), 1)
    np.testing.assert_allclose(result.arrays["w"].numpy(), exact_mean(LARGE), atol=1e-3)
    assert not list(tmp_path.glob("*/*.update"))


def test_a_site_that_leaves_before_the_second_sum_costs_one_round(tmp_path, caplog):
    make_ruled_sites(tmp_path, threshold=2 / 3)
    grid, strategy = LocalGrid(tmp_path), under_terms(tmp_path, bits=16)
    replies = grid.send_and_receive(first_messages(strategy, grid, LARGE).values())
    del grid.contexts[4]
    send = grid.send_and_receive
    grid.send_and_receive = lambda messages, timeout=None: send(
        [message for message in messages if message.metadata.dst_node_id != 4]
    )
    arrays, _ = strategy.aggregate_train(1, replies)
    np.testing.assert_array_equal(arrays["w"].numpy(), LARGE["w"])
    assert "'site-4' left before the second sum" in caplog.text
    result = strategy.start(grid, record(LARGE), 1)
    np.testing.assert_allclose(result.arrays["w"].numpy(), exact_mean(LARGE, [1, 2, 3]), atol=1e-3)


def test_a_simulation_keeps_its_update_for_the_second_sum(tmp_path):
    grid = simulated_grid(tmp_path, simulation=True)
    strategy = SecaggStrategy(flower.FedAvg(fraction_evaluate=0), simulation=True, bits=16)
    result = strategy.start(grid, record(LARGE), 1)
    np.testing.assert_allclose(result.arrays["w"].numpy(), exact_mean(LARGE), atol=1e-3)


def clipped_change(site):
    change = update(LARGE, site)["w"] - LARGE["w"]
    return change / np.linalg.norm(change)


@pytest.mark.parametrize(
    ("handle", "senders"), [(handler, [1, 2, 3, 4]), (site_4_fails, [1, 2, 3])]
)
def test_noise_is_in_the_sum_and_a_budget_hides_a_failure(tmp_path, handle, senders):
    sites = make_ruled_sites(tmp_path, BUDGET)
    grid, strategy = LocalGrid(tmp_path, handle), under_terms(tmp_path, noise=Noise(0.04, 1.0))
    replies = grid.send_and_receive(first_messages(strategy, grid, LARGE).values())
    assert len({len(reply.content["secagg-upload"]["upload"].data) for reply in replies}) == 1
    arrays, metrics = strategy.aggregate_train(1, replies)
    noise = 4 * (arrays["w"].numpy() - LARGE["w"]) - sum(map(clipped_change, senders))
    assert noise.std() == pytest.approx(0.04, rel=0.1)
    assert abs(noise.mean()) < 0.004  # 7 standard errors, and a third of one site's share
    assert not metrics
    assert sites[3].rules.budget.spent == sites[0].rules.budget.spent > 0
    assert sites[3].failures == 0


def test_a_budget_refuses_a_round_without_noise(tmp_path):
    make_ruled_sites(tmp_path, BUDGET)
    with pytest.raises(DropoutError, match=r"site-1: .*noise"):
        under_terms(tmp_path).start(LocalGrid(tmp_path, raises), record(MODEL), 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"noise": Noise(1, 1), "evaluate_metrics": ["loss"]}, "'loss' would leave"),
        ({"noise": Noise(1, 1), "bits": 16}, "leave bits out"),
        ({"noise": Noise(1, 1, max_rows=10)}, "max_rows"),
        ({"noise": 1.0}, "of type Noise"),
        ({"bits": 12}, "8, 16 or 32"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(tmp_path, options, reason):
    with pytest.raises(UsageError, match=reason):
        secure(tmp_path, **options)


def test_a_site_refuses_noise_that_is_meant_for_clipped_rows(tmp_path):
    make_ruled_sites(tmp_path, {"sums": ["noise"]})
    grid, strategy = LocalGrid(tmp_path, raises), under_terms(tmp_path, noise=Noise(1, 1))
    server = strategy._server
    server._rounds = replace(server._rounds, noise=Noise(1, 1, max_rows=10))
    assert "whole change" in grid.deliver(first_messages(strategy, grid)[1]).error.reason


def test_a_site_refuses_to_weigh_its_gaps(tmp_path, monkeypatch):
    make_sites(tmp_path)
    grid = LocalGrid(tmp_path, raises)
    with monkeypatch.context() as patch:
        patch.setattr("secagg._parties.metrics.CountedMetrics.weighted", lambda self: True)
        message = first_messages(secure(tmp_path, train_metrics=["loss"]), grid)[1]
    assert "does not hold the metrics" in grid.deliver(message).error.reason


@pytest.mark.parametrize("version", [2, 3])
def test_a_handler_sees_keys_only_in_an_order_that_all_sites_share(tmp_path, monkeypatch, version):
    def noting(message, context):
        seen.append(list(message.content["config"]))
        return handler(message, context)

    monkeypatch.setattr("secagg._parties.coordinator.NEWEST", version)
    make_ruled_sites(tmp_path)
    grid, seen = LocalGrid(tmp_path, noting), []
    strategy, config = under_terms(tmp_path), ConfigRecord({"b": 1, "a": 2})
    first, second, *_ = strategy.configure_train(1, record(MODEL), config, grid)
    turned = ConfigRecord(dict(reversed(list(second.content["config"].items()))))
    content = RecordDict({**second.content, "config": turned})
    assert grid.deliver(first).has_content()
    reply = grid.deliver(Message(content, second.metadata.dst_node_id, "train"))
    if version == 3:
        assert "not the one that the request names" in reply.error.reason
        assert seen == [["b", "a", "server-round"]]
    else:
        assert seen == 2 * [["a", "b", "server-round"]]


def test_skipping_rounds_ends_when_the_run_makes_no_progress(tmp_path):
    make_sites(tmp_path)
    strategy = secure(tmp_path, skip_failed_rounds=True)
    with pytest.raises(DropoutError, match=r"(?s)3 rounds in a row.*the site failed"):
        strategy.start(LocalGrid(tmp_path, raises), record(MODEL), 50)


def test_a_mistyped_metric_stops_the_run_before_it_stops_the_sites(tmp_path):
    site, *_ = make_ruled_sites(tmp_path)
    with pytest.raises(UsageError, match="Check the names"):
        under_terms(tmp_path, train_metrics=["los"]).start(LocalGrid(tmp_path), record(MODEL), 5)
    assert site.failures == 1
