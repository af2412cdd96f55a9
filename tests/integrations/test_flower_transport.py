"""What Flower's SuperLink does between the parties: its own error replies, and TTLs."""

import time
from functools import partial

import pytest

pytest.importorskip("flwr")

from flwr.app import DEFAULT_TTL
from flwr.server.superlink.linkstate import utils as superlink
from flwr.serverapp.strategy import FedAvg
from integrations.flower_grid import (
    MODEL,
    LocalGrid,
    assert_mean_of,
    first_messages,
    record,
    secure,
)
from integrations.sites import NAMES, make_ruled_sites, make_sites

from secagg import DropoutError, Noise, UsageError

pytestmark = pytest.mark.usefixtures("flower_process")

BUDGET = {"budget": {"epsilon": 1000, "delta": 1e-5, "unit": "site"}}
SUPERLINK_ERRORS = {
    "Node Unavailable": lambda about: superlink.create_message_error_unavailable_res_message(
        about, "node_unavail"
    ),
    "Reply Message Unavailable": lambda about: (
        superlink.create_message_error_unavailable_res_message(about, "msg_unavail")
    ),
    "expired due to its TTL": lambda about: superlink.create_message_error_unavailable_ins_message(
        about.message_id, about.run_id
    ),
}


class LinkedGrid(LocalGrid):
    """As the real one, it gives each message an id, and no node has the SuperLink's own id, 1.

    Attributes:
        errors: how the SuperLink answers for node 14, by the number of the exchange.
        delays: how long after its making each node gets a message, by that node's clock.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.contexts = {10 + site: each for site, each in self.contexts.items()}
        self.errors, self.delays, self.messages, self.ttls = {}, {}, [], []

    def send_and_receive(self, messages, *, timeout=None):
        self.ttls += [message.metadata.ttl for message in messages[:1]]
        return super().send_and_receive(messages, timeout=timeout)

    def deliver(self, message):
        about = message.metadata
        about.__dict__["_message_id"] = message.object_id
        self.messages.append(message)
        if about.dst_node_id == 14 and self.exchanges in self.errors:
            return self.errors[self.exchanges](about)
        about.created_at = time.time() - self.delays.get(about.dst_node_id, 0)
        return super().deliver(message)


@pytest.fixture
def grid(tmp_path):
    make_sites(tmp_path, threshold="2/3")
    return LinkedGrid(tmp_path)


def grid_sites(grid, folder, **options):
    pytest.importorskip("torch")
    from secagg.integrations.flower.study import GridSites

    if "terms" not in options:
        options["roster"] = [folder / f"{name}.pub" for name in NAMES]
    return GridSites(grid, identity=folder / "server.key", **options)


@pytest.mark.parametrize("words", SUPERLINK_ERRORS)
@pytest.mark.parametrize("exchange", [0, 1, 2], ids=["greeting", "training", "second sum"])
def test_the_superlinks_reason_is_given_for_its_node(grid, tmp_path, exchange, words):
    grid.errors[exchange] = SUPERLINK_ERRORS[words]
    model = {"w": MODEL["w"].repeat(100), "steps": MODEL["steps"]}
    with pytest.raises(DropoutError, match=f"(site 14 sent no key|site-4): .*{words}"):
        secure(tmp_path, bits=16).start(grid, record(model), num_rounds=1)


def test_the_superlinks_reason_is_given_for_an_evaluation(grid, tmp_path, caplog):
    grid.errors[2] = SUPERLINK_ERRORS["Node Unavailable"]
    strategy = secure(tmp_path, FedAvg(), evaluate_metrics=["loss"])
    assert_mean_of([1, 2, 3, 4], strategy.start(grid, record(MODEL), num_rounds=1))
    assert "site-4: Error: Node Unavailable" in caplog.text


def test_a_study_hears_why_a_node_gave_no_reply(grid, tmp_path):
    sites = grid_sites(grid, tmp_path, timeout=90_000)
    grid.errors[0] = SUPERLINK_ERRORS["Node Unavailable"]
    assert "Node Unavailable" in dict(sites.exchange({14: b"message"}))[14]
    assert grid.ttls == [90_000]
    del grid.contexts[14]
    assert "no longer connected" in dict(sites.exchange({14: b"message"}))[14]


def test_a_node_that_signs_off_within_a_round_is_named(grid, tmp_path):
    strategy = secure(tmp_path, threshold=2 / 3)
    replies = grid.send_and_receive(list(first_messages(strategy, grid).values()))
    del grid.contexts[13], grid.contexts[14]
    with pytest.raises(DropoutError, match=r"site-4: .*no longer connected"):
        strategy.aggregate_train(1, replies)


def test_a_node_that_has_left_is_named_if_too_few_remain(grid, tmp_path):
    def leave(round, arrays):
        if round == 1:
            del grid.contexts[13], grid.contexts[14]

    with pytest.raises(DropoutError, match=r"14: .*no longer connected"):
        secure(tmp_path).start(grid, record(MODEL), num_rounds=2, evaluate_fn=leave)


@pytest.mark.parametrize(("timeout", "ttl"), [(0.5, 0.5), (200_000, 200_000), (None, 1e9)])
def test_each_message_lives_as_long_as_the_server_waits(grid, tmp_path, timeout, ttl):
    secure(tmp_path, threshold=2 / 3, timeout=70).start(grid, record(MODEL), 1, timeout)
    assert grid.ttls == [70, ttl, 70, 70]
    secure(tmp_path, timeout=timeout).start(grid, record(MODEL), num_rounds=1)
    assert grid.ttls[4:] == [ttl, 3600]


def test_a_strategys_own_ttl_holds_and_so_does_flowers_in_a_loop_of_ones_own(grid, tmp_path):
    class Hasty(FedAvg):
        def configure_train(self, *arguments):
            messages = super().configure_train(*arguments)
            for message in messages:
                message.metadata.ttl = 30
            return messages

    secure(tmp_path, Hasty(fraction_evaluate=0)).start(grid, record(MODEL), num_rounds=1)
    assert grid.ttls == [600, 30]
    assert first_messages(secure(tmp_path), grid)[11].metadata.ttl == DEFAULT_TTL


def test_a_timeout_that_no_message_can_meet_is_refused(tmp_path, grid):
    with pytest.raises(UsageError, match="timeout"):
        secure(tmp_path).start(grid, record(MODEL), timeout=0)


def test_an_expired_task_costs_nothing_but_a_repeat_is_answered(tmp_path):
    sites, grid = make_ruled_sites(tmp_path, BUDGET), LinkedGrid(tmp_path)
    # Node 12's clock is as far behind as Flower allows, and 13's is ahead.
    grid.delays = {12: -300, 13: 62, 14: 70}
    strategy = secure(tmp_path, terms=tmp_path / "terms", noise=Noise(1.0, 1.0))
    with pytest.raises(DropoutError, match=r"site-4: .*stopped waiting"):
        strategy.start(grid, record({"w": MODEL["w"], "steps": MODEL["steps"]}), 1, timeout=60)
    assert [site.rules.budget.spent > 0 for site in sites] == [True, True, True, False]
    assert sites[3].failures == 0

    task = [message for message in grid.messages if message.metadata.dst_node_id == 11][-1]
    sent, grid.delays = grid.wire, {11: 70}
    assert grid.deliver(task).content["secagg-upload"]["upload"].data in sent


def test_a_study_runs_no_expired_task(tmp_path, caplog):
    pytest.importorskip("torch")
    from digits_plan import Digits, digits

    from secagg.federation import Experiment, StudySite
    from secagg.integrations.flower.study import StudyApp

    ruled = make_ruled_sites(tmp_path, {"validation_ratio": 0.2}, threshold=2 / 3)
    grid, site = LinkedGrid(tmp_path), partial(StudySite, plans=[Digits])
    grid.app = StudyApp(lambda config, context: site(config, digits({"a": 20})["a"]))
    grid.delays = {14: 70}
    Experiment(Digits, grid_sites(grid, tmp_path, terms=tmp_path / "terms", timeout=60)).run(1)
    assert "site-4 counts: it stopped, at step join: the request came after" in caplog.text
    assert ruled[3].failures == 0
