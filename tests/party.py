"""A process that plays any party, in whichever release is on its path, on any system.

Each line of input is a JSON list: the name of a function, and its arguments. "study.run" is `run`
in party_study.py. Each line of output is a JSON object with one of these keys:

- "value" or "error": how the call ended.
- "deliver": a server's message for a site. The test has the site handle it, perhaps by a call to
  this same process, and then sends ["delivered", reply].

Bytes travel as hex.
"""

import contextlib
import importlib
import io
import json
import os
import runpy
import sys

import secagg


def origin():
    return secagg.__file__


def enter(folder):
    os.chdir(folder)


def command(*words):
    """Run the command line, and return what it prints."""
    sys.argv = ["secagg", *words]
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            runpy.run_module("secagg", run_name="__main__")
        except SystemExit as end:
            if end.code:
                failure = f"{sys.argv} ended with {end.code}: {errors.getvalue()}"
                raise secagg.UsageError(failure) from None
    return output.getvalue()


def deliver(name, message):
    """Return the reply of the site `name`."""
    say(deliver=[name, message.hex()])
    return bytes.fromhex(serve())


def say(**outcome):
    print(json.dumps(outcome), file=sys.__stdout__, flush=True)


def serve():
    while line := sys.stdin.readline():
        name, *arguments = json.loads(line)
        if name == "delivered":
            return arguments[0]
        subject, _, function = name.rpartition(".")
        module = importlib.import_module(f"party_{subject}" if subject else "party")
        try:
            say(value=getattr(module, function)(*arguments))
        except secagg.SecaggError as error:
            say(error=str(error))
    sys.exit()


if __name__ == "__main__":
    sys.stdout = sys.stderr  # What a library prints must not pass for an outcome.
    serve()
