"""What works in plain Flower works under secagg, or is refused before any training."""

import enum
import re

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from integrations.flower_grid import (
    COUNTS,
    MODEL,
    LocalGrid,
    arrays_of,
    assert_mean_of,
    handler,
    record,
    secure,
    simulated_grid,
    site_4_fails,
    update,
)
from integrations.sites import NAMES, configure, make_sites

from secagg import DropoutError, UsageError
from secagg.integrations.flower import SecaggStrategy

pytestmark = pytest.mark.usefixtures("flower_process")


@pytest.fixture
def folder(tmp_path):
    make_sites(tmp_path)
    return tmp_path


def replying(reply):
    """A handler from a function that takes the model and the site, and gives arrays and metrics."""

    def handle(message, context):
        site = context.node_config["site"]
        arrays, metrics = reply(arrays_of(message.content["arrays"]), site)
        metrics = MetricRecord({"num-examples": COUNTS[site], **metrics})
        return Message(RecordDict({"arrays": record(arrays), "metrics": metrics}), reply_to=message)

    return handle


def both(folder, handle, **options):
    plain = flower.FedAvg(fraction_evaluate=0).start(
        LocalGrid(folder, handle, []), record(MODEL), 1
    )
    return plain, secure(folder, **options).start(LocalGrid(folder, handle), record(MODEL), 1)


@pytest.mark.parametrize(
    "score",
    [
        lambda site: site,
        lambda site: [site, 2],
        lambda site: [0.5],
        lambda site: [],
        lambda site: np.linspace(0, site, 256).tolist(),
        lambda site: np.nan if site == 3 else 0.8,
        lambda site: [0.1 * site, np.nan if site == 3 else 0.8],
    ],
)
def test_a_metric_has_the_mean_that_it_has_in_the_clear(folder, score):
    handle = replying(lambda model, site: (update(model, site), {"score": score(site)}))
    plain, result = both(folder, handle, train_metrics=["score"])
    assert_mean_of(COUNTS, result)
    expected, mean = (each.train_metrics_clientapp[1]["score"] for each in (plain, result))
    assert np.shape(mean) == np.shape(expected)
    np.testing.assert_allclose(mean, expected, rtol=1e-12)


@pytest.mark.parametrize(("score", "saved"), [(0.5, 2 * 256 * 16), ([0.5, 1.5], 0)])
def test_later_rounds_leave_room_for_a_list_only_if_there_is_one(folder, caplog, score, saved):
    grid = LocalGrid(folder, replying(lambda model, site: (model, {"score": score})))
    result = secure(folder, train_metrics=["score"]).start(grid, record(MODEL), 2)
    assert result.train_metrics_clientapp[2]["score"] == score
    first, second = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", caplog.text))
    assert first - second == saved


@pytest.mark.parametrize("value", [np.inf, -1e30])
def test_a_diverged_metric_is_nan_and_costs_no_update(folder, value):
    handle = replying(lambda model, site: (update(model, site), {"a": value / site, "b": 2.0}))
    result = secure(folder, train_metrics=["a", "b"]).start(
        LocalGrid(folder, handle), record(MODEL), 1
    )
    assert_mean_of(COUNTS, result)
    np.testing.assert_equal(dict(result.train_metrics_clientapp[1]), {"a": np.nan, "b": 2.0})


@pytest.mark.parametrize(
    ("metrics", "logged"),
    [
        (lambda site: {"scor": 1.0}, "only 0 of 4 sites report it"),
        (lambda site: {"score": 1.0} if site > 1 else {}, "only 3 of 4 sites report it"),
        (lambda site: {"score": [1.0] * 257}, "up to 256 numbers"),
        (lambda site: {"score": [1.0] * {1: 1, 2: 3}.get(site, 2)}, "length differs"),
        (lambda site: {"score": [1.0] if site == 1 else 1.0}, "length differs"),
    ],
)
def test_a_metric_without_a_mean_is_named_and_costs_no_update(folder, caplog, metrics, logged):
    grid = LocalGrid(folder, replying(lambda model, site: (update(model, site), metrics(site))))
    result = secure(folder, train_metrics=["score"]).start(grid, record(MODEL), 1)
    assert_mean_of(COUNTS, result)
    assert not result.train_metrics_clientapp[1]
    assert "'score' has no mean" in caplog.text
    assert logged in caplog.text


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_reply_in_another_dtype_is_averaged(folder, dtype):
    def reply(model, site):
        return {name: value.astype(dtype) for name, value in update(model, site).items()}, {}

    plain, result = both(folder, replying(reply))
    model = arrays_of(result.arrays)
    assert (model["w"].dtype, model["steps"].dtype) == (np.float32, np.int64)
    np.testing.assert_allclose(model["w"], plain.arrays["w"].numpy(), atol=2e-3)
    assert model["steps"] == np.rint(plain.arrays["steps"].numpy())


