import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
from digits_plan import Digits, digits, same

from secagg import UsageError
from secagg.training import Executor, Learner, NodeLearner, ReturnCode, TrainingReply


class Diary(Learner):
    def __init__(self):
        self.events = []

    def initialize(self):
        self.events.append("initialize")

    def train(self, payload, abort):
        self.events.append("enter")
        time.sleep(0.005)
        self.events.append("leave")
        return payload

    def validate(self, payload, abort):
        raise RuntimeError("patient 4711")

    def finalize(self):
        self.events.append("finalize")


def test_tasks_run_one_at_a_time_between_initialize_and_finalize():
    learner = Diary()
    with Executor(learner, names={"train": "fit"}) as executor, ThreadPoolExecutor(3) as pool:
        assert executor.execute("train").code is ReturnCode.UNKNOWN_TASK
        assert learner.events == []
        results = list(pool.map(executor.execute, ["fit"] * 3, [b"1", b"2", b"3"]))
    assert [result.payload for result in results] == [b"1", b"2", b"3"]
    assert executor.execute("fit").code is ReturnCode.REFUSED
    executor.finalize()
    assert learner.events == ["initialize", *["enter", "leave"] * 3, "finalize"]


def test_return_codes_tell_the_failures_apart(sites):
    federation = sites()
    own, real = Executor(Diary()), Executor(NodeLearner(federation.a))
    assert own.execute("submit_model").code is ReturnCode.EMPTY_RESULT
    crashed = own.execute("validate")
    assert crashed.code is ReturnCode.EXCEPTION
    assert "4711" not in crashed.reason
    for task, payload in [
        ("train", b"x"),
        ("train", 1),
        ("validate", federation.request().to_bytes()),
    ]:
        assert real.execute(task, payload).code is ReturnCode.BAD_REQUEST
    assert real.execute("train", federation.request().to_bytes()).code is ReturnCode.REFUSED
    for collector in (
        federation.open(federation.request(parameters=Digits({"width": 3}).shared_parameters())),
        federation.open(federation.request(), state_ids={"a": "unknown"}),
        sites().open(federation.request()),
    ):
        request = collector.request_for("a").to_bytes()
        assert real.execute("train", request).code is ReturnCode.BAD_REQUEST


@pytest.mark.parametrize("names", [{"fit": "train"}, {"train": "validate"}])
def test_bad_task_names_are_refused(names):
    with pytest.raises(UsageError, match="distinct"):
        Executor(Diary(), names=names)


def test_a_whole_round_carries_the_global_models_metrics(sites):
    federation = sites(data=digits(dict.fromkeys("abc", 50)), session={"threshold": 0.5})
    executors = {name: Executor(NodeLearner(node)) for name, node in federation.nodes.items()}
    collector = federation.open(federation.request(args={"validation_ratio": 0.2}))
    for name, executor in executors.items():
        request = collector.request_for(name).to_bytes()
        assert executor.execute("configure", request).code is ReturnCode.OK
        collector.add(executor.execute("train", request).payload)
    while asks := collector.follow_ups():
        for name, ask in asks.items():
            collector.add_answer(executors[name].execute("answer", ask).payload)
    own = [node.last_round.metrics["global/accuracy"] for node in federation.nodes.values()]
    assert collector.finish().metrics["global/accuracy"] == pytest.approx(sum(own) / 3)


def test_abort_stops_between_batches_and_spends_nothing(sites):
    class Slow(Digits):
        def training_step(self, batch):
            steps.append(1)
            running.set()
            assert aborted.wait(30)
            return super().training_step(batch)

    steps, running, aborted = [], threading.Event(), threading.Event()
    federation = sites(Slow)
    executor = Executor(NodeLearner(federation.a))
    request = federation.open(federation.request()).request_for("a").to_bytes()
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(executor.execute, "train", request)
        assert running.wait(30)
        executor.abort()
        aborted.set()
    assert (task.result().code, len(steps)) == (ReturnCode.ABORTED, 1)
    assert TrainingReply.from_bytes(task.result().payload).step == "train"
    assert executor.execute("train", request).code is ReturnCode.OK


def test_only_a_node_that_does_not_force_protection_submits_its_model(sites):
    forced, allowed = sites(), sites(policy="allowed")
    assert Executor(NodeLearner(allowed.a)).execute("submit_model").code is ReturnCode.EMPTY_RESULT
    results = []
    for federation in (forced, allowed):
        federation.reply(federation.request())
        results.append(Executor(NodeLearner(federation.a)).execute("submit_model"))
    assert (results[0].code, results[0].payload) == (ReturnCode.REFUSED, b"")
    assert same(safetensors.torch.load(results[1].payload), allowed.a.last_round.parameters)
