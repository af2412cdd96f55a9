"""Patches: how a site gets the next model without downloading it."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .. import make_patch
from .._base.checks import quoted
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import write_file
from .._values import tensors as _tensors
from .._values.base import Base
from .._values.patch import Patch
from .._values.tensors import TensorInfo
from .arguments import Commands, add_command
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
from .terminal import progress, say, warn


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
    summary = "write the model that a patch makes of its base"
    parser = add_command(commands, "apply-patch", _apply_patch, summary)
    parser.add_argument("patch", help="from `aggregate --patch` or `make-patch`")
    parser.add_file("--base", "the model that the patch starts from: the round's --base or --like")
    parser.add_key()
    parser.add_output("the model: .safetensors, .npz, .pt, or a folder for a Hugging Face model")


def _apply_patch(arguments: Namespace) -> None:
    stored = read_checkpoint(arguments.base, key=arguments.key)
    inputs = [arguments.patch, arguments.base, *weights_files(arguments.base)]
    check_destination(arguments.out, stored.packing, force=arguments.force, inputs=inputs)
    with open_patch(arguments.patch) as patch:
        base, infos = _start_of(patch, stored, arguments)
        patch.check_fits(base, infos)

        def feed(sink: Sink) -> None:
            with progress("patching") as report:
                for done, (name, info) in enumerate(infos.items(), 1):
                    values = patch.values(patch.first_name(name, base), info, base)
                    sink(name, _tensors.restore(values, info.dtype, "numpy"))
                    del values  # or two tensors would be in memory at once
                    report(done, len(infos))

        # The patch knows of ties that a base in a format without them has lost.
        tied = {name: each.coding.tied_to for name, each in patch.listed.items()}
        ties = stored.packing.ties or {name: first for name, first in tied.items() if first}
        outline = {name: (info.dtype, info.shape) for name, info in infos.items()}
        packing = replace(stored.packing, ties=ties)
        write_checkpoint(arguments.out, Contents(outline, feed), packing, overwrite=arguments.force)
    say(f"wrote {arguments.out}")


def _start_of(
    patch: Patch, stored: StoredModel, arguments: Namespace
) -> tuple[Base, dict[str, TensorInfo]]:
    """The values that the patch adds to, and the tensors of its result."""
    if not patch.base_digest:
        like = named_as(stored.tensors, stored.packing.ties, patch.listed)
        if zeros := [name for name in like if name not in patch.listed]:
            warn(
                f"note: the patch has no values for {quoted(zeros, 3)}, so they are zero. Its "
                f"round had no base: check that {arguments.base} has the tensors of its --like"
            )
        in_order = [name for name in stored.tensors | like if name in like]
        return Base(None), {name: _tensors.describe(name, like[name]) for name in in_order}
    for tensors in _namings(stored):
        base = Base(tensors)
        if base.digest == patch.base_digest:
            return base, base.infos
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
