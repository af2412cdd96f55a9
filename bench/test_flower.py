"""Bytes a value under Flower, down plus up, with an evaluation in every round."""

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from integrations.conftest import flower_process  # noqa: F401
from integrations.flower_grid import COUNTS, LocalGrid, arrays_of, record, secure, site_of
from integrations.sites import make_ruled_sites
from layered_model import ROUNDS, TARGETS, VALUES, first_model, trained

pytestmark = pytest.mark.usefixtures("flower_process")


def handler(message, context):
    site, round = site_of(context), message.content["config"]["server-round"]
    content = RecordDict({"metrics": MetricRecord({"num-examples": COUNTS[site], "loss": 0.5})})
    if message.metadata.message_type == "train":
        content["arrays"] = record(trained(arrays_of(message.content["arrays"]), site, round))
    return Message(content, reply_to=message)


class CountingGrid(LocalGrid):
    """Counts the objects into which Flower cuts each message for its SuperLink."""

    total = 0

    def deliver(self, message):
        reply, self.wire = super().deliver(message), b""
        for each in (message, reply):
            self.total += sum(len(part.deflate()) for part in get_all_nested_objects(each).values())
        return reply


@pytest.mark.parametrize("bits", TARGETS)
@pytest.mark.parametrize("kind", [FedAvg, FedAdam])
def test_bytes_a_value(report, tmp_path, kind, bits):
    make_ruled_sites(tmp_path)
    grid, totals = CountingGrid(tmp_path, handler), []
    metrics = {"train_metrics": ["loss"], "evaluate_metrics": ["loss"]}
    strategy = secure(tmp_path, kind(), terms=tmp_path / "terms", bits=bits, **metrics)
    result = strategy.start(
        grid, record(first_model()), ROUNDS, evaluate_fn=lambda *_: totals.append(grid.total)
    )
    assert len(result.evaluate_metrics_clientapp) == ROUNDS
    first, *later = np.diff(totals) / (len(COUNTS) * VALUES)
    label = f"Flower, {kind.__name__}, bits={bits}: down and up"
    report(f"{label}, first round", first, "B")
    report(f"{label}, later rounds", np.mean(later), "B", at_most=TARGETS[bits])
