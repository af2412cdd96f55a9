"""examples/nvflare on NVFlare's simulator."""

import json
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.runtime
pytest.importorskip("nvflare")
torch = pytest.importorskip("torch")

from integrations.processes import EXAMPLES, Process, loopback_namespace  # noqa: E402
from integrations.sites import NAMES, assert_is_weighted_mean  # noqa: E402

# Put before the example's script: saves what it gets and sends, and streams one metric.
SPY = """
import os, torch
import nvflare.client as flare
from secagg.integrations.nvflare.analytics import NVFlareReceiver
from secagg.training import MetricsStream

def spying_send(update, send=flare.send):
    site, received = flare.get_site_name(), flare.receive()
    name = f"{site}-{received.current_round}"
    if name == "site-4-1":
        raise OSError("the site's disk broke")
    seen = {"got": received.params, "sent": update.params, **update.meta, **update.metrics}
    torch.save(seen, os.path.join(os.environ["SEEN"], name))
    with MetricsStream(NVFlareReceiver()) as stream:
        stream.sender(site).send("streamed", 0.25, step=7)
    send(update)

flare.send = spying_send
"""

# Added to the example's job: a server component that saves the metrics streamed to it.
RECORDER = """
import json, os
from nvflare.apis.analytix import AnalyticsData
from nvflare.apis.dxo import from_shareable
from nvflare.app_common.widgets.streaming import AnalyticsReceiver

class Recorder(AnalyticsReceiver):
    def initialize(self, fl_ctx): pass
    def finalize(self, fl_ctx): pass
    def save(self, fl_ctx, shareable, record_origin):
        data = AnalyticsData.from_dxo(from_shareable(shareable))
        with open(os.path.join(os.environ["SEEN"], record_origin + ".json"), "w") as file:
            json.dump([data.tag, data.value, data.step], file)
"""
ADD_RECORDER = "from recorder import Recorder\nrecipe._job.to_server(Recorder())\n"


def test_sized_rounds_give_the_weighted_mean_and_outlive_a_failed_site(tmp_path):
    keys = tmp_path / "secure/local/secagg"
    subprocess.run([sys.executable, EXAMPLES / "make_sites.py", keys], check=True)
    app = shutil.copytree(EXAMPLES / "nvflare", tmp_path / "app")
    (app / "train.py").write_text(SPY + (app / "train.py").read_text())
    (app / "recorder.py").write_text(RECORDER)
    job = (app / "job.py").read_text()
    (app / "job.py").write_text(job.replace("run = ", f"{ADD_RECORDER}run = "))

    variables = {"SECAGG_TEST_RUNTIME": "nvflare", "SEEN": str(tmp_path)}
    with loopback_namespace() as enter:
        command = [*enter, sys.executable, "job.py", tmp_path]
        with Process(command, log=tmp_path / "job.log", cwd=app, **variables) as simulator:
            simulator.wait()

    results = tmp_path / "secure/server/simulate_job"
    bounds = [float(bound) for bound in re.findall(r"error bound ([\d.e-]+)", simulator.output)]
    assert len(bounds) == 2
    assert max(bounds) < 1e-3
    second = torch.load(tmp_path / "site-1-1")["got"]
    last = torch.load(results / "app_server/FL_global_model.pt")["model"]
    for round, (model, sites) in enumerate([(second, NAMES), (last, NAMES[:3])]):
        seen = [torch.load(tmp_path / f"{site}-{round}") for site in sites]
        weights = [each["NUM_STEPS_CURRENT_ROUND"] for each in seen]
        assert_is_weighted_mean(
            model, [each["sent"] for each in seen], weights, error=1.1 * bounds[round]
        )

    accuracy = sum(each["accuracy"] * weight for each, weight in zip(seen, weights, strict=True))
    record = json.loads(next(results.rglob("round_metrics.jsonl")).read_text().splitlines()[-1])
    assert record["aggregated_metrics"] == [
        {"name": "accuracy", "value": pytest.approx(accuracy / sum(weights))}
    ]
    assert record["sites"] == []
    best = torch.load(results / "app_server/best_FL_global_model.pt")["model"]
    assert_is_weighted_mean(best, [second], [1])
    assert torch.load(results / "app_server/FL_global_model.pt")["meta_props"]["secagg_scales"]
    assert json.loads((tmp_path / "site-1.json").read_text()) == ["streamed", 0.25, 7]
