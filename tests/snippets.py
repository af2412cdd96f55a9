"""Runs the code blocks of one page of the manual, for test_docs.py.

Importing torch takes longer than most pages' snippets do. So each page runs in a fork of a process
that has imported it and done nothing else, and each `secagg` command in a further fork. Pages
share no state. tests/cli runs the installed command itself.
"""

import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path

BLOCK = re.compile(r"^( *<!-- not run: .+ -->\n+)? *```(\w*)\n((?s:.*?))^ *```$", re.MULTILINE)
SLOW_IMPORTS = [
    "matplotlib.figure",
    "pandas",
    "pytest",  # multiprocessing imports the main script again in each fork
    "secagg._cli",
    "secagg.federation",
    "sklearn.metrics",
    "torch._dynamo",  # every optimizer imports it
]
# Stands in for the command: it hands its arguments to `_run_shell`, and waits for the outcome.
SECAGG_FUNCTION = """
secagg() {{
  printf '%s\\0' "$PWD" "$@" > {folder}/arguments
  echo >&{asks}
  read status <&{statuses}
  cat {folder}/output
  return $status
}}
"""


def runnable_blocks(page):
    """Each block's language and code, but for those marked `<!-- not run: reason -->`."""
    return [
        (language, textwrap.dedent(code))
        for excuse, language, code in BLOCK.findall(page.read_text())
        if language in ("python", "sh") and not excuse
    ]


def run_page(page, folder):
    """Run the page's blocks in order, in `folder`. Return the exit status and all output."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    log = folder / "page.log"
    process = context.Process(target=_run_blocks, args=(page, folder, log))
    process.start()
    process.join()
    return process.exitcode, log.read_text()


def _run_blocks(page, folder, log):
    os.chdir(folder)
    os.environ["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    _redirect(log, 1, 2)
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    for language, code in runnable_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), vars(script))
        else:
            _run_shell(code)


def _run_shell(code):
    asks, shell_asks = os.pipe()
    shell_statuses, statuses = os.pipe()
    with tempfile.TemporaryDirectory() as folder:
        function = SECAGG_FUNCTION.format(
            folder=shlex.quote(folder), asks=shell_asks, statuses=shell_statuses
        )
        ends = (shell_asks, shell_statuses)
        shell = subprocess.Popen(
            ["bash", "--posix", "-ec", function + code], stdin=subprocess.DEVNULL, pass_fds=ends
        )
        for end in ends:
            os.close(end)
        while os.read(asks, 1):  # until the shell ends
            command = multiprocessing.get_context("fork").Process(target=_secagg, args=(folder,))
            command.start()
            command.join()
            os.write(statuses, f"{command.exitcode}\n".encode())
    os.close(asks)
    os.close(statuses)
    assert shell.wait() == 0, code


def _secagg(folder):
    from secagg._cli import main

    directory, *arguments = Path(folder, "arguments").read_text().split("\0")[:-1]
    os.chdir(directory)
    _redirect(Path(folder, "output"), 1)
    sys.exit(main(arguments))


def _redirect(path, *descriptors):
    with open(path, "w") as file:
        for descriptor in descriptors:
            os.dup2(file.fileno(), descriptor)
