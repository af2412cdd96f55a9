"""For a site's operator: erasing the keys that handshakes have left in its runs' files."""

from argparse import Namespace
from pathlib import Path

from .. import Session
from .._base.errors import StorageError, UsageError
from .._codec.kinds import Kind
from .._node.node_file import NodeFile
from .._node.site_config import SiteConfig
from .._node.site_runs import Runs
from .arguments import Commands, add_command
from .inspection import kind_of
from .terminal import say, warn


def declare_erase_keys(commands: Commands) -> None:
    summary = "when a run is over: erase its keys, so that none can open its recorded uploads"
    parser = add_command(commands, "erase-keys", _erase_keys, summary)
    parser.add_argument("file", help="a site's configuration, or a node's file")
    parser.add_argument(
        "--session", metavar="FILE", help="only this run (default: all, even those under way)"
    )


def _erase_keys(arguments: Namespace) -> None:
    session = None if arguments.session is None else Session.load(arguments.session)
    found, erased, errors = 0, 0, []
    for path in _node_files(arguments.file):
        try:
            file = NodeFile.open(path)
            if session is None or file.session == session:
                found += 1
                if file.session.handshake:
                    file.erase_keys()
                    erased += 1
        except StorageError as error:  # One bad file must not keep the keys in the others.
            errors.append(str(error))
    if erased:
        say(f"runs whose keys are erased: {erased}")
    if errors:
        raise StorageError(f"keys may remain: {'. '.join(errors)}")
    if session is not None and not found:
        raise UsageError(
            f"{arguments.file} has no run of {arguments.session}, so nothing was erased; `secagg "
            "audit` lists the runs that hold keys"
        )
    if not erased:
        say("nothing to erase: no run with a handshake was found")


def _node_files(path: str) -> list[Path]:
    kind = kind_of(path)
    if kind is Kind.NODE_FILE:
        return [Path(path)]
    if kind is not None:
        raise UsageError(
            f"{path} is marked as: {kind.label}; name a site's configuration, or a node's file"
        )
    # The site is not loaded, so this works even if it has lost its .key file or its ledger.
    state = SiteConfig.load(path).state
    if not state.is_dir():
        warn(f"note: the state folder {state} does not exist. If it has moved, so have its keys")
    return Runs(state).node_files()
