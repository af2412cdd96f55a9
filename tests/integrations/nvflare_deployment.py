"""NVFlare from provisioned kits, on loopback, hardened as docs/guides/nvflare.md says."""

import json
import re
import sys
from pathlib import Path

from integrations.processes import Process, free_ports, loopback_namespace

SERVER, ADMIN = "localhost", "admin@example.org"
PAGE = Path(__file__).parents[2] / "docs/guides/nvflare.md"
BUILDERS = [
    "workspace.WorkspaceBuilder",
    "static_file.StaticFileBuilder",
    "cert.CertBuilder",
    "signature.SignatureBuilder",
]


def documented(key):
    """Return the page's JSON block that has `key`."""
    blocks = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL))
    return next(block for block in blocks if key in block)


class Deployment:
    def __init__(self, folder, stack, sites, *, modules, classes):
        """`modules` are folders of installed code, and `classes` what jobs may build from it."""
        self.folder, self._stack, self._modules = folder, stack, modules
        self._enter, self._runs = stack.enter_context(loopback_namespace()), 0
        (port,) = free_ports(1)
        server = {"name": SERVER, "type": "server", "org": "hub"}
        project = {
            "api_version": 3,
            "name": "federation",
            "participants": [
                {**server, "fed_learn_port": port, "admin_port": port},
                {"name": ADMIN, "type": "admin", "org": "hub", "role": "project_admin"},
                *({"name": site, "type": "client", "org": "clinics"} for site in sites),
            ],
            "builders": [{"path": f"nvflare.lighter.impl.{name}"} for name in BUILDERS],
        }
        (folder / "project.yml").write_text(json.dumps(project))
        self.python("-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "kits").wait()
        self.kits = folder / "kits/federation/prod_00"
        for party in [SERVER, *sites]:
            self._harden(self.kits / party / "local", classes, is_site=party != SERVER)
        self.parties = {}
        self.start(sites)

    def secagg_folder(self, party):
        return self.kits / party / "local/secagg"

    def start(self, sites):
        """Start the server and `sites`, and wait until they have met."""
        server = self._start_party(SERVER)
        server.wait_until(lambda: "Server started" in server.output)
        for site in sites:
            self._start_party(site)
        server.wait_until(lambda: f"Total clients: {len(sites)}" in server.output)

    def restart(self, site):
        """Start a killed site again, and wait until the server has taken it in."""
        process = self._start_party(site)
        process.wait_until(lambda: "Successfully registered client" in process.output)

    def python(self, *arguments):
        return self._start("python", [sys.executable, *arguments])

    def _start_party(self, party):
        # start.sh runs the same script as a daemon, which would start a killed party again.
        command = [self.kits / party / "startup/sub_start.sh", "--once"]
        self.parties[party] = self._start(party, command)
        return self.parties[party]

    def _harden(self, local, classes, *, is_site):
        (local / "secagg").mkdir()
        default = (local / "resources.json.default").read_text()
        resources = json.loads(default.replace("/tmp/nvflare", str(self.folder / "storage")))
        hardened = documented("class_allow_list")
        resources["class_allow_list"] += [*hardened.pop("class_allow_list"), *classes]
        if not is_site:
            resources["servers"][0]["heart_beat_timeout"] = 45  # to notice a killed site soon
        (local / "resources.json").write_text(json.dumps(resources | hardened))
        if is_site:
            (local / "privacy.json").write_text(json.dumps(documented("scopes")))
            (local / "authorization.json").write_text(json.dumps(documented("permissions")))

    def _start(self, name, command):
        self._runs += 1
        process = Process(
            [*self._enter, *command],
            log=self.folder / f"{self._runs}-{name}.log",
            cwd=self.folder,
            modules=self._modules,
            SECAGG_TEST_RUNTIME="nvflare",
            SHARED_FOLDER=str(self.folder),
        )
        return self._stack.enter_context(process)
