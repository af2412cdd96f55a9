"""The examples on NVFlare from provisioned kits, with the hardened settings of its page."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = pytest.mark.runtime
pytest.importorskip("nvflare")
torch = pytest.importorskip("torch")

import pandas as pd  # noqa: E402
from integrations import example_study, pinned_runs  # noqa: E402
from integrations.nvflare_deployment import ADMIN, SERVER, Deployment  # noqa: E402
from integrations.processes import EXAMPLES  # noqa: E402
from integrations.sites import NAMES, key_holders, make_ruled_sites  # noqa: E402

# The page's job, twice. The script is installed between the exports, so only the second brings it.
SUBMIT = """
import os, shutil, sys
from nvflare.fuel.flare_api.flare_api import new_secure_session
from secagg.integrations.nvflare import SecaggRecipe

admin, kit, reviewed, installed = sys.argv[1:]
for name in ("bare", "with-code"):
    recipe = SecaggRecipe(
        name=name, model={"class_path": "model.Net"}, train_script=installed, min_clients=3,
        num_rounds=2, terms="terms", bits=16, metrics=["accuracy"],
    )
    recipe.add_server_config({"dead_client_grace_period": 1, "dead_client_check_lead_time": 1})
    recipe.export("jobs")
    shutil.copy(reviewed, installed)
session = new_secure_session(admin, kit, timeout=120)
try:
    for name in ("with-code", "bare"):
        job = session.submit_job(os.path.abspath(f"jobs/{name}"))
        session.monitor_job(job, poll_interval=1)
        print(name, session.get_job_meta(job)["status"])
    shutil.copytree(session.download_job_result(job), "result")
finally:
    session.close()
"""
# Put before the example's script: one site stops once it has its task, so a test can kill it there.
HOLD_WEST = """
import os, pathlib, threading
import nvflare.client as flare

def holding_receive(receive=flare.receive):
    model = receive()
    if flare.get_site_name() == "west":
        pathlib.Path(os.environ["SHARED_FOLDER"], "west-has-its-task").touch()
        threading.Event().wait()
    return model

flare.receive = holding_receive
"""
SUBMIT_HELD = """
import sys
import held_study, study
from nvflare.recipe import ProdEnv
from secagg.integrations.nvflare.study import StudyRecipe

hub, clinic = held_study.Hub(terms=study.TERMS_FILE), held_study.Clinic()
recipe = StudyRecipe(hub, clinic, min_clients=3, installed=["held_study"])
recipe.add_server_config({"dead_client_grace_period": 1, "dead_client_check_lead_time": 1})
recipe.execute(ProdEnv(sys.argv[2], login_timeout=120, username=sys.argv[1])).get_result()
"""
SITES = ["north", "south", "east", "west"]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    modules = [EXAMPLES / "nvflare", example_study.FOLDER, Path(__file__).with_name("faults")]
    classes = ["on_nvflare.Hub", "on_nvflare.Clinic", "held_study.Hub", "held_study.Clinic"]
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("nvflare")
        yield Deployment(folder, stack, SITES, modules=modules, classes=classes)


def hand_out(federation, keys):
    for party in federation.parties:
        shutil.rmtree(federation.secagg_folder(party))
        shutil.copytree(keys, federation.secagg_folder(party))


def test_the_ready_made_job_runs_a_pinned_plan_where_code_is_refused(federation):
    server = federation.secagg_folder(SERVER)
    configs = [federation.secagg_folder(site) / f"{site}.json" for site in SITES]
    pinned_runs.agree_on_a_plan(server, configs)

    def nvflare_job(*arguments):
        kit = ["--startup-kit", federation.kits / ADMIN]
        command = federation.python("-m", "nvflare.cli", "job", *arguments, *kit)
        command.wait()
        return command.output

    submitted = nvflare_job("submit", "-j", EXAMPLES / "pinned/nvflare")
    job = re.search(r"[0-9a-f]{8}-[0-9a-f-]{27}", submitted)[0]
    outcome = nvflare_job("wait", job)
    log = federation.parties[SERVER].output
    assert "FINISHED:COMPLETED" in outcome, log
    assert "round 2 of 2 is done, by 4 of 4 sites" in log
    pinned_runs.assert_sites_hold_the_last_model(configs, server / "study.terms", server / "run")
    assert pd.read_csv(server / "run/scores.csv")["accuracy"].iloc[-1] > 0.8
    assert key_holders(federation.kits) == []
    # NVFlare can stream its own log to the server.
    own_log = (configs[0].with_name("north-state") / "site.log").read_text()
    assert "the model of round 2 is checked" in own_log
    assert "is checked" not in federation.parties["north"].output


def test_the_pages_job_outlives_a_site_and_one_that_brings_code_fails(federation, tmp_path):
    keys = tmp_path / "keys"
    make_ruled_sites(keys, threshold=2 / 3, handshake=True)
    for name, site in zip(NAMES, SITES, strict=True):
        (keys / f"{name}.json").rename(keys / f"{site}.json")
    hand_out(federation, keys)
    scripts = tmp_path / "reviewed.py", tmp_path / "train.py"
    scripts[0].write_text(HOLD_WEST + (EXAMPLES / "nvflare/train.py").read_text())
    job = federation.python("-c", SUBMIT, ADMIN, federation.kits / ADMIN, *scripts)
    job.wait_until((federation.folder / "west-has-its-task").exists)
    federation.parties["west"].kill()
    job.wait()
    federation.restart("west")
    log = federation.parties[SERVER].output
    assert "with-code FINISHED:FAILED_TO_RUN" in job.output, log
    assert "BYOC not permitted" in log
    assert "bare FINISHED:COMPLETED" in job.output, log
    saved = torch.load(next((federation.folder / "result").rglob("FL_global_model.pt")))
    assert saved["meta_props"]["nr_aggregated"] == 3
    assert "site-4 counts: the runtime reports that it is no longer connected" in log
    assert "summed 3 sites: 'site-1', 'site-2', 'site-3';" in log  # the second round, without it
    assert saved["model"]["1.num_batches_tracked"] > 0
    assert "has checked that the model is the mean" in federation.parties["north"].output
    assert key_holders(federation.kits) == ["site-4"]


def test_the_study_outlives_a_site_and_its_server_and_agrees_with_one_process(federation, tmp_path):
    study, folder = example_study.load("study"), federation.folder
    study.set_up(tmp_path / "keys")
    hand_out(federation, tmp_path / "keys")
    job = federation.python("-c", SUBMIT_HELD, ADMIN, federation.kits / ADMIN)

    job.wait_until((folder / "west-is-held").exists)
    federation.parties["west"].kill()
    expected = example_study.model_in_one_process(study, tmp_path / "alone", 1)
    example_study.assert_same_model(folder / "after-1", expected)

    job.wait_until((folder / "north-is-held").exists)
    for process in [job, *federation.parties.values()]:
        process.kill()
    federation.start(SITES[:3])
    launcher = example_study.FOLDER / "on_nvflare.py"
    federation.python(launcher, federation.kits / ADMIN, "--user", ADMIN).wait()
    expected = example_study.model_in_one_process(study, tmp_path / "alone", 3, absent=["west"])
    last = federation.secagg_folder(SERVER) / "run/last.safetensors"
    example_study.assert_same_model(last, expected)
