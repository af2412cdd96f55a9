"""A node's part of a round."""

import shutil
from argparse import Namespace
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .. import Node
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import new_stream, read_file, write_file
from .._codec import wire
from .._codec.kinds import expect
from .._node.handshake import is_handshake_ask
from .._node.node import is_second_sum
from .._node.task import Task
from .._parties.responder import Answered, Contribution, Recalled, Responder
from .._protocol.handshake import exchange_number
from .._protocol.request import Request
from .arguments import Commands, Parser, add_command, whole
from .checkpoints import (
    ModelPacking,
    StoredModel,
    compare_settings,
    named_as,
    note_left_out,
    read_checkpoint,
    settings_of,
    weights_files,
    without_own_records,
    without_spare_adapters,
)
from .outputs import check_output
from .parties import add_own_node, own_node
from .round_settings import load_round_settings, settings_path
from .terminal import progress, say, warn


def _add_node(parser: Parser) -> None:
    add_own_node(parser)
    parser.add_argument("--base", metavar="FILE", help="the round's base, as received")
    parser.add_key()


def _responder(arguments: Namespace, *inputs: str | None) -> Responder:
    """Open the node, and check the output."""
    node, own_files = own_node(arguments)
    needed = [*inputs, *own_files, arguments.base]
    needed += weights_files(arguments.checkpoint, arguments.base)
    check_output(arguments.out, force=arguments.force, inputs=needed)
    return Responder(node)


def _read_if_given(path: str | None, arguments: Namespace) -> StoredModel | None:
    return read_checkpoint(path, key=arguments.key) if path else None


def _base(stored: StoredModel | None, names: Callable[[], Collection[str]]) -> Any:
    """A site that patches its own copy may keep it in a format that stores ties another way."""
    if stored is None:
        return None
    if not stored.packing.ties and not stored.packing.prefixes:
        return stored.tensors
    return _as_asked(stored, names())


def _as_asked(stored: StoredModel, names: Collection[str]) -> Any:
    tensors, packing = without_spare_adapters(stored, names)
    return named_as(tensors, packing.ties, names)


def _check_settings(
    arguments: Namespace, own: StoredModel, request: bytes, received: StoredModel | None
) -> None:
    """The mean gets the server's settings, so this site's tensors must mean the same under them."""
    ours = settings_of(arguments.checkpoint, own)
    theirs = load_round_settings(arguments.request, request)
    if theirs is None and received is not None:
        theirs = settings_of(arguments.base or arguments.model, received)
    if theirs is not None:
        compare_settings({"the round's model": theirs, arguments.checkpoint: ours})
    elif ours.sources:
        warn(
            f"note: the server's settings are not here, so those in {arguments.checkpoint} are "
            f"not compared with them: {', '.join(ours.sources)}. If the server has "
            f"{settings_path(arguments.request)}, put it beside each request"
        )
    # Nothing is shared with an empty packing, so this keeps the settings and no other file.
    settings_alone = without_own_records([own.packing, ModelPacking()])
    note_left_out("the upload", [own.packing], kept=settings_alone)


def declare_protect(commands: Commands) -> None:
    parser = add_command(commands, "protect", _protect, "turn a checkpoint into a masked upload")
    parser.add_argument("checkpoint", help="a .safetensors, .npz or .pt file, or a model's folder")
    _add_node(parser)
    parser.add_file("--request", "the round's request")
    parser.add_argument("--weight", type=whole, metavar="N", help="usually your rows (default: 1)")
    parser.add_argument(
        "--model", metavar="FILE", help="the model as received, if the round is bound to one"
    )
    parser.add_output("the upload")


