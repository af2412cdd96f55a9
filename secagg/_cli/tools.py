"""Commands that need no other party."""

import platform
from argparse import Namespace
from pathlib import Path

from .. import Result, __version__, simulate
from .._base.errors import UsageError
from .._base.limits import MAX_NAME_BYTES
from .._native.base import kernel_name, thread_count
from .arguments import Commands, add_command, weight
from .checkpoints import (
    Sink,
    StoredModel,
    compare_settings,
    named_as,
    read_checkpoint,
    settings_of,
    weights_files,
    without_own_records,
    without_spare_adapters,
)
from .results import check_result, write_result
from .round_options import add_round_options, is_sized, round_options
from .terminal import progress, show, warn


def declare_simulate(commands: Commands) -> None:
    summary = "average checkpoints in one go, playing every party"
    parser = add_command(commands, "simulate", _simulate, summary)
    parser.add_files(
        "checkpoints",
        "CHECKPOINT",
        ".safetensors, .npz or .pt files, or Hugging Face folders",
        required=True,
    )
    parser.add_argument(
        "--weights",
        nargs="+",
        type=lambda text: [weight(part) for part in text.split(",") if part],
        metavar="N",
        help="one for each checkpoint, such as 120, 0.3 or 1/3 (default: all 1)",
    )
    parser.add_scheme()
    parser.add_argument(
        "--base", metavar="FILE", help="with --bits or noise: the model that all started from"
    )
    add_round_options(parser)
    parser.add_key()
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_output("the mean (default: mean, in the first checkpoint's format)", required=False)


def _simulate(arguments: Namespace) -> None:
    paths = arguments.checkpoints
    if len(paths) < 2:
        raise UsageError("an average takes two checkpoints or more")
    weights = [1] * len(paths)
    if arguments.weights:
        weights = [each for group in arguments.weights for each in group]
    if len(weights) != len(paths):
        raise UsageError(f"{len(paths)} checkpoints need {len(paths)} weights, not {len(weights)}")
    checkpoints = [read_checkpoint(path, key=arguments.key) for path in paths]
    base = read_checkpoint(arguments.base, key=arguments.key) if arguments.base else None
    in_all = set.intersection(*(set(each.tensors) for each in (*checkpoints, base) if each))
    checkpoints = [without_spare_adapters(each, in_all) for each in checkpoints]
    base = without_spare_adapters(base, in_all) if base else None
    first, packing = base or checkpoints[0]
    models = dict(zip(paths, checkpoints, strict=True))
    if base:
        models = {arguments.base: base, **models}
    else:
        packing = without_own_records([each.packing for each in checkpoints])
    compare_settings({path: settings_of(path, model) for path, model in models.items()})
    if arguments.out is None:
        arguments.out = "mean" if packing.folder else f"mean{_suffix_like(paths[0])}"
    scheme = arguments.scheme or "lom"
    needed = [*models, *weights_files(*models)]
    check_result(arguments, packing, needed, is_sized=is_sized(arguments, scheme))

    ties = _all_ties(checkpoints, packing.ties)
    # Where any file holds values of its own under a tied name, that name travels too.
    apart = [
        name
        for checkpoint in checkpoints
        for name in checkpoint.tensors
        if name in ties and name not in checkpoint.packing.ties
    ]
    like = named_as(first, ties, [*first, *apart])
    updates = {}
    for number, (path, checkpoint) in enumerate(zip(paths, checkpoints, strict=True), 1):
        # Nodes take their files' names where they can, so that an error points at the file.
        fits = path.isprintable() and len(path.encode()) <= MAX_NAME_BYTES and path not in updates
        name = path if fits else f"checkpoint {number}"
        updates[name] = named_as(checkpoint.tensors, checkpoint.packing.ties or ties, like)

    options = round_options(arguments, scheme, arguments.base, like)
    if "noise" in options and arguments.weights:
        warn("note: in a round with noise every node has weight 1, so --weights is not used")
    with progress("averaging") as report:
        options |= {"like": like, "base": like if base else None, "scheme": scheme, "min_nodes": 2}
        result = simulate(updates, weights, progress=report, **options)

    def finish(each: Sink) -> Result:
        for name, tensor in result.mean.items():
            each(name, tensor)
        return result

    outline = {name: (tensor.dtype.name, tensor.shape) for name, tensor in like.items()}
    facts = write_result(
        finish,
        outline,
        packing,
        arguments,
        has_base=bool(base),
        noise=options.get("noise"),
        inputs=[each.packing for each in checkpoints],
    )
    show(facts, as_json=arguments.json)


def _suffix_like(path: str) -> str:
    suffix = Path(path).suffix.lower()
    return suffix if suffix in (".npz", ".pt", ".pth") else ".safetensors"


def _all_ties(checkpoints: list[StoredModel], leading: dict[str, str]) -> dict[str, str]:
    """One file may know of a tie that another does not note. The `leading` ties keep their way."""
    ties = {}
    for checkpoint in checkpoints:
        for name, first in checkpoint.packing.ties.items():
            if name not in leading.values():
                ties[name] = first
    return ties | leading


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
