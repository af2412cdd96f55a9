"""Patches: how a site gets the next model without downloading it."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .. import Node, Result, make_patch
from .._base.checks import quoted
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import write_file
from .._node.key_store import LacksKeysError
from .._node.node import checked_sum
from .._values import tensors as _tensors
from .._values.base import Base
from .._values.patch import Patch
from .arguments import Commands, add_command, given
from .checking import SteadyBase, private_copy
from .checkpoints import (
    Contents,
    Sink,
    StoredModel,
    check_destination,
    compare_settings,
    named_as,
    note_left_out,
    read_checkpoint,
    settings_of,
    weights_files,
    without_spare_adapters,
    write_checkpoint,
)
from .outputs import check_output
from .parties import add_own_node, own_node
from .terminal import progress, say, show, warn


@contextmanager
def open_patch(path: str) -> Iterator[Patch]:
    """Raises StorageError for a file that is missing, damaged, cut short or no patch."""
    try:
        file = open(path, "rb")  # noqa: SIM115 - an OSError of the caller's is not this file's
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    with file:
        if not file.seekable():
            raise StorageError(f"{path} is read twice, so it cannot be a pipe; save it to a file")
        try:
            patch = Patch(file)
            patch.check_checksum()
            yield patch
        except PeerError as error:
            raise StorageError(f"{path}: {error}") from error


def declare_apply_patch(commands: Commands) -> None:
    summary = "write the model that a patch makes of its base; with your site, check it too"
    parser = add_command(commands, "apply-patch", _apply_patch, summary)
    parser.add_argument("patch", help="from `aggregate --patch` or `make-patch`")
    parser.add_file("--base", "the model that the patch starts from: the round's --base or --like")
    add_own_node(parser, required=False)
    parser.add_key()
    parser.add_output("the model: .safetensors, .npz, .pt, or a folder for a Hugging Face model")


def _apply_patch(arguments: Namespace) -> None:
    node: Node | None = None
    own_files: list[str] = []
    # An empty value, as from a script's unset variable, must not switch the check off.
    if given(arguments, "site", "session", "node"):
        node, own_files = own_node(arguments)
    stored = read_checkpoint(arguments.base, key=arguments.key)
    inputs = [arguments.patch, arguments.base, *weights_files(arguments.base), *own_files]
    check_destination(arguments.out, stored.packing, force=arguments.force, inputs=inputs)
    if node is None:
        _apply_unchecked(stored, arguments)
    else:
        _report(_apply_checked(node, stored, arguments), arguments.out)


def _apply_unchecked(stored: StoredModel, arguments: Namespace) -> None:
    with open_patch(arguments.patch) as patch:
        start = _start_of(patch, stored, arguments)
        base = start if patch.base_digest else Base(None)
        patch.check_fits(base, start.infos)

        def feed(sink: Sink) -> None:
            for name, info in start.infos.items():
                values = patch.values(patch.first_name(name, base), info, base)
                sink(name, _tensors.restore(values, info.dtype, "numpy"))
                del values  # or two tensors would be in memory at once

        _write(feed, patch, start, stored, arguments)
    say(f"wrote {arguments.out}")
    if patch.has_proof:
        warn(
            f"note: {arguments.patch} was not checked, so this may not be the round's mean. A site "
            "checks it by passing --site and --session"
        )


def _apply_checked(node: Node, stored: StoredModel, arguments: Namespace) -> Result:
    """The output takes its name only once `feed` has returned, which is after the whole check."""
    path, results = arguments.patch, []
    try:
        patch = Patch(private_copy(path, Path(arguments.out).absolute().parent))
        patch.check_checksum()
        if not patch.has_proof:
            raise PeerError(
                "it has no proof, so it cannot be checked. Only the sum of a round under a "
                "handshake has one, unless the scheme is lattice. If you expect no proof, and "
                "trust the patch's maker, apply it without --site, --session and --node"
            )
        base = SteadyBase(_start_of(patch, stored, arguments), arguments.base)

        def feed(sink: Sink) -> None:
            results.append(checked_sum(node, patch, base, sink))

        _write(feed, patch, base, stored, arguments)
    except LacksKeysError as error:
        raise UsageError(
            f"{path} cannot be checked here: {node.name!r} took no part in that round's handshake, "
            "or has erased its keys. Get the model from a site that has checked it"
        ) from error
    except PeerError as error:
        raise PeerError(f"{path}: {error}") from error
    return results[-1]


def _report(result: Result, out: str) -> None:
    say(f"wrote {out}")
    say("checked: its tensors are the mean of what these nodes sent for this round")
    facts: dict[str, object] = {"round": result.round, "tag": result.tag or None}
    facts |= {"request": result.digest.hex(), "nodes": list(result.nodes)}
    if result.skipped:
        facts["skipped"] = list(result.skipped)
        warn(f"note: {len(result.skipped)} tensors were left at the base, and are no mean")
    show(facts)


def _write(
    feed: Callable[[Sink], None],
    patch: Patch,
    start: Base,
    stored: StoredModel,
    arguments: Namespace,
) -> None:
    def feed_with_progress(sink: Sink) -> None:
        done = itertools.count(1)
        with progress("patching") as report:

            def take(name: str, values: NDArray[Any]) -> None:
                sink(name, values)
                report(next(done), len(start.infos))

            feed(take)

    # The patch knows of ties that a base in a format without them has lost.
    tied = {name: each.coding.tied_to for name, each in patch.listed.items()}
    ties = stored.packing.ties or {name: first for name, first in tied.items() if first}
    outline = {name: (info.dtype, info.shape) for name, info in start.infos.items()}
    contents, packing = Contents(outline, feed_with_progress), replace(stored.packing, ties=ties)
    write_checkpoint(arguments.out, contents, packing, overwrite=arguments.force)


def _start_of(patch: Patch, stored: StoredModel, arguments: Namespace) -> Base:
    """The tensors of the result. Their values are the patch's base, if it has one."""
    if not patch.base_digest:
        like = named_as(stored.tensors, stored.packing.ties, patch.listed)
        if zeros := [name for name in like if name not in patch.listed]:
            warn(
                f"note: the patch has no values for {quoted(zeros, 3)}, so they are zero. Its "
                f"round had no base: check that {arguments.base} has the tensors of its --like"
            )
        return Base({name: like[name] for name in stored.tensors | like if name in like})
    for tensors in _namings(stored):
        base = Base(tensors)
        if base.digest == patch.base_digest:
            return base
    raise UsageError(
        f"{arguments.patch} is for another base than {arguments.base}; pass the model that it "
        "starts from, unchanged by any training, or get the whole model from the server"
    )


