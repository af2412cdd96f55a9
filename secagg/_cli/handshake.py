"""The aggregator's part of a handshake, whose state lies beside the session, where `open` looks.

As in a round, a command that refuses a message changes no file.
"""

import os
from argparse import Namespace
from collections.abc import Collection, Mapping

from .. import Aggregator, Handshake
from .._base.checks import quoted
from .._base.errors import StorageError, UsageError
from .._codec.kinds import expect
from .._protocol.handshake import exchange_number
from .arguments import Commands, add_command
from .exchanges import add_aggregator, add_messages, ask_paths, load_aggregator, write_asks
from .outputs import check_output
from .terminal import say


def handshake_path(session_path: str) -> str:
    return f"{session_path}.handshake"


def declare_handshake(commands: Commands) -> None:
    summary = "before a session's rounds: give the nodes fresh keys, in three exchanges"
    parser = add_command(commands, "handshake", _handshake, summary)
    parser.add_files("messages", "MESSAGE", "all answers to the last asks; none to start")
    add_aggregator(parser)
    parser.add_argument(
        "--without",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="go on without these nodes, which then sit out every round until the next handshake",
    )
    parser.add_argument("--again", action="store_true", help="write the last asks again")
    parser.add_output(
        "the folder for the asks, one per node; the last answers need none",
        required=False,
        metavar="FOLDER",
    )


def _handshake(arguments: Namespace) -> None:
    if arguments.again and (arguments.messages or arguments.without):
        raise UsageError("--again takes no messages, and no --without")
    hub, path = load_aggregator(arguments), handshake_path(arguments.session)
    if not hub.session.handshake:
        raise UsageError(
            f"{arguments.session} has no handshake, so `secagg open` needs none. To have one, make "
            "the terms with --handshake"
        )
    roster = [node.name for node in hub.session.nodes]
    if unknown := [name for name in arguments.without if name not in roster]:
        raise UsageError(f"--without names {quoted(unknown)}, but the nodes are {quoted(roster)}")

    if arguments.again:
        handshake = _load(hub, path)
        asks = handshake.pending_messages()
    elif arguments.messages:
        handshake = _load(hub, path)
        asks = _close_exchange(handshake, arguments.messages, arguments.without)
    else:
        _check_may_start(path, force=arguments.force)
        handshake = hub.handshake(cohort=[name for name in roster if name not in arguments.without])
        asks = handshake.pending_messages()

    if asks:
        if arguments.out is None:
            raise UsageError("the handshake has asks to write; name a folder for them with -o")
        inputs = [path, arguments.session, arguments.identity, *arguments.messages]
        paths = ask_paths(arguments, asks, among=roster, inputs=inputs)
        handshake.save(path, overwrite=arguments.force)
        write_asks(asks, paths, overwrite=arguments.force)
        members: Collection[str] = list(asks)
        say(f"exchange {_open_exchange(asks)} of 3: give the nodes' answers to this command")
    else:
        members = handshake.finish()
        handshake.save(path)
        say(f"the handshake is complete; keep {path} beside the session, for `secagg open`")
    if left_out := [name for name in roster if name not in members]:
        say(f"left out: {', '.join(left_out)}")


def use_handshake(hub: Aggregator, session_path: str) -> None:
    """Have `hub` open its rounds under the session's finished handshake, if the terms need one."""
    if not hub.session.handshake:
        return
    handshake = _load(hub, handshake_path(session_path))
    if asks := handshake.pending_messages():
        raise UsageError(
            f"the handshake is still in exchange {_open_exchange(asks)} of 3; give the nodes' "
            "answers to `secagg handshake` until it is complete"
        )
    handshake.finish()


def _check_may_start(path: str, *, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise UsageError(
            f"{path} holds a handshake already. Pass the nodes' answers to go on with it, --again "
            "for its last asks, or --force to start a new one"
        )
    check_output(path, force=force)


def _load(hub: Aggregator, path: str) -> Handshake:
    if not os.path.exists(path):
        raise UsageError(
            f"this session needs a handshake, and there is none in {path}. Start one with `secagg "
            "handshake`, without messages; if the session has moved, move that file with it"
        )
    try:
        return Handshake.load(path, hub)
    except StorageError as error:
        raise StorageError(f"{error}. `secagg handshake --force` starts a new one") from error


def _close_exchange(
    handshake: Handshake, messages: list[str], without: Collection[str]
) -> Mapping[str, bytes]:
    """Return the next asks. A file that was forgotten must not cost its node the whole run."""
    awaited = handshake.pending_messages()
    number = _open_exchange(awaited) if awaited else None
    add_messages(lambda file: handshake.add(file.read()), messages)
    silent = handshake.pending
    if without and not awaited:
        raise UsageError(
            "the handshake is complete already; to leave a node out of a round, pass --cohort to "
            "`secagg open`"
        )
    if silent and len(silent) == len(awaited):
        raise UsageError(
            f"these messages were taken before, and the handshake now waits for the answers of "
            f"exchange {number}; --again writes its asks anew"
        )
    if answered := [name for name in without if name in awaited and name not in silent]:
        raise UsageError(
            f"--without names {quoted(answered)}, whose answers are among the messages; leave out "
            "the name or the file"
        )
    if missing := [name for name in silent if name not in without]:
        raise UsageError(
            f"exchange {number} lacks the answers of {quoted(missing)}; pass them with the others. "
            "To go on without a node, if the terms allow that, name it after --without"
        )
    asks = handshake.follow_ups()
    if silent and number != 1:
        say("the others' keys counted on those that are left out, so the handshake starts again")
    return asks


def _open_exchange(asks: Mapping[str, bytes]) -> int:
    kind, _ = expect(next(iter(asks.values())))
    return exchange_number(kind)
