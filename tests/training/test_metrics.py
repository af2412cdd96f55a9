import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from secagg._base.errors import UsageError
from secagg.training import JsonLinesReceiver, MetricsReceiver, MetricsStream, TensorBoardReceiver


class Recorder(MetricsReceiver):
    def __init__(self):
        self.events = []

    def initialize(self):
        self.events.append("initialize")

    def save(self, record):
        self.events.append("enter")
        time.sleep(0.001)
        self.events.append("leave")

    def finalize(self):
        self.events.append("finalize")


def test_saves_are_serialised_and_records_after_the_end_are_dropped():
    recorder = Recorder()
    with MetricsStream(recorder) as stream, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: stream.sender(f"n{i}").send("loss", i), range(20)))
    stream.sender("late").send("loss", 1)
    stream.close()
    assert recorder.events == ["initialize", *["enter", "leave"] * 20, "finalize"]


@pytest.mark.parametrize("method", ["initialize", "save", "finalize"])
def test_a_failing_receiver_is_logged_once_and_stops_nothing(method, caplog):
    broken, sound = Recorder(), Recorder()
    setattr(broken, method, lambda *_: 1 / 0)
    with MetricsStream(broken, sound) as stream:
        for step in range(3):
            stream.sender("a").send("loss", 1.0, step=step)
    assert sound.events.count("leave") == 3
    assert sound.events[-1] == "finalize"
    assert len(caplog.records) == 1


def test_json_lines_hold_origin_type_and_step(tmp_path):
    with MetricsStream(JsonLinesReceiver(tmp_path / "new" / "m.jsonl")) as stream:
        stream.sender("a").send("loss", torch.tensor(0.5, requires_grad=True), step=3)
        stream.sender("b").send("f1", {"x": 1, "y": float("nan")}, type="scalars")
        stream.sender("b").send("note", "two\nlines", type="text")
    rows = map(json.loads, (tmp_path / "new" / "m.jsonl").read_text().splitlines())
    assert [(r["origin"], r["tag"], r["value"], r["type"], r["step"]) for r in rows] == [
        ("a", "loss", 0.5, "scalar", 3),
        ("b", "f1", {"x": 1.0, "y": None}, "scalars", 0),
        ("b", "note", "two\nlines", "text", 0),
    ]


def test_tensorboard_reads_back_what_was_sent(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with MetricsStream(TensorBoardReceiver(tmp_path / "tb")) as stream:
        stream.sender("a").send("loss", 0.5, step=1)
        stream.sender("a").send("loss", 0.25, step=2)
        stream.sender("a").send("f1", {"x": 0.75}, type="scalars")
        stream.sender("a").send("note", "hello", type="text")
        stream.sender("../b").send("loss", 1.0)
    events = reader.EventAccumulator(str(tmp_path / "tb" / "a")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(1, 0.5), (2, 0.25)]
    assert events.Scalars("f1/x")[0].value == 0.75
    assert events.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"hello"]
    assert [path.name for path in tmp_path.iterdir()] == ["tb"]
    assert len(list((tmp_path / "tb").iterdir())) == 2


@pytest.mark.parametrize(
    ("value", "options"),
    [("1", {}), (torch.ones(2), {}), (1, {"type": "text"}), (1, {"type": "x"}), (1, {"step": -1})],
)
def test_a_value_that_does_not_fit_is_refused(value, options):
    with pytest.raises(UsageError, match="'loss'"):
        MetricsStream().sender("a").send("loss", value, **options)
