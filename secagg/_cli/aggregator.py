"""The aggregator's part of a round. A command that refuses a message changes no file."""

import os
from argparse import Namespace
from typing import Any

from .. import Collector, Result
from .._base.checks import quoted
from .._base.errors import UsageError
from .._base.files import new_stream, write_file
from .arguments import Commands, Parser, add_command, whole
from .checkpoints import Sink, note_left_out, read_checkpoint, settings_of, weights_files
from .exchanges import add_aggregator, add_messages, ask_paths, load_aggregator, write_asks
from .handshake import handshake_path, use_handshake
from .outputs import check_output
from .results import check_result, write_result, write_sum
from .round_notes import RoundNotes, notes_path
from .round_options import add_round_options, round_options, scales_path
from .round_settings import is_round_settings, save_round_settings, settings_path
from .terminal import progress, say, show


def _add_aggregator(parser: Parser, collector: str) -> None:
    add_aggregator(parser)
    parser.add_file("--collector", collector)


def declare_open(commands: Commands) -> None:
    parser = add_command(commands, "open", _open, "open a round: write its request")
    parser.add_argument("round", type=whole, help="the round's number")
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--like", metavar="FILE", help="a checkpoint with the tensors to average")
    start.add_argument(
        "--base", metavar="FILE", help="with --bits or noise: the model that the nodes start from"
    )
    _add_aggregator(parser, "where to keep the round's state, which is private")
    parser.add_argument("--tag", default="", help="tells apart several sums of one round")
    parser.add_argument(
        "--cohort",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="who takes part (default: all, or all that the handshake had)",
    )
    parser.add_argument("--model", metavar="FILE", help="bind the round to the model sent out")
    parser.add_argument(
        "--format-version",
        type=int,
        choices=(2, 3),
        default=2,
        help="with --bits or noise: 3 keeps normalisation statistics exact and is faster, but "
        "every node needs release 0.3 (default: 2, which release 0.2 reads; 3 under a handshake)",
    )
    add_round_options(parser)
    parser.add_key()
    parser.add_output("the request, for every node")


def _open(arguments: Namespace) -> None:
    start, key, hub = arguments.base or arguments.like, arguments.key, load_aggregator(arguments)
    inputs = [start, arguments.session, arguments.identity, arguments.model, arguments.scales]
    inputs += [handshake_path(arguments.session), *weights_files(start, arguments.model)]
    use_handshake(hub, arguments.session)
    for path in (arguments.collector, notes_path(arguments.collector), arguments.out):
        check_output(path, force=arguments.force, inputs=inputs)
        inputs.append(path)
    for_sites = settings_path(arguments.out)
    check_output(for_sites, force=arguments.force or is_round_settings(for_sites), inputs=inputs)
    stored = read_checkpoint(start, key=key, values=bool(arguments.base))
    like, packing, settings = stored.tensors, stored.packing, settings_of(start, stored)
    collector = hub.open_round(
        arguments.round,
        like=like,
        base=like if arguments.base else None,
        tag=arguments.tag,
        cohort=arguments.cohort,
        model=read_checkpoint(arguments.model, key=key).tensors if arguments.model else None,
        format_version=arguments.format_version,
        **round_options(arguments, hub.session.scheme, start, like),
    )
    collector.save(arguments.collector, overwrite=arguments.force)
    RoundNotes(arguments.base and os.path.abspath(start), key, packing).save(arguments.collector)
    write_file(arguments.out, collector.request, overwrite=arguments.force)
    save_round_settings(arguments.out, collector.request, settings)
    say(f"wrote {arguments.out} (send it to the nodes) and {arguments.collector} (keep it private)")
    if settings.sources:
        say(f"wrote {for_sites} (send it with the request: the nodes compare their settings)")
    note_left_out("the round", [packing], kept=packing)
    facts = {"cohort": list(collector.cohort), "upload_bytes": collector.upload_size}
    show(facts | ({"noise_multiplier": collector.noise.multiplier} if collector.noise else {}))


