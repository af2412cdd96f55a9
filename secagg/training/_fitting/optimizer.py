"""A plan's optimizer at work: its rate and schedule, its closure, and its state between rounds."""

import inspect
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import LBFGS, SGD, Adagrad, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._torch.tensors import Tensors, detached
from .._failures import PlanError
from .._plans.plan import TrainingPlan, call_hook, has_hook
from .._plans.state_dicts import check_training_is_saved, saved_parameters
from .._wire.args import TrainingArgs
from .corrections import Correction

OUTLINE = "outline"  # of a kept state: JSON that names the other tensors


class Stepper:
    """Takes the `updates` steps of one round. `kept` is what an earlier round's `kept()` gave."""

    def __init__(
        self,
        plan: TrainingPlan,
        learning_rate: float | None,
        updates: int,
        *,
        corrections: Sequence[Correction] = (),
        kept: Tensors | None = None,
    ) -> None:
        self._model, self._corrections = plan.model, corrections
        self._optimizer = optimizer = checked_optimizer(plan)
        # A schedule that `init_optimizer` made has noted its rates, and would go back to them.
        if learning_rate is not None and "initial_lr" not in optimizer.param_groups[0]:
            _set_rate(optimizer, learning_rate)
        self._scheduler = checked_scheduler(plan, optimizer, updates)
        if learning_rate is not None and "initial_lr" in optimizer.param_groups[0]:
            _scale_schedule(optimizer, learning_rate)
        self._fresh_groups = [dict(group) for group in optimizer.param_groups]
        self._steps = 0
        if kept:
            self._resume(kept)
        self._is_corrected = False
        # Registered last, so that a plan's own hooks, which may clip, see the plain gradient.
        if _takes_hooks(optimizer):
            optimizer.register_step_pre_hook(self._correct_once)

    def step_on_loss(self, loss_of_batch: Callable[[], torch.Tensor]) -> float:
        """One step, and the loss before it."""
        optimizer = self._optimizer

        def backward() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = loss_of_batch()
                loss.backward()  # type: ignore[no-untyped-call]
            return loss.detach()

        loss = backward()
        if _may_call_closure(optimizer):
            self._step(self._closure(loss, backward))
        else:
            self._step()
        return loss.item()

    def step_on_gradient(self, gradient: Tensors) -> None:
        for name, parameter in self._model.named_parameters():
            given = name in gradient and parameter.requires_grad
            parameter.grad = gradient[name].to(parameter, copy=True) if given else None
        self._step()

    def trains_outside_model(self) -> bool:
        inside = {id(each) for each in self._model.parameters()}
        stepped = [each for group in self._optimizer.param_groups for each in group["params"]]
        return any(each.requires_grad and id(each) not in inside for each in stepped)

    def kept(self) -> dict[str, torch.Tensor]:
        """The optimizer's state and the schedule's place, as tensors only."""
        groups = zip(self._optimizer.param_groups, self._fresh_groups, strict=False)
        learned = [_learned_settings(group, fresh) for group, fresh in groups]
        found: dict[str, torch.Tensor] = {}
        state = self._optimizer.state_dict()["state"]
        outline = json.dumps(_outline([self._steps, state, learned], found)).encode()
        return {**detached(found), OUTLINE: torch.tensor(list(outline), dtype=torch.uint8)}

    def _resume(self, kept: Tensors) -> None:
        steps, state, learned = _filled(json.loads(kept[OUTLINE].numpy().tobytes()), kept)
        # Replayed, as a schedule's own state may hold functions.
        if self._scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*optimizer.step")
                for _ in range(steps):
                    self._scheduler.step()
        self._steps = steps
        groups = self._optimizer.state_dict()["param_groups"]
        for group, values in zip(groups, learned, strict=False):
            group.update(values)
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _step(self, *closure: Any) -> None:
        self._is_corrected = False
        if not _takes_hooks(self._optimizer):
            self._correct_once()
        self._optimizer.step(*closure)
        self._steps += 1
        if self._scheduler is not None:
            self._scheduler.step()

    def _closure(self, first: torch.Tensor, backward: Callable[[], torch.Tensor]) -> Any:
        """Its first call reuses the gradient at hand, unless the optimizer has moved or used it."""
        parameters = list(self._model.parameters())

        def marks() -> list[tuple[int, int, bool]]:
            return [(each._version, each.data_ptr(), each.grad is None) for each in parameters]

        marks_at_first = marks()
        is_first_call = True

        def closure() -> torch.Tensor:
            nonlocal is_first_call
            if is_first_call and marks() == marks_at_first:
                loss = first
            else:
                loss = backward()
                self._correct(counts=False)
            is_first_call = False
            return loss + sum(correction.loss() for correction in self._corrections)

        return closure

    def _correct_once(self, *_: Any) -> None:
        """Hooks run again when a subclass calls its parent's step."""
        if not self._is_corrected:
            self._correct(counts=True)
        self._is_corrected = True

    def _correct(self, *, counts: bool) -> None:
        for correction in self._corrections:
            correction.apply(counts=counts)
        _fit_layouts(self._optimizer)


def apply_gradient(
    plan: TrainingPlan, gradient: Tensors, args: TrainingArgs, *, kept: Tensors
) -> dict[str, torch.Tensor]:
    """The aggregator's step of joint DP-SGD, on `plan.model`. Returns the next step's `kept`."""
    stepper = Stepper(plan, args.learning_rate, 1, kept=kept)
    # The gradient has the names of the `state_dict`, which a hook may have changed.
    own_names = {id(each): name for name, each in plan.model.named_parameters()}
    renamed: dict[str, torch.Tensor] = {}
    for name, parameter in saved_parameters(plan.model).items():
        if name in gradient:
            renamed.setdefault(own_names[id(parameter)], gradient[name])
    stepper.step_on_gradient(renamed)
    return stepper.kept()


