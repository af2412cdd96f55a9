"""examples/flower on a SuperLink and four SuperNodes, each a process of its own."""

import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

pytestmark = pytest.mark.runtime
pytest.importorskip("flwr")
torch = pytest.importorskip("torch")

from integrations.processes import EXAMPLES, Process, free_ports, is_listening  # noqa: E402
from integrations.sites import assert_is_weighted_mean  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class Deployment:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        subprocess.run([sys.executable, EXAMPLES / "make_sites.py", folder], check=True)
        shutil.copytree(EXAMPLES / "flower", folder / "app")
        port, *node_ports = free_ports(5)
        listen = ["--insecure", "--host", "127.0.0.1", "--port"]
        link = self._start("link", ["flower-superlink", *listen, port])
        link.wait_until(lambda: is_listening(port))
        (folder / "cli").mkdir()
        (folder / "cli/config.toml").write_text(
            f'[superlink]\ndefault = "test"\n'
            f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        self.nodes = {}
        for site, node_port in enumerate(node_ports, 1):
            config = f"site={site} secagg='{folder}/site-{site}.json'"
            command = ["flower-supernode", *listen, node_port, "--node-config", config]
            self.nodes[site] = self._start(
                f"node-{site}", [*command, "--superlink", f"127.0.0.1:{port}"]
            )

    def run(self, config):
        for old in self.folder.glob("round-*"):
            old.unlink()
        config = f"folder='{self.folder}' {config}"
        return self._start("cli", ["flwr", "run", self.folder / "app", "--stream", "-c", config])

    def messages_to(self, site):
        return self.nodes[site].output.count("Receiving: train message")

    def assert_round_is_mean_of(self, round, sites, run):
        """Training is deterministic, so repeating it here gives each site's update."""
        saved = self.folder / f"round-{round}.safetensors"
        assert saved.exists(), run.output  # `flwr run` exits with 0 even if the app fails
        task = runpy.run_path(str(EXAMPLES / "flower/secure_app/task.py"))
        updates, weights = [], []
        for site in sites:
            model = task["make_model"]()
            model.load_state_dict(load_file(self.folder / f"round-{round - 1}.safetensors"))
            weights.append(task["train"](model, site)[0])
            updates.append(model.state_dict())
        assert_is_weighted_mean(load_file(saved), updates, weights)

    def _start(self, name, command):
        log, home = self.folder / f"{name}.log", str(self.folder / name)
        return self._stack.enter_context(Process(command, log=log, FLWR_HOME=home, **QUIET))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # as on the sites, for the same rounding
        yield Deployment(tmp_path_factory.mktemp("flower"), stack)


def test_two_rounds_give_the_weighted_mean(deployment):
    run = deployment.run("rounds=2")
    run.wait()
    for round in (1, 2):
        deployment.assert_round_is_mean_of(round, [1, 2, 3, 4], run)
    assert deployment.messages_to(1) == 1 + 2


def test_a_round_outlives_a_killed_supernode(deployment):
    before = deployment.messages_to(4)
    run = deployment.run("rounds=1 survive-dropouts=true")
    # The second message asks it to train. Loading torch then takes far longer than this wait.
    run.wait_until(lambda: deployment.messages_to(4) == before + 2)
    deployment.nodes[4].kill()
    run.wait()
    deployment.assert_round_is_mean_of(1, [1, 2, 3], run)
    assert deployment.messages_to(1) == before + 1 + 3
