"""The `secagg` command. Whatever goes wrong ends as one line and a non-zero exit status."""

import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._base.errors import SecaggError
from . import (
    aggregator,
    audit,
    handshake,
    inspection,
    keys,
    node,
    parties,
    patches,
    predict,
    sites,
    studies,
    tools,
    train,
)
from .arguments import Parser
from .core_warnings import warnings_to
from .terminal import warn

# The library's errors give ways out in Python. These are the same on the command line.
_OUR_HINTS = {
    "`.encoding` lists what the round takes": (
        "compare it with the round's --base or --like, by `secagg inspect`"
    ),
    "base= belongs": "--base belongs",
    "also pass bits=16": "also pass --bits 16",
    "with bits= and base=": "with --bits and --base",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any name prints under any locale
    arguments = _parser().parse_args(argv)
    try:
        notes: list[str] = []  # said at the end, where no progress bar is in their way
        with warnings_to(notes.append):
            arguments.run(arguments)
        for note in dict.fromkeys(notes):
            warn(f"note: {note}")
        sys.stdout.flush()
    except KeyboardInterrupt:
        warn("interrupted")
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain at its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("SECAGG_TRACEBACK"):
            raise
        warn(f"error: {_explain(error)}")
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, SecaggError | OSError):
        text = str(error)
        for in_python, ours in _OUR_HINTS.items():
            text = text.replace(in_python, ours)
        return text
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error} (SECAGG_TRACEBACK=1 shows where)"


def _parser() -> Parser:
    parser = Parser(prog="secagg", description="Secure aggregation for federated learning.")
    parser.add_argument("--version", action="version", version=f"secagg {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for declare in (
        sites.declare_site,
        parties.declare_identity,
        sites.declare_terms,
        sites.declare_accept,
        studies.declare_draft,
        studies.declare_run,
        studies.declare_serve,
        parties.declare_session,
        parties.declare_node,
        handshake.declare_handshake,
        aggregator.declare_open,
        node.declare_protect,
        aggregator.declare_follow_up,
        node.declare_answer,
        aggregator.declare_aggregate,
        patches.declare_apply_patch,
        patches.declare_make_patch,
        keys.declare_erase_keys,
        audit.declare_audit,
        audit.declare_reset_failures,
        tools.declare_simulate,
        train.declare_train,
        predict.declare_predict,
        inspection.declare_inspect,
        tools.declare_info,
    ):
        declare(commands)
    return parser
