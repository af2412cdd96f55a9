"""Mappings of torch tensors, as a state_dict is."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors.torch
import torch

from .._base.errors import UsageError
from .._values.base import Snapshot
from .._values.tensors import restore

Tensors = Mapping[str, torch.Tensor]


class Parameters(dict[str, torch.Tensor]):
    """A model's tensors, with what their values cannot show.

    `frozen` names the parameters that get no gradient, `buffers` the tensors that are no
    parameters, and `tied` maps each later name of a tied weight to its first.
    """

    def __init__(
        self,
        values: Tensors,
        *,
        frozen: Iterable[str] = (),
        buffers: Iterable[str] = (),
        tied: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(values)
        self.frozen, self.buffers, self.tied = tuple(frozen), tuple(buffers), dict(tied or {})

    def with_values(self, values: Tensors) -> "Parameters":
        """The same model with other values."""
        return Parameters(values, frozen=self.frozen, buffers=self.buffers, tied=self.tied)

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.load(weights_only=True)` takes an OrderedDict, and no class of ours.
        return OrderedDict, (), None, None, iter(self.items())


def tensors(name: str, value: object) -> dict[str, torch.Tensor]:
    if not isinstance(value, Mapping) or not all(
        isinstance(key, str) and isinstance(each, torch.Tensor) for key, each in value.items()
    ):
        raise UsageError(f"{name} must map names to torch tensors, as a state_dict does")
    return dict(value)


def shapes(given: Tensors) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in given.items()}


def layout_mismatch(given: Tensors, expected: Tensors) -> str | None:
    """The first difference in names, shapes or dtypes, in words."""
    if missing := expected.keys() - given.keys():
        return f"{min(missing)!r} is missing"
    if extra := given.keys() - expected.keys():
        return f"{min(extra)[:256]!r} is not expected"
    for name, tensor in expected.items():
        got, wanted = (f"{each.dtype} {list(each.shape)}" for each in (given[name], tensor))
        if got != wanted:
            return f"{name!r} is {got}, not {wanted}"
    return None


def cast_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` in the dtype of `like`, rounded if that holds whole numbers."""
    return (tensor if like.is_floating_point() else tensor.round()).to(like.dtype)


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    """float32, or the tensor's own dtype if that is wider. Integers get float64."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.float64
    return torch.promote_types(tensor.dtype, torch.float32)


def difference(later: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    """In float64. It is 0 where nothing moved, as in a mask of infinities or a buffer of NaNs."""
    later, earlier = later.double(), earlier.double()
    is_same = (later == earlier) | (later.isnan() & earlier.isnan())
    return torch.where(is_same, 0.0, later - earlier)


def prefixed(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name[len(prefix) :]: each for name, each in tensors.items() if name.startswith(prefix)}


def detached(tensors: Tensors) -> dict[str, torch.Tensor]:
    """Contiguous copies on the CPU; tied weights stop sharing memory, as safetensors requires."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def on_cpu(tensors: Tensors) -> dict[str, torch.Tensor]:
    """As `detached`, but a tensor that is contiguous and on the CPU is not copied."""
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def views_of(model: Snapshot) -> dict[str, torch.Tensor]:
    """Its tensors, which nobody may write to.

    A digest covers neither the order of names nor the array library, so both are fixed here.
    """
    return dict(sorted(model.leaves(copy=False, library="torch:cpu").items()))


def copies_of(model: Snapshot) -> dict[str, torch.Tensor]:
    """As `views_of`, for a user's code. No digest covers ties, so no two share memory."""
    return {
        name: restore(model.array(name).copy(), info.dtype, "torch:cpu")
        for name, info in sorted(model.infos.items())
    }


def pack_tensors(tensors: Tensors) -> bytes:
    return safetensors.torch.save(detached(tensors))


def unpack_tensors(blob: bytes) -> dict[str, torch.Tensor]:
    return dict(sorted(safetensors.torch.load(blob).items()))
