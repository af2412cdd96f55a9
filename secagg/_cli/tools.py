"""Commands that need no other party."""

import platform
from argparse import Namespace
from pathlib import Path

from .. import __version__, simulate
from .._base.errors import UsageError
from .._base.limits import MAX_NAME_BYTES
from .._native.base import kernel_name, thread_count
from .arguments import Commands, add_command, given, range_options, weight
from .checkpoints import check_destination, named_as, read_checkpoint
from .results import write_result
from .terminal import progress, show


def declare_simulate(commands: Commands) -> None:
    summary = "average checkpoints in one go, playing every party"
    parser = add_command(commands, "simulate", _simulate, summary)
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help=".safetensors, .npz or .pt files, or Hugging Face folders",
    )
    parser.add_argument(
        "--weights",
        nargs="+",
        type=lambda text: [weight(part) for part in text.split(",") if part],
        metavar="N",
        help="one for each checkpoint, such as 120, 0.3 or 1/3 (default: all 1)",
    )
    parser.add_scheme()
    parser.add_range()
    parser.add_key()
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_output("the mean (default: mean, in the first checkpoint's format)", required=False)


def _simulate(arguments: Namespace) -> None:
    paths = arguments.checkpoints
    if len(paths) < 2:
        raise UsageError("an average takes two checkpoints or more")
    weights = [weight for group in arguments.weights or [[1] * len(paths)] for weight in group]
    if len(weights) != len(paths):
        raise UsageError(f"{len(paths)} checkpoints need {len(paths)} weights, not {len(weights)}")
    checkpoints = [read_checkpoint(path, key=arguments.key) for path in paths]
    like, packing = checkpoints[0]
    # One file may know of a tie that another does not note.
    ties = {name: first for each in checkpoints[::-1] for name, first in each.packing.ties.items()}
    if arguments.out is None:
        suffix = Path(paths[0]).suffix.lower()
        suffix = suffix if suffix in (".npz", ".pt", ".pth") else ".safetensors"
        arguments.out = "mean" if packing.folder else f"mean{suffix}"
    check_destination(arguments.out, packing, force=arguments.force, inputs=paths)
    # A tied name travels too if any file holds values of its own under it.
    apart = [
        n for each in checkpoints for n in each.tensors if n in ties and n not in each.packing.ties
    ]
    like = named_as(like, ties, [*like, *apart])
    updates = {}
    for number, (path, checkpoint) in enumerate(zip(paths, checkpoints, strict=True), 1):
        # Nodes take their files' names where they can, so that an error points at the file.
        fits = path.isprintable() and len(path.encode()) <= MAX_NAME_BYTES and path not in updates
        updates[path if fits else f"checkpoint {number}"] = named_as(checkpoint.tensors, ties, like)
    with progress("averaging") as report:
        result = simulate(
            updates,
            weights,
            **given(arguments, "scheme"),
            min_nodes=2,
            progress=report,
            **range_options(arguments),
        )
    outline = {name: (tensor.dtype.name, tensor.shape) for name, tensor in like.items()}
    write_result(result, outline, packing, arguments)


def declare_info(commands: Commands) -> None:
    parser = add_command(commands, "info", _info, "print the version, kernels and threads")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _info(arguments: Namespace) -> None:
    facts = {
        "version": __version__,
        "kernels": kernel_name(),
        "threads": thread_count(),
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
    show(facts, as_json=arguments.json)