def test_tensors_left_out_of_the_replies_stay_as_they_were(folder):
    handle = replying(lambda model, site: ({"w": update(model, site)["w"]}, {}))
    plain, result = both(folder, handle)
    np.testing.assert_allclose(result.arrays["w"].numpy(), plain.arrays["w"].numpy(), atol=1e-6)
    assert result.arrays["steps"].numpy() == MODEL["steps"]


@pytest.mark.parametrize("arrays", [{}, {"weights": MODEL["w"]}])
def test_a_mistake_on_every_site_points_at_the_set_up(folder, arrays):
    with pytest.raises(DropoutError, match=r"(?s)last-failure\.txt.*suspect the set-up") as raised:
        secure(folder).start(LocalGrid(folder, replying(lambda *_: (arrays, {}))), record(MODEL), 1)
    assert "threshold" not in str(raised.value)


def test_an_empty_model_is_refused_before_training(folder):
    grid = LocalGrid(folder)
    with pytest.raises(UsageError, match="start from a whole model"):
        secure(folder).start(grid, ArrayRecord(), 1)
    assert grid.exchanges == 0


def test_the_config_may_hold_numpy_numbers_and_enums(folder):
    level = enum.IntEnum("Level", "LOW")
    config = {"lr": np.cos(0.3), "lrs": [np.cos(0.1)], "level": level.LOW, "name": np.str_("a")}
    result = secure(folder).start(LocalGrid(folder), record(MODEL), 1, 60, ConfigRecord(config))
    assert_mean_of(COUNTS, result)


def test_a_strategy_can_start_again(folder):
    grid, strategy = LocalGrid(folder), secure(folder, flower.FedAvg(), evaluate_metrics=["loss"])
    for _ in range(2):
        result = strategy.start(grid, record(MODEL), 1)
        assert_mean_of(COUNTS, result)
        assert result.evaluate_metrics_clientapp


class Saving(flower.FedAvg):
    def start(self, *arguments, name, **options):
        self.saved = {name: super().start(*arguments, **options)}
        return self.saved[name]


def test_a_strategys_own_start_runs_on_the_users_word(folder):
    grid, inner = LocalGrid(folder), Saving(fraction_evaluate=0)
    with pytest.raises(UsageError, match=r"own start\(\).*needs_only_mean=True"):
        secure(folder, inner).start(grid, record(MODEL), 1, name="a")
    assert grid.exchanges == 0
    secure(folder, inner, needs_only_mean=True).start(grid, record(MODEL), 1, name="a")
    assert_mean_of(COUNTS, inner.saved["a"])
    assert "aggregate_train" not in vars(inner)


def variance_after(folder, inner, name, **options):
    model = {"w": np.ones(2, np.float32), name: np.full(2, 0.01, np.float32), "count": np.array(3)}

    def reply(model, site):
        return {"w": model["w"] - 0.01, name: np.full(2, 0.001), "count": model["count"] + 9}, {}

    result = secure(folder, inner, **options).start(
        LocalGrid(folder, replying(reply)), record(model), 1
    )
    assert abs(result.arrays["w"].numpy()[0] - 0.99) > 0.002  # the optimizer has stepped it
    assert result.arrays["count"].numpy() == 12
    return result.arrays[name].numpy()[0]


@pytest.mark.parametrize("name", ["bn.running_var", "bn/moving_variance"])
@pytest.mark.parametrize(
    "make",
    [
        flower.FedAdam,
        flower.FedYogi,
        flower.FedAdagrad,
        lambda: flower.FedAvgM(server_learning_rate=2),
    ],
)
def test_an_optimizer_leaves_buffers_at_their_mean(folder, make, name):
    assert variance_after(folder, make(), name) == np.float32(0.001)


