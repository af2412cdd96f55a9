"""A node's part of a round."""

import os
import secrets
import shutil
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from .. import Node, Session
from .._base.errors import StorageError, UsageError
from .._base.files import new_stream, read_file, reserve, write_file
from .._codec.kinds import Kind, identify
from .._node.node import asked_of
from .arguments import Commands, Parser, add_command, whole
from .checkpoints import named_as, read_checkpoint
from .outputs import check_output
from .parties import load_site
from .terminal import progress, say, warn


def _add_node(parser: Parser) -> None:
    owner = parser.add_mutually_exclusive_group(required=True)
    owner.add_argument("--site", metavar="FILE", help="your site; it needs --session")
    owner.add_argument("--node", metavar="FILE", help="in place of a site: your node's file")
    parser.add_argument("--session", metavar="FILE", help="with --site: the session")
    parser.add_argument("--base", metavar="FILE", help="the round's base, as received")
    parser.add_key()


def _node(arguments: Namespace, *inputs: str | None) -> tuple[Node, Path]:
    """Check the output, and return the node and the folder of its file."""
    if bool(arguments.site) != bool(arguments.session):
        arguments.parser.error("--site and --session go together")
    needed = [*inputs, arguments.site, arguments.session, arguments.node, arguments.base]
    if arguments.node:
        check_output(arguments.out, force=arguments.force, inputs=needed)
        return Node.open(arguments.node), Path(arguments.node).parent
    site = load_site(arguments.site)
    check_output(
        arguments.out, force=arguments.force, inputs=[*needed, site.config.identity, site.state]
    )
    return site.open_node(Session.load(arguments.session)), site.state


def _model(path: str | None, arguments: Namespace) -> Any:
    return read_checkpoint(path, key=arguments.key).tensors if path else None


def _values(arguments: Namespace, names: Collection[str]) -> Any:
    tensors, packing = read_checkpoint(arguments.checkpoint, key=arguments.key)
    return named_as(tensors, packing.ties, names)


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
    node, home = _node(arguments, arguments.checkpoint, arguments.request, arguments.model)
    model, base = _model(arguments.model, arguments), _model(arguments.base, arguments)
    joined = node.join(read_file(arguments.request), model=model, base=base)
    values = _values(arguments, joined.encoding)
    weight = 1 if arguments.weight is None else arguments.weight
    if joined.noise and weight != 1:
        warn("note: in a round with noise every node has weight 1, so --weight is not used")

    def write(file: BinaryIO) -> None:
        with progress("protecting") as report:
            joined.protect(values, weight=weight, progress=report, into=file)

    _write_once(write, joined.upload_size, arguments, home)
    say(f"wrote {arguments.out}: round {joined.round}, {joined.upload_size:,} bytes")
    if joined.bits:
        say(f"keep {arguments.checkpoint} until the round is over: a second sum may need it")


def declare_answer(commands: Commands) -> None:
    parser = add_command(commands, "answer", _answer, "answer a follow-up")
    parser.add_argument("ask", help="the .ask file that the aggregator sent you")
    _add_node(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="the one that you protected; a second sum needs it"
    )
    parser.add_output("the answer")


def _answer(arguments: Namespace) -> None:
    node, home = _node(arguments, arguments.ask, arguments.checkpoint)
    ask = read_file(arguments.ask)
    if (found := identify(ask)) is None or found[0] is not Kind.SECOND_SUM_ASK:
        write_file(arguments.out, node.answer(ask), overwrite=arguments.force)
        say(f"wrote {arguments.out}")
        return
    if not arguments.checkpoint:
        raise UsageError(
            "this ask is a second sum: pass the --checkpoint that you protected, and the round's "
            "--base if it has one"
        )
    names, size = asked_of(node, ask)
    values, base = _values(arguments, names), _model(arguments.base, arguments)
    _write_once(
        lambda file: node.answer(ask, values=values, base=base, into=file), size, arguments, home
    )
    say(f"wrote {arguments.out}: {size:,} bytes")


def _write_once(
    write: Callable[[BinaryIO], object], size: int, arguments: Namespace, home: Path
) -> None:
    """Write a message that cannot be made again: take its room first, and never drop it whole."""
    draft, written = None, 0
    try:
        with new_stream(arguments.out, overwrite=arguments.force) as file:
            reserve(file, size)
            draft = open(os.dup(file.fileno()), "rb", buffering=0)  # noqa: SIM115  (it must outlive `file`)
            try:
                write(file)
            finally:
                written = file.tell()
                file.flush()
    except (StorageError, KeyboardInterrupt) as error:
        if draft is None or not written:
            raise
        outcome = "the message is lost, and this node cannot make it again in this round"
        spare = home / f"rescued-{secrets.token_hex(4)}.upload"
        if written == size == draft.tell():
            with suppress(StorageError):
                with new_stream(spare) as file:
                    draft.seek(0)
                    shutil.copyfileobj(draft, file)
                outcome = (
                    f"the message is in {spare} instead: send that, as it cannot be made again"
                )
        raise StorageError(f"{str(error) or 'interrupted'}; {outcome}") from error
    finally:
        if draft is not None:
            draft.close()
