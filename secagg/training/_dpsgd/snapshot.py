"""All that a plan and its model hold, so that what one row leaves behind can be undone."""

import copy
from collections import deque
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from .._plans.plan import STEP_METHODS, TrainingPlan, plan_modules
from .._plans.walk import Walk, is_library

# A larger tensor that is no part of the model is likely the data. It is compared only after
# torch has counted a write to it. NumPy counts no writes, so a larger array is left out.
LARGE_VALUES = 1 << 16

GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # attributes of a tensor


class PlanSnapshot:
    """Covers attributes, and the tensors, arrays, containers and plan's own objects in them.

    With `follows_step` it also covers the globals, closures and class attributes that the
    plan's `training_step`, layers and hooks mention. It cannot see state inside a C extension
    or a library's globals.

    With `covers_helpers` it also looks into namespaces, estimators, and the objects of the user's
    other modules.
    """

    def __init__(
        self, plan: TrainingPlan, *, follows_step: bool = False, covers_helpers: bool = True
    ) -> None:
        model_tensors = [*plan.model.named_parameters(), *plan.model.named_buffers()]
        self._tensors = [_SavedTensor(*each, always_compared=True) for each in model_tensors]
        self._arrays: list[tuple[str, Any, Any]] = []
        # A parameter may have attributes too, such as the scales of an 8-bit weight.
        self._containers: list[tuple[str, Any, Any]] = [
            (f"self.model.{name}", vars(each), dict(vars(each))) for name, each in model_tensors
        ]

        roots: list[tuple[str, Any]] = [("self", plan)]
        for name, tensor in model_tensors:
            roots += [(f"the hooks of {name}", each) for each in gradient_hooks(tensor)]
        own_modules = plan_modules(plan)
        modules = own_modules | {type(layer).__module__ for layer in plan.model.modules()}

        def is_covered(value: Any) -> bool:
            if value is plan:
                return True
            if isinstance(value, Dataset | torch.Tensor):
                return False
            if isinstance(value, nn.Module) or type(value).__module__ in modules:
                return True
            return covers_helpers and _is_helper(value)

        methods = STEP_METHODS if follows_step else ()
        walk = Walk(roots, is_covered, methods=methods, own_modules=own_modules)
        in_model = {id(tensor) for _, tensor in model_tensors}
        for name, value in walk.objects:
            if id(value) not in in_model:
                self._save(name, value)
        self._variables = [(variable, variable.read()) for variable in walk.variables]

    def _save(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            is_small = value.numel() < LARGE_VALUES
            self._tensors.append(_SavedTensor(name, value, always_compared=is_small))
        elif isinstance(value, np.ndarray) and value.size < LARGE_VALUES:
            self._arrays.append((name, value, value.copy()))
        elif isinstance(value, dict):
            self._containers.append((name, value, dict(value)))
        elif isinstance(value, list | set | deque):
            self._containers.append((name, value, copy.copy(value)))

    def restore(self) -> list[str]:
        """Put everything back, and name what had changed."""
        changed = []
        for tensor in self._tensors:
            if tensor.restore_values():
                changed.append(tensor.name)
            if tensor.restore_settings():
                changed.append(f"the gradient settings of {tensor.name}")
        for name, array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved
                changed.append(name)
        for name, container, saved in self._containers:
            if not container and not saved:  # as most of a layer's dicts of hooks are
                continue
            if isinstance(container, dict):
                changed += _restore_dict(name, container, saved)
            elif _restore_collection(container, saved):
                changed.append(name)
        for variable, saved in self._variables:
            if variable.read() is not saved:
                variable.write(saved)
                changed.append(variable.name)
        return changed


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tensor's dicts of hooks that are not empty."""
    return [getattr(tensor, kind) for kind in GRADIENT_HOOKS if getattr(tensor, kind)]


def _is_helper(value: Any) -> bool:
    """Other libraries' objects, such as writers of logs, may break if they are set back."""
    is_estimator = hasattr(type(value), "fit")  # such as one of scikit-learn's scalers
    is_users_own = not is_library(type(value).__module__)
    return is_estimator or is_users_own or isinstance(value, SimpleNamespace)


class _SavedTensor:
    def __init__(self, name: str, tensor: torch.Tensor, *, always_compared: bool) -> None:
        self.name = name
        self._tensor = tensor
        self._always_compared = always_compared
        self._storage = tensor.data
        self._values = tensor.detach().clone()
        self._writes = self._count_writes()
        self._requires_grad = tensor.requires_grad
        self._had_no_gradient = tensor.is_leaf and tensor.grad is None
        self._hook_ids = {key for hooks in gradient_hooks(tensor) for key in hooks}

    def restore_values(self) -> bool:
        """Returns whether they had changed."""
        tensor, values = self._tensor, self._values
        was_written = self._count_writes() != self._writes
        if tensor.layout != torch.strided:
            changed = was_written
            if changed:
                tensor.data = values.clone()
        else:
            # Writes through `.data` are not counted, so the values have the last word.
            changed = (was_written or self._always_compared) and not _same(tensor, values)
            if changed:
                tensor.data = self._storage.copy_(values)
        self._writes = self._count_writes()
        return changed

    def restore_settings(self) -> bool:
        """Drop a new gradient. Undo freezing and new hooks, and return whether there were any."""
        tensor, changed = self._tensor, False
        if self._had_no_gradient and tensor.is_leaf:
            tensor.grad = None
        if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
            changed = True
        for hooks in gradient_hooks(tensor):
            for key in hooks.keys() - self._hook_ids:
                del hooks[key]
                changed = True
        return changed

    def _count_writes(self) -> int:
        return 0 if self._tensor.is_inference() else self._tensor._version


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they are equal, where NaN equals NaN."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if torch.equal(one, other):
        return True
    both_nan = one.isnan() & other.isnan()
    return bool(((one == other) | both_nan).all())


def _same_objects(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _restore_dict(name: str, container: dict[Any, Any], saved: dict[Any, Any]) -> list[str]:
    if _same_objects(container, saved) and _same_objects(container.values(), saved.values()):
        return []
    keys = [key for key, each in container.items() if key not in saved or saved[key] is not each]
    keys += [key for key in saved if key not in container]
    container.clear()
    container.update(saved)
    return [f"{name}.{key}" for key in keys]


def _restore_collection(container: Any, saved: Any) -> bool:
    """Of a list, a set or a deque. Returns whether it had changed."""
    if isinstance(container, set):
        if container == saved:
            return False
        container.clear()
        container.update(saved)
        return True
    if _same_objects(container, saved):
        return False
    container.clear()
    container.extend(saved)
    return True


def model_tensors_among(changed: list[str], model: nn.Module) -> list[str]:
    """The names in the `state_dict`. A buffer that was replaced is `self.model.a._buffers.b`."""
    state, names = model.state_dict(), []
    for attribute in changed:
        parts = attribute.removeprefix("self.model.").split(".")
        names.append(".".join(part for part in parts if part not in ("_buffers", "_parameters")))
    return [name for name in dict.fromkeys(names) if name in state]