def _protect(arguments: Namespace) -> None:
    inputs = [arguments.checkpoint, arguments.request, arguments.model]
    responder = _responder(arguments, *inputs, *weights_files(arguments.model))
    weight = 1 if arguments.weight is None else arguments.weight
    request, source = read_file(arguments.request), _source(arguments, weight)
    model = _read_if_given(arguments.model, arguments)
    stored_base = _read_if_given(arguments.base, arguments)
    # These names are not yet authenticated. `admit` checks the request, and then the base's digest.
    base = _base(stored_base, lambda: Request.parse(request, None).layout.encodings)
    step = responder.admit(
        request, Task(), model=model.tensors if model else None, base=base, source=source
    )
    if isinstance(step, Answered):
        _deliver(step.file, arguments)
        say(f"wrote {arguments.out}: the same upload as before, since a round gets only one")
        return
    joined = step.joined
    own = read_checkpoint(arguments.checkpoint, key=arguments.key)
    own = without_spare_adapters(own, joined.encoding)
    _check_settings(arguments, own, request, received=stored_base or model)
    values = named_as(own.tensors, own.packing.ties, joined.encoding)
    contribution = Contribution(values=values, weight=weight)
    if joined.noise and weight != 1:
        warn("note: in a round with noise every node has weight 1, so --weight is not used")
    with progress("protecting") as report:
        upload = step.send_to_file(contribution, report)
    _deliver(upload, arguments)
    say(f"wrote {arguments.out}: round {joined.round}, {joined.upload_size:,} bytes")
    if joined.bits:
        say(f"keep {arguments.checkpoint} until the round is over: a second sum may need it")


def _source(arguments: Namespace, weight: int) -> str:
    """Names what is protected. Whoever runs the command on anything else expects another upload."""
    paths = (Path(file).resolve() for file in weights_files(arguments.checkpoint))
    files = [path for path in paths if path.is_file()]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return wire.sha256(ascii((stamps, arguments.key, weight)).encode()).hex()[:32]


def declare_answer(commands: Commands) -> None:
    parser = add_command(commands, "answer", _answer, "answer a follow-up, or a handshake's ask")
    parser.add_argument("ask", help="the .ask file that the aggregator sent you")
    _add_node(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="the one that you protected; a second sum needs it"
    )
    parser.add_output("the answer")


def _answer(arguments: Namespace) -> None:
    responder = _responder(arguments, arguments.ask, arguments.checkpoint)
    ask = read_file(arguments.ask)

    def recall(request_id: str, names: Collection[str]) -> Recalled:
        if not arguments.checkpoint:
            raise UsageError(
                "this ask is a second sum: pass the --checkpoint that you protected, and the "
                "round's --base if it has one"
            )
        own = read_checkpoint(arguments.checkpoint, key=arguments.key)
        base = _base(_read_if_given(arguments.base, arguments), lambda: names)
        return Recalled(_as_asked(own, names), None, base)

    if is_second_sum(ask):
        answer = responder.answer_second_sum(ask, recall)
        _deliver(answer, arguments)
        say(f"wrote {arguments.out}: {answer.stat().st_size:,} bytes")
    elif is_handshake_ask(ask):
        write_file(arguments.out, _handshake_reply(responder.node, ask), overwrite=arguments.force)
        say(f"wrote {arguments.out}: exchange {exchange_number(expect(ask)[0])} of 3")
    else:
        write_file(arguments.out, responder.answer(ask, recall), overwrite=arguments.force)
        say(f"wrote {arguments.out}")


def _handshake_reply(node: Node, ask: bytes) -> bytes:
    try:
        return node.answer(ask)
    except PeerError as error:
        # The last ask does not name its node, so another's looks like a broken handshake.
        raise PeerError(
            f"see that this is the latest ask for {node.name!r}, and no other node's; a wrong file "
            f"spoils nothing. If it is the right one: {error}"
        ) from error


def _deliver(reply: Path, arguments: Namespace) -> None:
    """Copy a reply from the outbox to the output."""
    try:
        with new_stream(arguments.out, overwrite=arguments.force) as out, reply.open("rb") as file:
            shutil.copyfileobj(file, out)
    except (StorageError, KeyboardInterrupt) as error:
        raise StorageError(
            f"{str(error) or 'interrupted'}. The message is safe in the node's outbox: run the "
            "same command again, with another output if need be"
        ) from error
