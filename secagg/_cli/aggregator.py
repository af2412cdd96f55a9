"""The aggregator's part of a round. A command that refuses a message changes no file."""

from argparse import Namespace
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from .. import Aggregator, Collector, Identity, Session
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import read_file, write_file
from .arguments import Commands, Parser, add_command, range_options, whole
from .checkpoints import Packing, check_destination, read_checkpoint
from .outputs import check_output, file_stem
from .results import write_result
from .terminal import progress, say, show


def _add_aggregator(parser: Parser, collector: str) -> None:
    parser.add_file("--session", "the session")
    parser.add_file("--identity", "the aggregator's .identity file")
    parser.add_file("--collector", collector)


def _aggregator(arguments: Namespace) -> Aggregator:
    return Aggregator(Session.load(arguments.session), Identity.load(arguments.identity))


def declare_open(commands: Commands) -> None:
    parser = add_command(commands, "open", _open, "open a round: write its request")
    parser.add_argument("round", type=whole, help="the round's number")
    parser.add_file("--like", "a checkpoint with the tensors to average")
    _add_aggregator(parser, "where to keep the round's state, which is private")
    parser.add_argument("--tag", default="", help="tells apart several sums of one round")
    parser.add_argument(
        "--cohort", nargs="+", action="extend", metavar="NAME", help="who takes part (default: all)"
    )
    parser.add_argument("--model", metavar="FILE", help="bind the round to the model sent out")
    parser.add_range()
    parser.add_key()
    parser.add_output("the request, for every node")


def _open(arguments: Namespace) -> None:
    inputs = [arguments.like, arguments.session, arguments.identity, arguments.model]
    check_output(arguments.collector, force=arguments.force, inputs=inputs)
    check_output(arguments.out, force=arguments.force, inputs=[*inputs, arguments.collector])
    collector = _aggregator(arguments).open_round(
        arguments.round,
        like=read_checkpoint(arguments.like, key=arguments.key).tensors,
        tag=arguments.tag,
        cohort=arguments.cohort,
        model=read_checkpoint(arguments.model, key=arguments.key).tensors
        if arguments.model
        else None,
        **range_options(arguments),
    )
    collector.save(arguments.collector, overwrite=arguments.force)
    write_file(arguments.out, collector.request, overwrite=arguments.force)
    say(f"wrote {arguments.out} (send it to the nodes) and {arguments.collector} (keep it private)")
    show({"cohort": list(collector.cohort), "upload_bytes": collector.upload_size})


def _collect(arguments: Namespace) -> Collector:
    collector = Collector.load(arguments.collector, _aggregator(arguments))
    with progress("adding") as report:
        for done, path in enumerate(arguments.messages, 1):
            try:
                collector.add(read_file(path))
            except PeerError as error:
                raise PeerError(f"{path}: {error}") from error
            report(done, len(arguments.messages))
    return collector


def declare_follow_up(commands: Commands) -> None:
    summary = "with a threshold: close a phase, and write the asks of the next"
    parser = add_command(commands, "follow-up", _follow_up, summary)
    parser.add_argument("messages", nargs="*", metavar="MESSAGE", help="all uploads, or answers")
    _add_aggregator(parser, "the round's state, which this command updates")
    parser.add_argument("--again", action="store_true", help="write the open phase's asks again")
    parser.add_output("the folder for the asks, one per node", metavar="FOLDER")


def _follow_up(arguments: Namespace) -> None:
    if arguments.again and arguments.messages:
        raise UsageError("--again takes no messages")
    collector = _collect(arguments)
    silent = () if arguments.again else tuple(collector.pending)
    asks = collector.pending_asks() if arguments.again else collector.follow_ups()
    if not asks:
        raise UsageError("there is nothing to ask now; `secagg aggregate` finishes the round")
    folder = Path(arguments.out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from error
    paths = {name: folder / file for name, file in _ask_files(collector.cohort).items()}
    for name in asks:
        check_output(paths[name], force=arguments.force, inputs=[arguments.collector])
    # The state first: a node signs one list of survivors, so an ask can never be taken back.
    collector.save(arguments.collector)
    for name, ask in asks.items():
        write_file(paths[name], ask, overwrite=arguments.force)
        say(f"wrote {paths[name]} for {name}")
    if silent:
        say(f"went on without: {', '.join(silent)}")


def _ask_files(names: Collection[str]) -> dict[str, str]:
    """Number the names that a disk which ignores letter case would confuse."""
    stems = {name: file_stem(name) for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())
    return {
        name: f"{stem}.ask" if uses[stem.casefold()] == 1 else f"{stem}~{number}.ask"
        for number, (name, stem) in enumerate(stems.items(), 1)
    }


def declare_aggregate(commands: Commands) -> None:
    parser = add_command(commands, "aggregate", _aggregate, "finish a round: write the mean")
    parser.add_argument(
        "messages", nargs="*", metavar="MESSAGE", help="the uploads, or the last phase's answers"
    )
    _add_aggregator(parser, "the round's state")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_output("the mean, as .safetensors, .npz or .pt")


def _aggregate(arguments: Namespace) -> None:
    inputs = [*arguments.messages, arguments.session, arguments.identity, arguments.collector]
    check_destination(arguments.out, Packing(), force=arguments.force, inputs=inputs)
    collector = _collect(arguments)
    if collector.follow_ups():
        raise UsageError("this round has a phase to go; give these messages to `secagg follow-up`")
    with progress("unmasking") as report:
        result = collector.finish(progress=report)
    outline = {name: (each.dtype, each.shape) for name, each in collector.encoding.items()}
    write_result(result, outline, Packing(), arguments)
