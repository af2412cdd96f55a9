"""Starting a runtime's programs on loopback, and stopping them by their ids."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE = 1500  # seconds; only a broken run takes this long, even on a busy machine


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def is_listening(host, port, enter=()):
    """`enter` is the prefix that runs a command in the listener's network namespace."""
    probe = f"import socket, sys; sys.exit(socket.socket().connect_ex(({host!r}, {port})))"
    return subprocess.run([*enter, sys.executable, "-S", "-c", probe]).returncode == 0


@contextlib.contextmanager
def loopback_namespace():
    """Yield the prefix that runs commands in one network with only loopback, if the system can."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        yield []
        return
    command = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        enter = ["nsenter", "--target", holder.pid, "--user", "--net", "--preserve-credentials"]
        yield enter if holder.stdout.readline() else []


class Process:
    def __init__(self, command, *, log, cwd=None, modules=(), **variables):
        """`modules` are folders of Python code that count as installed."""
        folders = [Path(__file__).with_name("loopback"), *modules]
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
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
            assert self._process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.2)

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
