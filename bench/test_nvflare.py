"""Bytes a value under NVFlare, down plus up. A script scores the model that it gets to train."""

import runpy

import numpy as np
import pytest
from integrations.nvflare_federation import WEIGHTS, Federation, serialised
from integrations.processes import EXAMPLES
from integrations.sites import NAMES, make_ruled_sites
from layered_model import ROUNDS, TARGETS, VALUES, first_model, trained
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from secagg.integrations.nvflare import SecaggController

FedAdam = runpy.run_path(str(EXAMPLES / "nvflare/fedadam.py"))["FedAdam"]


def script(site, task):
    model = FLModelUtils.from_shareable(task)
    params = trained(model.params, NAMES.index(site), model.current_round)
    meta = {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}
    return FLModelUtils.to_shareable(FLModel(params=params, metrics={"loss": 0.5}, meta=meta))


@pytest.mark.parametrize("bits", TARGETS)
@pytest.mark.parametrize(("name", "kind"), [("FedAvg", SecaggController), ("FedAdam", FedAdam)])
def test_bytes_a_value(report, tmp_path, monkeypatch, name, kind, bits):
    federation, rounds = Federation(tmp_path, make_ruled_sites), []

    class Counting(kind):
        def update_model(self, model, aggr_result):
            down = sum(map(sum, federation.downloads.values()))
            up = sum(len(serialised(reply)) for reply in federation.replies)
            rounds.append((down + up) / (len(NAMES) * VALUES))
            for counted in (federation.replies, *federation.downloads.values()):
                counted.clear()
            return super().update_model(model, aggr_result)

    monkeypatch.setitem(FedAdam.update_model.__globals__, "BITS", bits)
    federation.script = script
    options = {"terms": "terms", "bits": bits, "metrics": ["loss"], "num_rounds": ROUNDS}
    assert federation.train(workflow=Counting, model=first_model(), **options).metrics
    label = f"NVFlare, {name}, bits={bits}: down and up"
    report(f"{label}, first round", rounds[0], "B")
    report(f"{label}, later rounds", np.mean(rounds[1:]), "B", at_most=TARGETS[bits])