def _namings(stored: StoredModel) -> Iterator[dict[str, Any]]:
    """A base's digest covers its names, and the server's format may store ties another way."""
    tensors, ties = stored.tensors, stored.packing.ties
    yield tensors
    if tensors.keys() & ties.keys():
        yield {name: tensor for name, tensor in tensors.items() if name not in ties}
    elif ties:
        yield named_as(tensors, ties, [*tensors, *ties])


def declare_make_patch(commands: Commands) -> None:
    summary = "write a patch to a model that is no round's mean, rounding its change"
    parser = add_command(commands, "make-patch", _make_patch, summary)
    parser.add_argument("checkpoint", help="the new model; its floats may be wider than the base's")
    parser.add_file("--base", "the model that the sites hold")
    parser.add_argument(
        "--bits", type=int, choices=(8, 16, 32), default=16, help="per value (default: 16)"
    )
    parser.add_key()
    parser.add_output("the patch")


def _make_patch(arguments: Namespace) -> None:
    inputs = [arguments.checkpoint, arguments.base]
    check_output(arguments.out, force=arguments.force, inputs=[*inputs, *weights_files(*inputs)])
    base = read_checkpoint(arguments.base, key=arguments.key)
    model = read_checkpoint(arguments.checkpoint, key=arguments.key)
    model = without_spare_adapters(model, base.tensors)
    models = {arguments.base: base, arguments.checkpoint: model}
    compare_settings({path: settings_of(path, each) for path, each in models.items()})
    note_left_out(arguments.out, [model.packing], kept=base.packing)
    stepped = named_as(model.tensors, model.packing.ties, base.tensors)
    patch = make_patch(stepped, base=base.tensors, bits=arguments.bits)
    write_file(arguments.out, patch, overwrite=arguments.force)
    say(f"wrote {arguments.out}: {len(patch):,} bytes")
    say("the change is rounded, so go on from what `secagg apply-patch` writes, on the server too")
