"""Sees through the modules that only wrap another: torch.compile's, the parallel ones and PEFT's.

Tensors travel and are stored under the wrapped names, as the `state_dict` has them. What the user
writes may also use the names of the bare model.
"""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import nn


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper. None for any other module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.get_submodule("module")
    if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):
        base: nn.Module = cast(Any, module).get_base_model()
        return base
    return dict(module.named_children()).get("_orig_mod")


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def bare_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Each name in the `state_dict`, and what it would be without any wrapper."""
    wrappings = []  # the prefix of a wrapped module's names, and that of its wrapper's
    for path, module in model.named_modules(remove_duplicate=False):
        if (inner := wrapped_by(module)) is not None:
            outer = f"{path}." if path else ""
            step = next(name for name, each in module.named_modules() if each is inner)
            wrappings.append((f"{outer}{step}.", outer))
    found = {}
    for name in names:
        bare = name
        for inside, outside in reversed(wrappings):  # The innermost goes first.
            if bare.startswith(inside):
                bare = outside + bare.removeprefix(inside)
        found[name] = bare
    return found


def as_keywords(model: nn.Module, inputs: Any) -> dict[str, Any]:
    """The entries of a dict that the model takes by name, if its first argument is one of them."""
    model = unwrapped(model)
    if not isinstance(inputs, Mapping) or isinstance(model, torch.jit.ScriptModule):
        return {}
    arguments = list(inspect.signature(model.forward).parameters.values())
    if arguments and arguments[0].kind is inspect.Parameter.VAR_KEYWORD:
        return dict(inputs)
    if not arguments or arguments[0].name not in inputs:
        return {}
    return {each.name: inputs[each.name] for each in arguments if each.name in inputs}
