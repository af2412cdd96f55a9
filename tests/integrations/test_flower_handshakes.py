"""Flower under terms with a handshake: the sites check each mean, and erase their keys."""

import logging

import pytest

pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from integrations.checked_runs import altered_mean, checked_rounds, torch_task, warnings_in
from integrations.flower_grid import (
    MODEL,
    LocalGrid,
    first_messages,
    record,
    secure,
    simulated_grid,
    site_4_fails,
    site_of,
)
from integrations.sites import NAMES, key_holders, make_ruled_sites

from secagg import DropoutError, UsageError
from secagg.integrations.flower import SecaggStrategy

pytestmark = pytest.mark.usefixtures("flower_process")


@pytest.fixture
def folder(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    make_ruled_sites(tmp_path, handshake=True)
    return tmp_path


def under_terms(folder, inner=None, **options):
    return secure(folder, inner, terms=folder / "terms", **options)


class OwnAveraging(flower.FedAvg):
    """Flower's own arithmetic then makes the model, and turns its integers into floats."""

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    ("inner", "bits", "checked"),
    [
        (flower.FedAvg, 16, [1, 2]),
        (flower.FedAvg, None, [1, 2]),
        (lambda: OwnAveraging(fraction_evaluate=0), 8, [1]),
    ],
    ids=["16 bits", "fixed words", "own averaging, and no evaluation"],
)
def test_the_sites_check_each_mean_of_a_torch_model(folder, caplog, inner, bits, checked):
    make_model, train = torch_task()

    def handler(message, context):
        model = make_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        count, loss = train(model, site_of(context))
        metrics = MetricRecord({"num-examples": count, "loss": loss})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    metrics = {"train_metrics": ["loss"], "evaluate_metrics": ["loss"]}
    strategy = under_terms(folder, inner(), bits=bits, needs_only_mean=True, **metrics)
    result = strategy.start(LocalGrid(folder, handler), ArrayRecord(make_model().state_dict()), 2)
    assert result.arrays["1.num_batches_tracked"].numpy() == 12
    assert [checked_rounds(caplog, name) for name in NAMES] == 4 * [checked]
    assert warnings_in(caplog) == []
    assert key_holders(folder) == []


def test_sites_refuse_an_altered_mean_in_a_loop_of_ones_own_which_close_ends(folder, monkeypatch):
    grid, strategy = LocalGrid(folder), under_terms(folder)
    strategy.aggregate_train(1, grid.send_and_receive(first_messages(strategy, grid).values()))
    altered = record(altered_mean(strategy._server, MODEL, monkeypatch))
    replies = grid.send_and_receive(strategy.configure_train(2, altered, ConfigRecord(), grid))
    assert all("not the sum that the nodes sent" in reply.error.reason for reply in replies)
    assert key_holders(folder) == NAMES
    strategy.close()
    assert key_holders(folder) == []


def test_both_sides_say_that_an_optimizers_model_is_not_checked(folder, caplog):
    inner = flower.FedAdam(fraction_evaluate=0)
    under_terms(folder, inner, bits=16).start(LocalGrid(folder), record(MODEL), 2)
    assert caplog.text.count("the sites cannot check this model") == 1
    assert caplog.text.count("cannot check this round's model") == len(NAMES)


def test_a_failed_run_leaves_no_keys(folder):
    with pytest.raises(DropoutError, match="site-4: "):
        under_terms(folder).start(LocalGrid(folder, site_4_fails), record(MODEL), 1)
    assert key_holders(folder) == []


def test_a_grid_that_breaks_at_the_end_does_not_hide_the_runs_own_error(folder, caplog):
    grid = LocalGrid(folder)

    def break_down(round, arrays):
        if round == 1:
            grid.get_node_ids = None
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        under_terms(folder).start(grid, record(MODEL), 1, evaluate_fn=break_down)
    assert "'site-4' may still hold this run's keys" in caplog.text


@pytest.mark.parametrize(("timeout", "wait"), [(None, 60), (20, 20)])
def test_the_end_waits_for_at_most_a_minute(folder, timeout, wait):
    grid, waits = LocalGrid(folder), []
    send = grid.send_and_receive
    strategy = under_terms(folder, timeout=timeout)
    first_messages(strategy, grid)

    def noting(messages, *, timeout):
        waits.append((timeout, messages[0].metadata.ttl))
        return send(messages)

    grid.send_and_receive = noting
    strategy.close()
    strategy.close()
    assert waits == [(wait, wait)]


class OwnStart(flower.FedAvg):
    def start(self, *arguments, **options):
        return super().start(*arguments, **options)


def test_each_start_is_a_run_with_its_own_keys_and_no_false_alarm(folder, caplog):
    grid, arrays = LocalGrid(folder), record(MODEL)
    strategy = under_terms(folder, OwnStart(fraction_evaluate=0), needs_only_mean=True)
    for _ in range(2):
        arrays = strategy.start(grid, arrays, 2).arrays
        assert key_holders(folder) == []
    assert checked_rounds(caplog, "site-1") == [1, 3]
    assert warnings_in(caplog) == []
    assert grid.exchanges == 2 * (1 + 3 + 2 + 1)


def test_a_site_that_joins_late_and_one_that_restarts_get_keys_and_erase_them(folder, caplog):
    grid = LocalGrid(folder)
    late = grid.contexts.pop(4)

    def come_and_go(round, arrays):
        if round == 1:
            grid.contexts[4], grid.contexts[33] = late, grid.contexts.pop(3)

    under_terms(folder).start(grid, record(MODEL), 3, evaluate_fn=come_and_go)
    assert [checked_rounds(caplog, name) for name in NAMES] == [[1, 2], [1, 2], [2], [2]]
    assert len(list(folder.glob("site-3-state/*.db"))) == 2
    assert key_holders(folder) == []
    assert warnings_in(caplog) == ["secagg: site 'site-3' is no longer connected"]


def test_a_simulation_can_have_a_handshake(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    strategy = SecaggStrategy(flower.FedAvg(fraction_evaluate=0), simulation=True, handshake=True)
    strategy.start(simulated_grid(tmp_path, simulation=True), record(MODEL), 2)
    assert checked_rounds(caplog, "site-0") == [1]


def test_a_terms_file_decides_on_the_handshake(folder):
    with pytest.raises(UsageError, match="leave handshake= out"):
        under_terms(folder, handshake=True)


def test_a_site_warns_of_an_evaluation_of_other_arrays(folder, caplog):
    class WithSpare(flower.FedAvg):
        def configure_evaluate(self, *arguments):
            messages = list(super().configure_evaluate(*arguments))
            for message in messages:
                message.content["spare"] = ArrayRecord()
            return messages

    strategy = under_terms(folder, WithSpare(), evaluate_metrics=["loss"], needs_only_mean=True)
    strategy.start(LocalGrid(folder), record(MODEL), 1)
    assert "has sent 'site-1' arrays that are not the round's model" in caplog.text
