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
from integrations.sites import NAMES, assert_is_weighted_mean, key_holders  # noqa: E402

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


def simulate(app, workspace, **variables):
    """Run the app's job, and return all that it printed."""
    variables |= {"SECAGG_TEST_RUNTIME": "nvflare", "SEEN": str(workspace)}
    with loopback_namespace() as enter:
        command = [*enter, sys.executable, "job.py", workspace]
        with Process(command, log=workspace / "job.log", cwd=app, **variables) as simulator:
            simulator.wait()
    return simulator.output


def test_sized_rounds_give_the_weighted_mean_and_outlive_a_failed_site(tmp_path):
    keys = tmp_path / "secure/local/secagg"
    subprocess.run([sys.executable, EXAMPLES / "make_sites.py", keys], check=True)
    app = shutil.copytree(EXAMPLES / "nvflare", tmp_path / "app")
    (app / "train.py").write_text(SPY + (app / "train.py").read_text())
    (app / "recorder.py").write_text(RECORDER)
    job = (app / "job.py").read_text()
    (app / "job.py").write_text(job.replace("run = ", f"{ADD_RECORDER}run = "))

    output = simulate(app, tmp_path)

    results = tmp_path / "secure/server/simulate_job"
    bounds = [float(bound) for bound in re.findall(r"error bound ([\d.e-]+)", output)]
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
    assert output.count("has checked that the model is the mean of round 0") == len(NAMES)
    assert "cannot check" not in output
    assert key_holders(tmp_path) == []


# An upload, a patch and the first tensor of this model are all over the limit. The first piece of
# each is over 10 MiB, from where NVFlare takes bytes out of a message's body.
BLOB_LIMIT = 14_000_000
WIDE_MODEL = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(80, 90_000), torch.nn.Tanh(), torch.nn.Linear(90_000, 2))
"""
ASK_OFTEN = 'recipe._job.to_server({"server": {"task_request_interval": 0.1}})\n'

# The example's optimizer. It also saves each model, and removes site-2's after the first round.
# After the second it aborts the job, so no task tells the sites to erase their keys.
WATCHED_FEDADAM = """
import os, pathlib, torch
from fedadam import FedAdam

class Watched(FedAdam):
    def update_model(self, model, aggr_result):
        folder, model = pathlib.Path(os.environ["SEEN"]), super().update_model(model, aggr_result)
        params = {name: torch.tensor(values) for name, values in model.params.items()}
        torch.save(params, folder / f"made-{self.current_round}")
        if self.current_round == 0:
            (held,) = folder.glob("secure/site-2/**/*.model")
            held.unlink()
        else:
            self.abort_signal.trigger(True)
        return model
"""


def test_fedadams_patches_and_a_lost_model_reach_the_scripts_past_the_size_limit(tmp_path):
    keys = tmp_path / "secure/local/secagg"
    subprocess.run([sys.executable, EXAMPLES / "make_sites.py", keys], check=True)
    app = shutil.copytree(EXAMPLES / "nvflare", tmp_path / "app")
    (app / "train.py").write_text(SPY.replace("site-4-1", "") + (app / "train.py").read_text())
    (app / "model.py").write_text(WIDE_MODEL)
    (app / "watched.py").write_text(WATCHED_FEDADAM)
    job = (app / "job.py").read_text().replace("bits=16,", "bits=16, controller=Watched,")
    job = job.replace("run = ", f"{ASK_OFTEN}run = ")
    (app / "job.py").write_text(f"from watched import Watched\n{job}")

    output = simulate(app, tmp_path, NVFLARE_STREAMING_MAX_BLOB_SIZE=str(BLOB_LIMIT))

    assert output.count("summed 4 sites") == 2
    assert re.findall(r"secagg: (.*) get the whole model", output) == ["'site-2'"]
    assert "full width" not in output
    assert "the sites cannot check this model" in output
    assert "'site-1' cannot check this round's model" in output
    assert key_holders(tmp_path) == []
    made = torch.load(tmp_path / "made-0")
    for site in NAMES:
        got = torch.load(tmp_path / f"{site}-1")["got"]
        assert list(got) == list(made)
        assert all(torch.equal(got[name], made[name]) for name in made)
