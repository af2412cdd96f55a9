"""What each of Flower's sites is sent of the model, and what its handler then sees."""

import json

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from integrations.flower_grid import (
    COUNTS,
    LocalGrid,
    arrays_of,
    first_messages,
    handler,
    raises,
    record,
    secure,
    simulated_grid,
    site_of,
    update,
)
from integrations.sites import make_ruled_sites, make_sites

from secagg._values.tree import model_digest
from secagg.integrations.flower import SecaggStrategy
from secagg.integrations.flower._optimizer import UnroundedModel

pytestmark = pytest.mark.usefixtures("flower_process")

VALUES = 40_000
MODEL = {"w": np.random.default_rng(0).normal(size=VALUES).astype(np.float32), "steps": np.array(5)}
OPTIMIZERS = [
    lambda: flower.FedAvgM(server_momentum=0.9),
    flower.FedAdam,
    flower.FedYogi,
    flower.FedAdagrad,
]


@pytest.fixture
def folder(tmp_path):
    make_sites(tmp_path, threshold="2/3")
    return tmp_path


def widths(grid, site):
    """The whole bytes a value in each message to the site that brought any."""
    return [size // VALUES for size in grid.downloads[site] if size >= VALUES]


def described(content):
    return [
        (name, [(key, a.dtype, a.shape, a.stype, a.data) for key, a in each.items()])
        if isinstance(each, ArrayRecord)
        else (name, list(each))
        for name, each in content.items()
    ]


class Run:
    """Notes the server's model after each round, and what the handlers were shown."""

    def __init__(self, folder, handle=handler):
        self.models, self.seen = [], []

        def noting(message, context):
            round = message.content["config"]["server-round"]
            made_in = round - 1 if message.metadata.message_type == "train" else round
            self.seen.append((made_in, described(message.content)))
            return handle(message, context)

        self.folder, self.grid = folder, LocalGrid(folder, noting)

    def start(self, inner, rounds, model=MODEL, after=lambda round: None, **options):
        def note(round, arrays):
            self.models.append(arrays)
            after(round)

        strategy = secure(self.folder, inner, evaluate_metrics=["loss"], **options)
        result = strategy.start(self.grid, record(model), rounds, evaluate_fn=note)
        assert self.seen
        for round, seen in self.seen:
            config = ConfigRecord({"server-round": 0})
            assert seen == described(RecordDict({"arrays": self.models[round], "config": config}))
        return result


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("make", [flower.FedAvg, *OPTIMIZERS])
def test_a_rounds_model_comes_down_once_in_narrow_words_and_bit_for_bit(folder, make, bits):
    run = Run(folder)
    assert len(run.start(make(), 3, bits=bits).evaluate_metrics_clientapp) == 3
    assert widths(run.grid, 1) == [4, *3 * [bits // 8]]


def test_without_bits_a_model_still_comes_down_once(folder):
    run = Run(folder)
    run.start(flower.FedAdam(), 2)
    assert widths(run.grid, 1) == [4, 4, 4]


def test_a_large_patch_travels_as_an_array_which_flower_cuts_into_chunks(folder):
    grid, strategy = LocalGrid(folder), secure(folder, bits=16)
    arrays = strategy.start(grid, record(MODEL), 1).arrays
    content = first_messages(strategy, grid, arrays_of(arrays))[1].content
    assert len(content["secagg"].deflate()) < VALUES / 4
    assert len(content["secagg-upload"]["patch"].data) > 2 * VALUES


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("?")])
def test_a_site_that_lacks_its_model_gets_the_whole_and_has_not_failed(tmp_path, damage):
    def lose_model(round):
        if round == 1:
            (path,) = tmp_path.glob("site-2-state/*.model")
            damage(path)

    sites, run = make_ruled_sites(tmp_path, {"max_failures": 1}), Run(tmp_path)
    run.start(flower.FedAvg(), 2, after=lose_model, terms=tmp_path / "terms", bits=16)
    assert (widths(run.grid, 1), widths(run.grid, 2)) == ([4, 2, 2], [4, 2, 4, 2])
    assert len(run.seen) == 2 * 2 * len(COUNTS)
    assert [site.failures for site in sites] == [0, 0, 0, 0]


def test_the_whole_model_is_waited_for_as_long_as_any_training(folder):
    def lose_models(round, arrays):
        for path in folder.glob("*/*.model"):
            path.unlink()

    grid, waits = LocalGrid(folder), []
    send = grid.send_and_receive

    def noting(messages, *, timeout):
        if any(len(each.content.get("arrays", ())) for each in messages):
            waits.append(timeout)
        return send(messages)

    grid.send_and_receive = noting
    secure(folder, timeout=5).start(grid, record(MODEL), 2, 7200, evaluate_fn=lose_models)
    assert waits == [7200, 7200]


class Without4InRound2(flower.FedAvg):
    def configure_train(self, round, *arguments):
        messages = super().configure_train(round, *arguments)
        return [each for each in messages if (round, each.metadata.dst_node_id) != (2, 4)]


def test_a_site_that_sat_out_a_round_gets_the_whole_model(folder):
    run = Run(folder)
    run.start(Without4InRound2(fraction_evaluate=0), 4, bits=16)
    assert (widths(run.grid, 1), widths(run.grid, 4)) == ([4, 2, 2, 2], [4, 4, 2])


def test_a_site_that_dropped_out_comes_back(folder):
    def fails_once(message, context):
        is_due = (site_of(context), message.content["config"]["server-round"]) == (4, 2)
        return (raises if is_due else handler)(message, context)

    run = Run(folder, fails_once)
    run.start(flower.FedAvg(fraction_evaluate=0), 4, bits=16, threshold=2 / 3)
    assert widths(run.grid, 4) == [4, 2, 4, 2]


def test_a_repeated_patch_gets_the_same_reply(folder):
    grid, strategy = LocalGrid(folder), secure(folder, bits=16)
    arrays = strategy.start(grid, record(MODEL), 1).arrays
    message = first_messages(strategy, grid, arrays_of(arrays))[1]
    first, again = (described(grid.deliver(message).content) for _ in range(2))
    assert first == again
    assert widths(grid, 1) == [4, 2, 2]


def test_all_get_the_whole_model_where_a_site_is_of_release_0_2(folder, monkeypatch):
    monkeypatch.setattr("secagg._parties.site_steps.NEWEST", 2)
    run = Run(folder)
    run.start(flower.FedAdam(), 2, bits=16)
    assert widths(run.grid, 1) == [4, 4, 4, 4]


def test_a_simulation_sends_patches(tmp_path):
    grid = simulated_grid(tmp_path, simulation=True)
    strategy = SecaggStrategy(flower.FedAvg(), simulation=True, bits=16, evaluate_metrics=["loss"])
    strategy.start(grid, record(MODEL), 2)
    assert widths(grid, 1) == [4, 2, 2]


def test_a_handler_never_sees_bytes_that_the_digest_does_not_cover(folder):
    run = Run(folder)
    message = first_messages(secure(folder), run.grid, MODEL)[1]
    expected, plain = described(message.content)[0], message.content["arrays"]["w"]
    message.content["arrays"]["w"] = Array(plain.dtype, plain.shape, plain.stype, plain.data + b"!")
    assert run.grid.deliver(message).has_content()
    assert run.seen[0][1][0] == expected


def evaluations(strategy, grid, arrays):
    return list(strategy.configure_evaluate(1, arrays, ConfigRecord(), grid))


def scores(message, context):
    metrics = MetricRecord({"num-examples": 1, "loss": len(message.content["arrays"])})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@pytest.mark.parametrize(
    ("arrays", "other"),
    [(MODEL, update(MODEL, 1)), ({"classes": ["cat", "dog"]}, {"classes": ["dog", "cat"]})],
    ids=["a model", "no model"],
)
def test_an_evaluation_binds_whatever_arrays_it_carries(folder, arrays, other):
    grid = LocalGrid(folder, scores)
    strategy = secure(folder, flower.FedAvg(), evaluate_metrics=["loss"])
    messages = evaluations(strategy, grid, record(arrays))
    altered = RecordDict({**messages[0].content, "arrays": record(other)})
    assert "model" in grid.deliver(Message(altered, 1, "evaluate")).error.reason
    assert strategy.aggregate_evaluate(1, grid.send_and_receive(messages))["loss"] == len(arrays)


def moving_by(change):
    """A handler that adds `change(round)` to "w", in float32."""

    def handle(message, context):
        model = arrays_of(message.content["arrays"])
        model["w"] = model["w"].astype(np.float32) + change(
            message.content["config"]["server-round"]
        )
        content = {"arrays": record(model), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return handle


def test_plain_averaging_keeps_large_integers(folder):
    model = {**MODEL, "seed": np.array(2**53 + 1)}
    grid = LocalGrid(folder, moving_by(lambda round: np.float32(1)))
    assert secure(folder, bits=16).start(grid, record(model), 1).arrays["seed"].numpy() == 2**53 + 1


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_rounded_optimizer_stays_with_the_plain_one(folder, make):
    plain = make().start(LocalGrid(folder, mods=[]), record(MODEL), 4).arrays
    inner = make()
    secured = secure(folder, inner, bits=16).start(LocalGrid(folder), record(MODEL), 4).arrays
    moved = np.mean(np.abs(plain["w"].numpy() - MODEL["w"]))
    assert np.mean(np.abs(secured["w"].numpy() - plain["w"].numpy())) < moved / 1000
    current = inner.current_arrays["w"]
    np.testing.assert_array_equal(
        current.numpy() if isinstance(current, Array) else current, secured["w"].numpy()
    )


def test_steps_that_are_too_small_for_a_patch_add_up():
    step = np.full(1000, 2**-10, np.float32)
    step[0] = 1  # A word of 8 bits then stands for 2**-6.
    unrounded, model = UnroundedModel(), {"w": np.zeros(1000, np.float32)}
    for _ in range(16):
        model = unrounded.moved(model, record({"w": step}), 8)
    np.testing.assert_array_equal(model["w"], 16 * step)


def test_steps_that_are_too_small_for_a_16_bit_model_add_up(folder, caplog):
    model, step = {"w": np.full(1000, 1.5, np.float16)}, 2**-12  # a quarter of float16's gap
    grid = LocalGrid(folder, moving_by(lambda round: np.float32(step)))
    averaged = secure(folder, bits=16).start(grid, record(model), 2).arrays["w"].numpy()
    assert np.all(averaged == 1.5)
    assert [each.name for each in caplog.records if "erases most" in each.message] == ["flwr"]
    caplog.clear()
    inner = flower.FedAvgM(server_learning_rate=0.8, fraction_evaluate=0)
    stepped = secure(folder, inner, bits=16).start(grid, record(model), 5).arrays["w"].numpy()
    np.testing.assert_array_equal(stepped, model["w"] + np.float16(4 * step), strict=True)
    assert "erases most" not in caplog.text
    assert caplog.text.count("weights drift") == 1


def test_an_optimizer_goes_on_from_the_model_that_it_is_given(folder):
    grid = LocalGrid(folder, moving_by(lambda round: np.float32(1)))
    strategy = secure(folder, flower.FedAvgM(server_learning_rate=0.5), bits=16)
    for _ in range(2):
        result = strategy.start(grid, record(MODEL), 1)
        np.testing.assert_allclose(result.arrays["w"].numpy(), MODEL["w"] + 0.5, atol=1e-3)


class OwnAdam(flower.FedAdam):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.made = arrays["w"].numpy().astype(np.float32)
        return arrays, metrics


def test_a_strategy_with_its_own_aggregation_is_never_rounded(folder):
    run, inner = Run(folder), OwnAdam()
    result = run.start(inner, 2, bits=16, needs_only_mean=True)
    np.testing.assert_array_equal(result.arrays["w"].numpy(), inner.made)
    assert widths(run.grid, 1) == [4, 4, 4]


def test_a_jump_of_the_scales_is_in_flowers_log(folder, caplog):
    grid = LocalGrid(folder, moving_by(lambda round: np.float32(1000 if round == 3 else 0.1)))
    secure(folder, bits=16).start(grid, record(MODEL), 3)
    (warning,) = [each for each in caplog.records if "times as large" in each.message]
    assert (warning.name, warning.levelname) == ("flwr", "WARNING")
    assert "in round 3 the nodes' changes of 'w'" in warning.message


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_run_resumes_with_the_scales_that_release_0_2_stored(folder, is_damaged):
    secure(folder, bits=16).start(LocalGrid(folder), record(MODEL), 1)
    (stored,) = folder.glob("flwr/secagg/scales-*.json")
    path = stored.rename(stored.with_name(f"scales-{model_digest(MODEL).hex()[:32]}.json"))
    if is_damaged:
        path.write_text(json.dumps(["w"]))
    grid = LocalGrid(folder)
    secure(folder, bits=16).start(grid, record(MODEL), 1)
    assert grid.exchanges == (3 if is_damaged else 2)