def declare_follow_up(commands: Commands) -> None:
    summary = "with a threshold or --bits: close a phase, and write the asks of the next"
    parser = add_command(commands, "follow-up", _follow_up, summary)
    parser.add_files("messages", "MESSAGE", "all uploads, or answers")
    _add_aggregator(parser, "the round's state, which this command updates")
    parser.add_argument("--again", action="store_true", help="write the open phase's asks again")
    parser.add_output("the folder for the asks, one per node", metavar="FOLDER")


def _follow_up(arguments: Namespace) -> None:
    if arguments.again and arguments.messages:
        raise UsageError("--again takes no messages")
    collector = Collector.load(arguments.collector, load_aggregator(arguments))
    add_messages(collector.add, arguments.messages)
    silent = () if arguments.again else tuple(collector.pending)
    asks = collector.pending_asks() if arguments.again else collector.follow_ups()
    if not asks and collector.pending and not collector.needs_values:
        raise UsageError(f"this round needs every node, and waits for {quoted(collector.pending)}")
    if not asks:
        raise UsageError("there is nothing to ask now; `secagg aggregate` finishes the round")
    paths = ask_paths(arguments, asks, among=collector.cohort, inputs=[arguments.collector])
    # The state first: a node signs one list of survivors, so an ask can never be taken back.
    collector.save(arguments.collector)
    write_asks(asks, paths, overwrite=arguments.force)
    if collector.needs_values:
        say("this is a second sum: every node asked must answer, with its --checkpoint")
    if silent:
        say(f"went on without: {', '.join(silent)}")


def declare_aggregate(commands: Commands) -> None:
    parser = add_command(commands, "aggregate", _aggregate, "finish a round: write the mean")
    parser.add_files("messages", "MESSAGE", "the uploads, or the last phase's answers")
    _add_aggregator(parser, "the round's state")
    parser.add_argument("--base", metavar="FILE", help="the round's base, if it has moved")
    parser.add_argument(
        "--partial",
        action="store_true",
        help="if a node never answers a second sum, leave those tensors at the base",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--patch", metavar="FILE", help="also write the patch that takes the base to the mean"
    )
    kind.add_argument(
        "--sum",
        action="store_true",
        help="write the weighted sum in place of the mean, in int64 and float64",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_output("the mean: .safetensors, .npz, .pt, or a folder for a Hugging Face model")


def _aggregate(arguments: Namespace) -> None:
    notes = RoundNotes.load(arguments.collector)
    base_path, packing = arguments.base or notes.base, notes.packing
    base: Any = None
    if base_path:
        base, packing = read_checkpoint(base_path, key=notes.key)
    collector = Collector.load(arguments.collector, load_aggregator(arguments), base=base)
    inputs = [*arguments.messages, arguments.session, arguments.identity, arguments.collector]
    inputs += [base_path, *weights_files(base_path), notes_path(arguments.collector)]
    inputs.append(handshake_path(arguments.session))
    check_result(arguments, packing, inputs, is_sized=bool(collector.bits))
    if arguments.patch:
        outputs = [arguments.out, scales_path(arguments.out)]
        check_output(arguments.patch, force=arguments.force, inputs=[*inputs, *outputs])
    if collector.has_base and base is None:
        raise UsageError("this round was opened with a base; pass that checkpoint as --base")
    if arguments.partial and not collector.has_base:
        raise UsageError("--partial leaves tensors at the base, and this round has none")
    add_messages(collector.add, arguments.messages)
    if collector.follow_ups() and not (arguments.partial and collector.needs_values):
        raise UsageError("this round has a phase to go; give these messages to `secagg follow-up`")

    def finish(each: Sink) -> Result:
        with progress("unmasking") as report:
            return collector.finish(progress=report, partial=arguments.partial, each=each)

    if arguments.sum:
        facts = write_sum(finish, packing, arguments, has_base=bool(base), noise=collector.noise)
    else:
        outline = {name: (each.dtype, each.shape) for name, each in collector.encoding.items()}
        facts = write_result(
            finish, outline, packing, arguments, has_base=bool(base), noise=collector.noise
        )
    if arguments.patch:
        with new_stream(arguments.patch, overwrite=arguments.force) as file:
            collector.patch(into=file)
            facts |= {"patch": arguments.patch, "patch_bytes": file.tell()}
    show(facts, as_json=arguments.json)
