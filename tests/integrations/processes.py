"""Starting a runtime's programs on loopback, and stopping them by their ids."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE = 900  # seconds; only a broken run takes this long


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def loopback_namespace():
    """Return the prefix that runs a command with no other network, where the system allows it."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


class Process:
    def __init__(self, command, *, log, cwd=None, **variables):
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).with_name("loopback")),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": "*",
            "no_proxy": "*",
            **variables,
        }
        self._log = log
        with log.open("wb") as output:
            self._process = psutil.Popen(
                [str(part) for part in command],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def wait(self):
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(PATIENCE)
        assert self._process.returncode == 0, self.output

    def kill(self):
        """Kill it and all that it started. Each is frozen first, so that it starts no more."""
        family = [self._process] if self._process.poll() is None else []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.suspend()
                family += member.children()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
