"""The examples on a SuperLink and four SuperNodes."""

import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

pytestmark = pytest.mark.runtime
pytest.importorskip("flwr")
pytest.importorskip("torch")

from integrations import example_study  # noqa: E402
from integrations.flower_deployment import Deployment  # noqa: E402
from integrations.processes import EXAMPLES  # noqa: E402
from integrations.sites import assert_is_weighted_mean, key_holders  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

SITES = [1, 2, 3, 4]
# Messages to a site: the greeting, the handshake, a threshold's three, and a second sum.
FIRST_ROUND = 1 + 3 + 3 + 1


def updates_of(sites, start):
    """Training is deterministic, so repeating it here gives each site's update and weight."""
    task = runpy.run_path(str(EXAMPLES / "flower/secure_app/task.py"))
    for site in sites:
        model = task["make_model"]()
        model.load_state_dict(start)
        weight = task["train"](model, site)[0]
        yield model.state_dict(), weight


def test_sized_rounds_give_the_weighted_mean_and_outlive_a_killed_supernode(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "make_sites.py", tmp_path], check=True)
    app = shutil.copytree(EXAMPLES / "flower", tmp_path / "app")
    configs = {site: f"site={site} secagg='{tmp_path}/site-{site}.json'" for site in SITES}
    with ExitStack() as stack:
        deployment = Deployment(tmp_path, stack, configs, tls=False)
        run = deployment.run(app, f"folder='{tmp_path}'")
        # The next message asks it to train. Loading torch then takes far longer than this wait.
        run.wait_until(lambda: deployment.messages_to(4) > FIRST_ROUND)
        deployment.nodes[4].kill()
        run.wait()

    assert (tmp_path / "round-2.safetensors").exists(), run.output
    models = [load_file(tmp_path / f"round-{round}.safetensors") for round in range(3)]
    bounds = [float(bound) for bound in re.findall(r"error bound ([\d.e-]+)", run.output)]
    assert len(bounds) == 2
    assert max(bounds) < 1e-3
    for round, sites in enumerate([SITES, SITES[:3]]):
        updates, weights = zip(*updates_of(sites, models[round]), strict=True)
        assert_is_weighted_mean(models[round + 1], updates, weights, error=1.1 * bounds[round])
    # The second round, and the end. So no patch had to be sent again, whole.
    assert deployment.messages_to(1) == FIRST_ROUND + 3 + 1
    assert "has checked that the model is the mean of round 1" in deployment.nodes[1].output
    assert "cannot check" not in run.output + deployment.nodes[1].output
    assert key_holders(tmp_path) == ["site-4"]
    assert "'site-4' may still hold this run's keys" in run.output


def test_the_study_runs_over_tls_and_agrees_with_one_process(tmp_path):
    # Without a threshold or a handshake the model is the same, in 7 slow exchanges and not 23.
    study = example_study.load("study")
    study.TERMS.update(threshold=None, handshake=False)
    study.set_up(tmp_path)
    app = shutil.copytree(example_study.FOLDER, tmp_path / "app")
    configs = {site: f"secagg='{tmp_path}/{site}.json'" for site in study.SITES}
    with ExitStack() as stack:
        run = Deployment(tmp_path, stack, configs, tls=True).run(
            app, f"folder='{tmp_path}' rounds=1"
        )
        run.wait()
    last = tmp_path / "flower-run/last.safetensors"
    assert last.exists(), run.output
    study = example_study.load("study")
    expected = example_study.model_in_one_process(study, tmp_path / "alone", 1)
    example_study.assert_same_model(last, expected)