def test_a_buffer_without_a_telling_name_is_warned_of_and_can_be_named(folder, caplog):
    assert variance_after(folder, flower.FedAdam(), "12") < 0
    assert "took '12' below zero" in caplog.text
    assert variance_after(folder, flower.FedAdam(), "12", buffers=["1?"]) == np.float32(0.001)
    with pytest.raises(UsageError, match="buffers names '13'"):
        variance_after(folder, flower.FedAdam(), "12", buffers=["13"])


def test_a_failed_round_can_be_skipped(folder, caplog):
    def fails_first(message, context):
        first = message.content["config"]["server-round"] == 1
        return (site_4_fails if first else handler)(message, context)

    with pytest.raises(DropoutError, match="skip_failed_rounds=True"):
        secure(folder).start(LocalGrid(folder, fails_first), record(MODEL), 2)
    strategy = secure(folder, skip_failed_rounds=True)
    assert_mean_of(COUNTS, strategy.start(LocalGrid(folder, fails_first), record(MODEL), 2))
    assert "round 1 is skipped" in caplog.text
    with pytest.raises(DropoutError, match="every round was skipped"):
        strategy.start(LocalGrid(folder, site_4_fails), record(MODEL), 2)


def test_each_round_is_logged(tmp_path, caplog):
    make_sites(tmp_path, threshold="2/3")
    secure(tmp_path, threshold=2 / 3).start(LocalGrid(tmp_path, site_4_fails), record(MODEL), 1)
    line = r"round 1 \(train\) summed 3 sites: .*, without 'site-4'; [\d,]+ bytes.*error bound \d"
    assert re.search(line, caplog.text)


@pytest.mark.parametrize("answers", [True, False])
def test_a_node_without_secagg_does_not_hold_up_every_round(folder, answers):
    grid, greeted = LocalGrid(folder), []
    grid.contexts[5] = Context(1, 5, {}, RecordDict(), {})
    send = grid.send_and_receive

    def counting(messages, *, timeout):
        greeted.extend(m for m in messages if m.metadata.dst_node_id == 5)
        return send([m for m in messages if answers or m.metadata.dst_node_id != 5])

    grid.send_and_receive = counting
    roster = [folder / f"{name}.pub" for name in NAMES]
    assert len(secure(folder, roster=roster).start(grid, record(MODEL), 8).arrays) == 2
    assert len(greeted) == 1


def simulate(grid, **options):
    inner = flower.FedAvg(fraction_evaluate=0)
    return SecaggStrategy(inner, simulation=True, **options).start(grid, record(MODEL), 1)


def test_a_simulation_needs_no_files_and_says_that_it_protects_nothing(tmp_path, caplog):
    assert_mean_of(COUNTS, simulate(simulated_grid(tmp_path, simulation=True), threshold=2 / 3))
    assert caplog.text.count("it protects nothing") == 1 + len(COUNTS)
    assert not list(tmp_path.iterdir())


def test_a_simulation_takes_in_nodes_that_appear_late(tmp_path):
    grid = simulated_grid(tmp_path, simulation=True)
    strategy = SecaggStrategy(flower.FedAvg(fraction_evaluate=0), simulation=True)
    late = grid.contexts.pop(4)
    assert_mean_of([1, 2, 3], strategy.start(grid, record(MODEL), 1))
    grid.contexts[4] = late
    assert_mean_of(COUNTS, strategy.start(grid, record(MODEL), 1))


def test_a_simulation_is_asked_for_at_both_ends(folder):
    with pytest.raises(DropoutError, match="give SecaggMod and SecaggStrategy simulation=True"):
        simulate(simulated_grid(folder))
    with pytest.raises(DropoutError, match="only a throwaway key"):
        secure(folder).start(simulated_grid(folder, simulation=True), record(MODEL), 1)
    with pytest.raises(UsageError, match="makes its own keys"):
        secure(folder, simulation=True)
    with pytest.raises(UsageError, match="pass identity="):
        SecaggStrategy(flower.FedAvg())


def test_a_simulation_never_overrides_a_sites_configuration(folder):
    configure(folder, "site-4", roster=None)
    grid = simulated_grid(folder, simulation=True)
    settings = {**grid.contexts[4].node_config, "secagg": str(folder / "site-4.json")}
    grid.contexts[4] = Context(1, 4, settings, RecordDict(), {})
    with pytest.raises(DropoutError, match=r"site 4 sent no key: .*no part in a simulation"):
        simulate(grid)
    assert not (folder / "site-4-state").exists()
