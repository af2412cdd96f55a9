"""All that a plan and its model hold, so that what one row leaves behind can be undone."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from .._plans.plan import TrainingPlan

# A larger tensor that is no part of the model is likely the data. It is compared only after
# torch has counted a write to it.
LARGE_VALUES = 1 << 16


class Snapshot:
    """Covers attributes, and the tensors, arrays, containers and plan's own objects in them."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._tensors: list[_Saved] = []
        self._seen: set[int] = set()
        self._own_modules = {kind.__module__ for kind in type(plan).__mro__[:-1]}
        self._own_modules |= {type(each).__module__ for each in plan.model.modules()}
        for name, tensor in (*plan.model.named_parameters(), *plan.model.named_buffers()):
            self._seen.add(id(tensor))
            self._tensors.append(_Saved(name, tensor, always_compared=True))
        self._walk("self", plan)

    def restore(self) -> list[str]:
        """Put everything back, and name what had changed."""
        changed = [each.name for each in self._tensors if each.restore()]
        for name, array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved
                changed.append(name)
        for name, container, saved in self._containers:
            if container or saved:
                changed += _restore_container(name, container, saved)
        return changed

    def _walk(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, str | int | float | Dataset | type):
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._tensors.append(_Saved(name, value, always_compared=value.numel() < LARGE_VALUES))
        elif isinstance(value, np.ndarray):
            if value.size < LARGE_VALUES:
                self._arrays.append((name, value, value.copy()))
        elif isinstance(value, dict):
            self._containers.append((name, value, dict(value)))
            for key, each in value.items():
                self._walk(name if key == "_modules" else f"{name}.{key}", each)
        elif isinstance(value, list | tuple | set | deque):
            if not isinstance(value, tuple):
                self._containers.append((name, value, copy.copy(value)))
            for each in value:
                self._walk(name, each)
        elif isinstance(value, nn.Module) or type(value).__module__ in self._own_modules:
            self._walk(name, getattr(value, "__dict__", None))


class _Saved:
    def __init__(self, name: str, tensor: torch.Tensor, *, always_compared: bool) -> None:
        self.name, self._tensor, self._always_compared = name, tensor, always_compared
        self._storage, self._values = tensor.data, tensor.detach().clone()
        self._writes = self._count_writes()

    def restore(self) -> bool:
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

    def _count_writes(self) -> int:
        return 0 if self._tensor.is_inference() else self._tensor._version


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _restore_container(name: str, container: Any, saved: Any) -> list[str]:
    if isinstance(container, dict):
        gone = object()
        keys = [key for key, each in container.items() if saved.get(key, gone) is not each]
        if keys or len(container) != len(saved):
            keys += [key for key in saved if key not in container]
            container.clear()
            container.update(saved)
        return [f"{name}.{key}" for key in keys]
    if list(map(id, container)) == list(map(id, saved)):
        return []
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(saved)
    return [name]


def model_tensors_among(changed: list[str], model: nn.Module) -> list[str]:
    """The names in the `state_dict`. A buffer that was replaced is `self.model.a._buffers.b`."""
    state, names = model.state_dict(), []
    for attribute in changed:
        parts = attribute.removeprefix("self.model.").split(".")
        names.append(".".join(part for part in parts if part not in ("_buffers", "_parameters")))
    return [name for name in dict.fromkeys(names) if name in state]
