"""The other end of party.py."""

import json
import os
import subprocess
from pathlib import Path


class RefusedError(Exception):
    pass


class Party:
    """`python` is the command that starts the party's interpreter."""

    def __init__(self, stack, python, path, **variables):
        variables |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [*python, Path(__file__).with_name("party.py")],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = stack.enter_context(process)

    def __call__(self, *call, deliver=None):
        """`deliver(name, message)` returns a site's reply, for calls that run a server."""
        outcome = self._send(call)
        while "deliver" in outcome:
            outcome = self._send(["delivered", deliver(*outcome["deliver"])])
        if "error" in outcome:
            raise RefusedError(outcome["error"])
        return outcome["value"]

    def _send(self, call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise EOFError("the party has died; any traceback is in the captured stderr")
        return json.loads(line)


def set_up(hub, nodes, options):
    """Keys, a session and nodes' files, for the calls in party_rounds.py."""
    for name, party in {"hub": hub, **nodes}.items():
        party("rounds.identity", name)
    hub("rounds.session", list(nodes), options)
    for name, party in nodes.items():
        party("rounds.node", name)
