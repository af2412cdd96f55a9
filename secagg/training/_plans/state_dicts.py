"""A model's `state_dict`, which need not be its parameters and buffers under their own names.

Hooks rename and drop entries. Quantized layers add their scales, and do not load them again.
"""

import copy
from typing import Any

import torch
from torch import nn

from ..._base.checks import quoted
from ..._torch.tensors import Tensors, layout_mismatch
from .._failures import PlanError
from .wrappers import bare_names


def can_travel(entry: Any) -> bool:
    """Whether it is a tensor that can be stored and averaged."""
    if not isinstance(entry, torch.Tensor):
        return False
    return entry.layout == torch.strided and not entry.is_quantized


def saved_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters under their names in the `state_dict`. A tied one has several."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    by_identity = {id(each): each for each in by_name.values()}
    found = {}
    for name, entry in model.state_dict(keep_vars=True).items():
        # A hook that renames a parameter keeps the tensor, and one that copies it keeps the name.
        parameter = by_identity.get(id(entry), by_name.get(name))
        if parameter is not None:
            found[name] = parameter
    return found


def frozen_entries(model: nn.Module) -> list[str]:
    """The parameters that get no gradient, and what their layers save beside them, as scales."""
    frozen = [name for name, each in saved_parameters(model).items() if not each.requires_grad]
    if not frozen:
        return []
    owners = {*frozen, *(name.rpartition(".")[0] for name in frozen)}  # and their layers
    # As in `layer.weight.absmax` and `layer.SCB`. A layer's extra state may well change.
    beside = [
        name
        for name in _further_entries(model)
        if name.rpartition(".")[0] in owners and not name.endswith("_extra_state")
    ]
    return frozen + beside


def _further_entries(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors in the `state_dict` that are neither parameters nor buffers."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    known_names = buffers.keys() | saved_parameters(model).keys()
    known = {id(each) for each in buffers.values()}
    return {
        name: entry
        for name, entry in model.state_dict(keep_vars=True).items()
        if can_travel(entry) and name not in known_names and id(entry) not in known
    }


def check_training_is_saved(model: nn.Module) -> None:
    """Refuse a model whose `state_dict` has no room for a parameter that trains.

    Raises:
        PlanError: That training would be lost at the end of each round.
    """
    unnamed = _unnamed_sizes(model)
    if unnamed and sum(unnamed.values()) > _spare_room(model):
        raise PlanError(
            f"the model's state_dict leaves out {quoted(unnamed, 3)}, whose training would be lost "
            "after each round; keep it in the state_dict, or freeze it"
        )


def check_training_is_named(model: nn.Module, method: str) -> None:
    """For a `method` that finds the parameters by their names in the `state_dict`.

    Raises:
        PlanError: One that trains is saved in another form, and the method would pass it over.
    """
    unnamed = _unnamed_sizes(model)
    if unnamed and _spare_room(model):
        raise PlanError(
            f"{method} cannot tell which entry of the model's state_dict is {quoted(unnamed, 3)}; "
            "keep its name there, or have state_dict(keep_vars=True) give the parameter itself"
        )


def _unnamed_sizes(model: nn.Module) -> dict[str, int]:
    """Of the parameters that train, and that no entry of the `state_dict` is known to be."""
    saved = {id(each) for each in saved_parameters(model).values()}
    return {
        name: each.numel()
        for name, each in model.named_parameters()
        if each.requires_grad and id(each) not in saved
    }


def _spare_room(model: nn.Module) -> int:
    """How many values could be parameters in another form, such as several in one tensor."""
    frozen = set(frozen_entries(model))
    return sum(each.numel() for name, each in _further_entries(model).items() if name not in frozen)


def load_into(model: nn.Module, given: Tensors, expected: Tensors, what: str) -> None:
    """Load the `given` entries, by their wrapped or bare names, and leave the others as they are.

    Raises:
        PlanError: They are not like the `expected` ones, or the model does not take one of them.
    """
    if given.keys() != expected.keys():
        bare = bare_names(model, expected)
        if given.keys() == set(bare.values()):
            given = {name: given[bare[name]] for name in expected}
    if mismatch := layout_mismatch(given, expected):
        if (expected.keys() - given.keys()) & _further_entries(model).keys():
            mismatch += "; if a layer is quantized by `.to(device)`, call that in init_model"
        raise PlanError(f"{what} do not fit the plan's model: {mismatch}")
    own = model.state_dict()
    writes = {name: _writes(own[name]) for name in given}
    # Filled up to a whole state_dict: BatchNorm would reset a counter that is left out.
    state = copy.copy(own)
    state.update(given)
    try:
        model.load_state_dict(state)
    except RuntimeError:  # It saves other keys than it loads. Any other error comes again.
        model.load_state_dict(state, strict=False)
    passed_over = {n: each for n, each in given.items() if _writes(own[n]) == writes[n]}
    if passed_over:
        _write_in_place(model, passed_over, what)


def _writes(tensor: torch.Tensor) -> int:
    """Torch's count of them, which spares a comparison of every value that was loaded."""
    return 0 if tensor.is_inference() else tensor._version


@torch.no_grad()
def _write_in_place(model: nn.Module, given: Tensors, what: str) -> None:
    """Most entries are the layer's own tensors. Where one is a copy, it must be right already."""
    for name, entry in model.state_dict().items():
        if name in given and not torch.equal(entry.cpu(), given[name].cpu()):
            entry.copy_(given[name])
    state = model.state_dict()
    if dropped := [name for name, each in given.items() if not _is_close(state[name], each)]:
        raise PlanError(
            f"{what} hold other values for {quoted(dropped, 3)} than the plan's model, which does "
            "not load them; have init_model build that layer alike everywhere, or list it in local"
        )


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A sum rounds its values, and so may a hook that converts them."""
    if not one.is_floating_point():
        return torch.equal(one.cpu(), other.cpu())
    share = max(1e-4, 4 * torch.finfo(one.dtype).eps)
    return torch.allclose(one.cpu().float(), other.cpu().float(), share, 1e-5, equal_nan=True)
