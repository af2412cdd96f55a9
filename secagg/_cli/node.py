"""A node's part of a round."""

import secrets
from argparse import Namespace
from pathlib import Path

from .. import Node
from .._base.errors import StorageError
from .._base.files import new_stream, read_file, reserve, write_file
from .arguments import Commands, add_command, whole
from .checkpoints import named_as, read_checkpoint
from .outputs import check_output
from .terminal import progress, say


def declare_protect(commands: Commands) -> None:
    parser = add_command(commands, "protect", _protect, "turn a checkpoint into a masked upload")
    parser.add_argument("checkpoint", help="a .safetensors, .npz or .pt file")
    parser.add_file("--node", "your node's file")
    parser.add_file("--request", "the round's request")
    parser.add_argument(
        "--weight", type=whole, default=1, metavar="N", help="usually your samples (default: 1)"
    )
    parser.add_argument(
        "--model", metavar="FILE", help="the model as received, if the round has one"
    )
    parser.add_key()
    parser.add_output("the upload")


def _protect(arguments: Namespace) -> None:
    inputs = [arguments.checkpoint, arguments.node, arguments.request, arguments.model]
    check_output(arguments.out, force=arguments.force, inputs=inputs)
    model = read_checkpoint(arguments.model, key=arguments.key).tensors if arguments.model else None
    secagg_round = Node.open(arguments.node).join(read_file(arguments.request), model=model)
    tensors, packing = read_checkpoint(arguments.checkpoint, key=arguments.key)
    values = named_as(tensors, packing.ties, secagg_round.encoding)
    upload = None
    try:
        with new_stream(arguments.out, overwrite=arguments.force) as file:
            # A node protects once per round, so the upload's room on disk is taken first.
            reserve(file, secagg_round.upload_size)
            with progress("protecting") as report:
                upload = secagg_round.protect(values, weight=arguments.weight, progress=report)
            file.write(upload)
    except (StorageError, KeyboardInterrupt) as error:
        if upload is None:
            raise
        kept = _rescue(upload, Path(arguments.node))
        raise StorageError(f"{str(error) or 'interrupted'}; {kept}") from error
    say(f"wrote {arguments.out}: round {secagg_round.round}, {len(upload):,} bytes")


def _rescue(upload: bytes, node_file: Path) -> str:
    spare = node_file.with_name(f"rescued-{secrets.token_hex(4)}.upload")
    try:
        write_file(spare, upload)
    except StorageError:
        return "the upload is lost, and this node cannot protect again in this round"
    return f"the upload is in {spare} instead: send that, as it cannot be made again"


def declare_answer(commands: Commands) -> None:
    parser = add_command(commands, "answer", _answer, "answer a follow-up")
    parser.add_argument("ask", help="the .ask file that the aggregator sent you")
    parser.add_file("--node", "your node's file")
    parser.add_output("the answer")


def _answer(arguments: Namespace) -> None:
    check_output(arguments.out, force=arguments.force, inputs=[arguments.ask, arguments.node])
    answer = Node.open(arguments.node).answer(read_file(arguments.ask))
    write_file(arguments.out, answer, overwrite=arguments.force)
    say(f"wrote {arguments.out}")
