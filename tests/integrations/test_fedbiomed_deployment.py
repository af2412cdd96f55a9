"""A Fed-BioMed researcher and three nodes as processes on loopback. One node has switched."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.runtime

EXAMPLES = Path(__file__).parents[2] / "examples" / "fedbiomed"
FEDBIOMED = Path(sys.executable).parent / "fedbiomed"
# Each site's y (at x = 1) and rows. One step takes a site's slope to its y.
SITES = {"switched": (2.0, 10), "b": (-1.0, 20), "c": (1.0, 30)}


@pytest.fixture
def environment(tmp_path):
    # Fed-BioMed imports torchvision for its image data sets. It is large, and unused here.
    stand_in = tmp_path / "imports" / "torchvision"
    stand_in.mkdir(parents=True)
    (stand_in / "transforms.py").touch()
    (stand_in / "datasets.py").write_text(
        "from unittest.mock import Mock\nMNIST = ImageFolder = folder = Mock()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    return {
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        "PYTHONPATH": str(stand_in.parent),
        "OMP_NUM_THREADS": "1",
        "GRPC_SERVER_SETUP_TIMEOUT": "6",  # the researcher's wait for the nodes to connect
        "FBM_SERVER_HOST": "127.0.0.1",
        "FBM_SERVER_PORT": port,
        "FBM_RESEARCHER_IP": "127.0.0.1",
        "FBM_RESEARCHER_PORT": port,
    }


def stop(node):
    with suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)  # the command and the node that it spawned
    node.wait()


def start_node(stack, folder, environment):
    y, rows = SITES[folder.name]
    table, description = folder.with_suffix(".csv"), folder.with_suffix(".json")
    table.write_text("x,y\n" + f"1.0,{y}\n" * rows)
    fields = {"path": str(table), "data_type": "csv", "tags": "points"}
    description.write_text(json.dumps({**fields, "name": "points", "description": "points"}))
    log = stack.enter_context(folder.with_suffix(".log").open("w"))
    options = {"cwd": folder.parent, "stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
    for command in (
        ["component", "create", "-c", "node", "-p", folder],
        ["node", "-p", folder, "dataset", "add", "--file", description],
    ):
        subprocess.run([FEDBIOMED, *command], env=environment, check=True, timeout=120, **options)
    if folder.name == "switched":
        path = os.pathsep.join([str(EXAMPLES / "site"), environment["PYTHONPATH"]])
        environment = {**environment, "PYTHONPATH": path}
    command = [FEDBIOMED, "node", "-p", folder, "start"]
    stack.callback(
        stop, subprocess.Popen(command, env=environment, start_new_session=True, **options)
    )


def test_one_site_switches_while_the_others_do_not(tmp_path, environment):
    def sites_that_logged(text):
        return [site for site in SITES if text in (tmp_path / f"{site}.log").read_text()]

    with ExitStack() as stack:
        for site in SITES:
            start_node(stack, tmp_path / site, environment)
        deadline = time.monotonic() + 120
        while len(sites_that_logged("Starting task manager")) < len(SITES):
            assert time.monotonic() < deadline, f"a node did not start; see {tmp_path}"
            time.sleep(0.5)
        researcher = subprocess.run(
            [sys.executable, EXAMPLES / "researcher.py"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
    for scheme in ("LOM", "JOYE_LIBERT"):
        assert f"{scheme}: slope 0.50" in researcher.stdout, researcher.stdout + researcher.stderr
    # Fed-BioMed's validation value reuses the round's mask, which only our crypters point out.
    assert sites_that_logged("FedBioMedWarning: a mask of round") == ["switched"]
