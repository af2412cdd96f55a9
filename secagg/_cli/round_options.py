"""How a round's values travel: the options that `open` and `simulate` share, and the scales."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import Noise, noise_multiplier
from .._base.errors import StorageError, UsageError
from .._base.files import read_file, write_file
from .._schemes.registry import SCHEMES
from .arguments import Parser, given, privacy_options, whole
from .terminal import warn


def add_round_options(parser: Parser) -> None:
    add: Callable[..., object] = parser.add_argument_group("the size of uploads").add_argument
    add("--bits", type=int, choices=(8, 16, 32), help="per value, with nothing to tune")
    add("--scales", metavar="FILE", help="the last round's (default: those beside its mean)")
    add(
        "--clip",
        action="append",
        metavar="[TENSOR=]LIMIT",
        help="without --bits: no value is beyond LIMIT; with --max-weight it halves uploads",
    )
    add("--max-weight", type=whole, metavar="N", help="the largest weight")
    add = parser.add_privacy("add the noise with which --rounds rounds spend this much")
    add("--rounds", type=whole, metavar="N", help="with --epsilon: how many rounds it is for")
    add("--noise", type=float, metavar="MULTIPLIER", help="in place of --epsilon: the noise itself")
    add("--clip-norm", type=float, metavar="NORM", help="with either: the most a change may be")


def is_sized(arguments: Namespace, scheme: str) -> bool:
    has_noise = arguments.clip_norm is not None
    return bool(arguments.bits or (SCHEMES[scheme].default_bits and not has_noise))


def round_options(
    arguments: Namespace, scheme: str, start: str | None, names: Collection[str]
) -> dict[str, Any]:
    """Keywords for `open_round`. `start` is the checkpoint that the round begins from."""
    options = given(arguments, "bits", "max_weight")
    if arguments.clip:
        options["clip"] = _clip(arguments.clip)
    if noise := _noise(arguments):
        options["noise"] = noise
        if not arguments.base:
            warn("note: without --base, a node's whole checkpoint is scaled down to --clip-norm")
    if arguments.scales:
        options["scales"] = _read_scales(arguments.scales)[0]
    elif start and is_sized(arguments, scheme) and os.path.isfile(path := scales_path(start)):
        scales, of_changes = _read_scales(path)
        if of_changes == bool(arguments.base):
            options["scales"] = {name: scales[name] for name in names if name in scales}
    return options


def _clip(texts: list[str]) -> float | dict[str, float]:
    limits = {}
    for text in texts:
        name, _, limit = text.rpartition("=")
        try:
            limits[name] = float(limit)
        except ValueError:
            raise UsageError(f"--clip takes LIMIT or TENSOR=LIMIT, not {text!r}") from None
    if "" in limits and len(texts) > 1:
        raise UsageError("give one --clip LIMIT for all tensors, or --clip TENSOR=LIMIT for each")
    return limits.get("", limits)


def _noise(arguments: Namespace) -> Noise | None:
    multiplier, target = arguments.noise, privacy_options(arguments)
    if bool(target) != (arguments.rounds is not None):
        raise UsageError("--epsilon and --rounds go together: so much privacy for so many rounds")
    if target:
        if multiplier is not None:
            raise UsageError("--epsilon chooses the noise; give it or --noise, not both")
        unit = target.pop("unit")
        # One row can turn a site's whole change around, which is twice the change's norm.
        multiplier = noise_multiplier(**target, rounds=arguments.rounds) * (
            2 if unit == "row" else 1
        )
    if (multiplier is None) != (arguments.clip_norm is None):
        raise UsageError("--clip-norm goes with --noise or --epsilon, and each of them needs it")
    return None if multiplier is None else Noise(multiplier, arguments.clip_norm)


def scales_path(checkpoint: str) -> str:
    return f"{os.path.normpath(checkpoint)}.scales"


def write_scales(checkpoint: str, scales: Mapping[str, float], *, of_changes: bool) -> None:
    """Keep them beside the mean, where the next round looks. Older ones describe another mean."""
    path = scales_path(checkpoint)
    if scales:
        content = {"of_changes": of_changes, "scales": dict(scales)}
        write_file(path, json.dumps(content, indent=2).encode(), private=True, overwrite=True)
    elif os.path.isfile(path):
        os.remove(path)


def _read_scales(path: str) -> tuple[dict[str, float], bool]:
    try:
        content = json.loads(read_file(path))
        return dict(content["scales"]), bool(content["of_changes"])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise StorageError(f"{path} holds no scales; a round works without, so remove it") from None