def checked_optimizer(plan: TrainingPlan) -> Optimizer:
    """The plan's optimizer. The parameters that it leaves out are frozen."""
    optimizer: Optimizer = call_hook(plan, "init_optimizer")
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not any(id(each) in stepped for each in plan.model.parameters()):
        raise PlanError("init_optimizer must optimize self.model.parameters(), not another model's")
    # Gradients that no optimizer clears or noises would pile up in SCAFFOLD's control variates.
    for parameter in plan.model.parameters():
        if id(parameter) not in stepped:
            parameter.requires_grad_(False)
    check_training_is_saved(plan.model)
    return optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, LBFGS):
        return True
    argument = _first_argument_of_step(optimizer)
    if argument is None:
        return False
    return argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD


def _first_argument_of_step(optimizer: Optimizer) -> inspect.Parameter | None:
    """The one after `self`."""
    arguments = list(inspect.signature(type(optimizer).step).parameters.values())
    return arguments[1] if len(arguments) > 1 else None


def _learned_settings(group: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """The numbers that steps have changed in a group. The rate is the next round's to set."""
    return {
        key: value
        for key, value in group.items()
        if key != "lr" and isinstance(value, int | float) and value != fresh.get(key)
    }


def _may_call_closure(optimizer: Optimizer) -> bool:
    if _is_torchs(optimizer):
        return isinstance(optimizer, LBFGS)
    argument = _first_argument_of_step(optimizer)
    return argument is not None and argument.name == "closure"


def _takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper such as Lookahead often skips `Optimizer.__init__`, which sets them up."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _fit_layouts(optimizer: Optimizer) -> None:
    """Most of torch's optimizers take dense gradients only, and one takes sparse ones only."""
    for group in optimizer.param_groups:
        takes_sparse = isinstance(optimizer, SGD | Adagrad) and not group["weight_decay"]
        for each in group["params"]:
            if each.grad is None:
                continue
            if isinstance(optimizer, SparseAdam):
                each.grad = each.grad if each.grad.is_sparse else each.grad.to_sparse()
            elif each.grad.is_sparse and _is_torchs(optimizer) and not takes_sparse:
                each.grad = each.grad.to_dense()


def checked_scheduler(plan: TrainingPlan, optimizer: Optimizer, updates: int) -> Any:
    """The plan's schedule, or None if it has none."""
    if not has_hook(plan, "init_scheduler"):
        return None
    scheduler = call_hook(plan, "init_scheduler", optimizer, updates)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise PlanError(
            "ReduceLROnPlateau needs a score, and a node has none between its updates; lower "
            "learning_rate from round to round, as an experiment's hyperparameters function can"
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise PlanError("init_scheduler must schedule the optimizer that it is given")
    return scheduler


def _set_rate(optimizer: Optimizer, learning_rate: float) -> None:
    """Groups keep their ratios; the fastest one gets the given rate."""
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise PlanError("the plan's optimizer sets its own rate; leave learning_rate out")
    fastest = max(float(group["lr"]) for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * (group["lr"] / fastest if fastest else 1)


def _scale_schedule(optimizer: Optimizer, learning_rate: float) -> None:
    """Scale the rates during each step only, so that the schedule never sees it."""
    peak = max(float(each.get("max_lr", each["initial_lr"])) for each in optimizer.param_groups)
    if peak == learning_rate:
        return
    if not peak or not _takes_hooks(optimizer):
        raise PlanError(
            "learning_rate cannot scale the schedule of a wrapped optimizer, or one with a rate of "
            "0; leave learning_rate out"
        )
    scheduled: list[Any] = []

    def scale(*_: Any) -> None:
        if not scheduled:  # Hooks run again when a subclass calls its parent's step.
            scheduled.extend(group["lr"] for group in optimizer.param_groups)
        for group, rate in zip(optimizer.param_groups, scheduled, strict=True):
            group["lr"] = learning_rate * (rate / peak)

    def restore(*_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, scheduled, strict=False):
            group["lr"] = rate
        scheduled.clear()

    # Ahead of the plan's own hooks, which is where it steps a schedule of its own.
    for hook in optimizer.register_step_pre_hook(scale), optimizer.register_step_post_hook(restore):
        hooks: Any = hook.hooks_dict_ref()
        hooks.move_to_end(hook.id, last=False)


def _outline(value: Any, found: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON, with its tensors moved into `found`."""
    if isinstance(value, torch.Tensor):
        name = str(len(found))
        found[name] = value.to_dense()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"items": [[key, _outline(each, found)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        return [_outline(each, found) for each in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int | float | str | None):
        return value
    raise PlanError(
        f"the optimizer's state holds a {type(value).__name__}, and only tensors, numbers, lists "
        "and dicts can be kept; turn keep_optimizer off"
    )


def _filled(outline: Any, found: Tensors) -> Any:
    if isinstance(outline, list):
        return [_filled(each, found) for each in outline]
    if not isinstance(outline, dict):
        return outline
    if "tensor" in outline:
        return found[outline["tensor"]].clone()
    return {key: _filled(each, found) for key, each in outline["items"]}
