"""Mappings of torch tensors, as a state_dict is."""

from collections.abc import Mapping

import torch

from .._base.errors import UsageError

Tensors = Mapping[str, torch.Tensor]


def tensors(name: str, value: object) -> dict[str, torch.Tensor]:
    if not isinstance(value, Mapping) or not all(
        isinstance(key, str) and isinstance(each, torch.Tensor) for key, each in value.items()
    ):
        raise UsageError(f"{name} must map names to torch tensors, as a state_dict does")
    return dict(value)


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
