"""Commands that need no other party."""

import platform
from argparse import Namespace
from pathlib import Path

from .. import __version__, simulate
from .._base.errors import UsageError
from .._base.limits import MAX_NAME_BYTES
from .._native.base import kernel_name, thread_count
from .aggregator import write_result
from .arguments import Commands, add_command, range_options, whole
from .checkpoints import check_format, read_checkpoint
from .outputs import check_output
from .terminal import progress, show


def declare_simulate(commands: Commands) -> None:
    summary = "average checkpoints in one go, playing every party"
    parser = add_command(commands, "simulate", _simulate, summary)
    parser.add_argument(
        "checkpoints", nargs="+", metavar="CHECKPOINT", help=".safetensors, .npz or .pt files"
    )
    parser.add_argument(
        "--weights",
        nargs="+",
        type=lambda text: [whole(part) for part in text.split(",") if part],
        metavar="N",
        help="one for each checkpoint (default: all 1)",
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
    if arguments.out is None:
        suffix = Path(paths[0]).suffix.lower()
        arguments.out = "mean" + (suffix if suffix in (".npz", ".pt", ".pth") else ".safetensors")
    check_format(arguments.out)
    check_output(arguments.out, force=arguments.force, inputs=paths)
    updates = {}
    for number, path in enumerate(paths, 1):
        # Nodes take their files' names where they can, so that an error points at the file.
        fits = path.isprintable() and len(path.encode()) <= MAX_NAME_BYTES and path not in updates
        updates[path if fits else f"checkpoint {number}"] = read_checkpoint(path, key=arguments.key)
    with progress("averaging") as report:
        result = simulate(
            updates,
            weights,
            scheme=arguments.scheme,
            min_nodes=2,
            progress=report,
            **range_options(arguments),
        )
    write_result(result, arguments)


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
