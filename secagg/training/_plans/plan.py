"""The PyTorch training plan: the hooks that a user writes, and the model that they build."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from ..._base.errors import StorageError
from ..._base.files import PathLike, read_file, write_file
from ..._codec.container import decoding
from ..._torch.tensors import (
    Parameters,
    Tensors,
    detached,
    on_cpu,
    pack_tensors,
    unpack_tensors,
)
from .._failures import PlanError
from .data import Data
from .state_dicts import can_travel, frozen_entries, load_into, saved_parameters
from .wrappers import as_keywords, bare_names

OutputKind = Literal["logits", "probabilities"]

# name: (its arguments after self, the types that it may return)
_HOOKS: dict[str, tuple[tuple[str, ...], tuple[type, ...]]] = {
    "init_model": ((), (nn.Module,)),
    "init_optimizer": ((), (torch.optim.Optimizer,)),
    "training_data": (("data",), (Dataset, DataLoader)),
    "training_step": (("batch",), (torch.Tensor,)),
    "validation_data": (("data",), (Dataset, DataLoader)),
    "testing_step": (("batch",), (Mapping,)),
    "predict": (("inputs",), (torch.Tensor,)),
    "init_scheduler": (("optimizer", "updates"), (LRScheduler,)),
    "batch_target": (("batch",), (torch.Tensor,)),
    "write_prediction": (("subject", "data", "folder"), (object,)),
}
_REQUIRED_HOOKS = ("init_model", "init_optimizer", "training_data", "training_step")
STEP_METHODS = ("training_step", "forward", "__call__")  # what a step calls, of a plan or a layer


class TrainingPlan:
    """Subclass this. A node builds a new instance each round.

    Write `init_model`, `init_optimizer`, `training_data` and `training_step`. All else is optional.

    `local` and `persistent` list the layers that never leave the node, by module name, tensor
    name or glob. Local ones start afresh each round; persistent ones are kept on the node.
    With `keep_optimizer`, a node's optimizer and schedule go on where its last round left them.
    `output_kind` says whether `predict` gives `"logits"` or `"probabilities"`, and
    `higher_is_better` maps the plan's own metrics to their direction. Both are guessed if not set.

    Raises:
        UsageError: A hook is missing or has a wrong signature, a setting is invalid, or
            `init_model` returns no module, or one with a lazy layer, or one whose state outside
            `local` is not all dense tensors.
    """

    local: Sequence[str] = ()
    persistent: Sequence[str] = ()
    keep_optimizer: bool = False
    output_kind: OutputKind | None = None
    higher_is_better: ClassVar[Mapping[str, bool]] = {}

    def __init__(self, model_args: Mapping[str, Any] | None = None) -> None:
        _check_hooks(self)
        _check_settings(self)
        self.model_args = dict(model_args or {})
        self.model: nn.Module = call_hook(self, "init_model")
        _check_state(self)

    def init_model(self) -> nn.Module:
        """The model, which becomes `self.model`."""
        raise NotImplementedError

    def init_optimizer(self) -> torch.optim.Optimizer:
        """Any torch optimizer over `self.model`'s parameters. Those that it leaves out freeze."""
        raise NotImplementedError

    def init_scheduler(self, optimizer: torch.optim.Optimizer, updates: int) -> LRScheduler:
        """Optional: a schedule, which is stepped after each of the round's `updates`."""
        raise NotImplementedError

    def training_data(self, data: Any) -> Data:
        """The node's rows. `data` is whatever its operator gave to `TrainingNode`."""
        raise NotImplementedError

    def training_step(self, batch: Any) -> torch.Tensor:
        """The batch's mean loss."""
        raise NotImplementedError

    def validation_data(self, data: Any) -> Data:
        """Optional: held-out rows, in place of a split by `validation_ratio`."""
        raise NotImplementedError

    def testing_step(self, batch: Any) -> Mapping[str, Any]:
        """Optional: the plan's own metrics by name, each the batch's mean or one value per row.

        NaN stands for a row on which the metric is undefined.
        """
        raise NotImplementedError

    def batch_target(self, batch: Any) -> torch.Tensor:
        """Optional: the target of a batch that is no (inputs, target) pair, for built-in metrics.

        `predict` then gets the whole batch.
        """
        raise NotImplementedError

    def predict(self, inputs: Any) -> torch.Tensor:
        """Optional: the outputs that built-in metrics score."""
        named = as_keywords(self.model, inputs)
        outputs = self.model(**named) if named else self.model(inputs)
        logits: torch.Tensor = getattr(outputs, "logits", outputs)
        return logits

    def write_prediction(self, subject: str, data: Any, folder: Path) -> None:
        """Optional: predict for one subject's `data`, and write its files into `folder`."""
        raise NotImplementedError

    def shared_parameters(self) -> dict[str, torch.Tensor]:
        """A copy of the model's `state_dict`, without the local and persistent layers.

        Raises:
            UsageError: `local` or `persistent` is no list of names, or names no layer.
        """
        shared = _shared(self)
        return _roles(self, shared).with_values(detached(shared))

    def load_shared_parameters(self, parameters: Tensors) -> None:
        """Load what `shared_parameters` gives, and leave the other layers as they are.

        Raises:
            UsageError: The names, shapes or dtypes are not those of the shared parameters, or the
                model does not take one of the values.
        """
        load_into(self.model, parameters, _shared(self), "the global parameters")

    def export_model(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole model, local layers included, as safetensors.

        Raises:
            StorageError: The file cannot be written, or it exists and `overwrite` is false.
            UsageError: A local layer's state is not all dense tensors.
        """
        state = self.model.state_dict()
        if unfit := [name for name, entry in state.items() if not can_travel(entry)]:
            raise PlanError(f"safetensors cannot hold {unfit[0]!r}; save the model with torch.save")
        write_file(path, pack_tensors(state), overwrite=overwrite)

    def import_model(self, path: PathLike) -> None:
        """Read a safetensors file of the whole model, or of its shared parameters.

        Raises:
            StorageError: The file cannot be read, or is no safetensors file.
            UsageError: Its tensors do not fit the model.
        """
        content = read_file(path)
        with decoding(f"{path} as safetensors", StorageError):
            given = unpack_tensors(content)
        shared = _shared(self)
        expected = shared if len(given) <= len(shared) else self.model.state_dict()
        load_into(self.model, given, expected, f"the tensors in {path}")


def build_plan(kind: type[TrainingPlan], model_args: Mapping[str, Any]) -> TrainingPlan:
    wrong = f"{kind.__name__}.__init__ must take model_args, and pass them to super().__init__"
    try:
        inspect.signature(kind).bind(model_args)
    except TypeError:
        raise PlanError(wrong) from None
    plan = kind(model_args)
    if not hasattr(plan, "model_args") or not hasattr(plan, "model"):
        raise PlanError(wrong)
    return plan


def has_hook(plan: TrainingPlan, name: str) -> bool:
    return getattr(type(plan), name) is not getattr(TrainingPlan, name)


def plan_modules(plan: TrainingPlan) -> set[str]:
    """The modules that define the plan's class, and those between it and `TrainingPlan`."""
    return {kind.__module__ for kind in type(plan).__mro__ if kind not in TrainingPlan.__mro__}


def training_loss(plan: TrainingPlan, batch: Any) -> torch.Tensor:
    loss: torch.Tensor = call_hook(plan, "training_step", batch)
    if loss.numel() != 1 or not loss.requires_grad:
        raise PlanError("training_step must return one loss that still has its gradient")
    return loss


def call_hook(plan: TrainingPlan, name: str, *arguments: Any) -> Any:
    result = getattr(plan, name)(*arguments)
    allowed = _HOOKS[name][1]
    if not isinstance(result, allowed):
        raise PlanError(
            f"{type(plan).__name__}.{name} must return a "
            f"{' or '.join(kind.__name__ for kind in allowed)}, not {type(result).__name__}"
        )
    return result


def tagged(plan: TrainingPlan, tag: str) -> dict[str, torch.Tensor]:
    """The tensors that `plan.local` or `plan.persistent` covers."""
    patterns = getattr(plan, tag)
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Collection) or not all(isinstance(each, str) for each in patterns):
        raise PlanError(f"{type(plan).__name__}.{tag} must be a list of layers' names")
    if not patterns:
        return {}
    state = plan.model.state_dict(keep_vars=True)
    bare = bare_names(plan.model, state)
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in state if _covers(pattern, name) or _covers(pattern, bare[name])]
        # A typing slip would otherwise share a layer that was meant to stay.
        if not matches:
            raise PlanError(f"{type(plan).__name__}.{tag} lists {pattern!r}: no such layer")
        found.update(matches)
    # By identity too, so that a tied weight stays on the node under each of its names.
    tensors = {id(state[name]) for name in found if torch.is_tensor(state[name])}
    return {name: each for name, each in state.items() if name in found or id(each) in tensors}


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def shared_trainable(plan: TrainingPlan) -> dict[str, nn.Parameter]:
    """Under their names in the `state_dict`, and a tied one under its first."""
    shared = _shared(plan)
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in saved_parameters(plan.model).items():
        if parameter.requires_grad and name in shared:
            found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def borrowed_parameters(plan: TrainingPlan) -> dict[str, torch.Tensor]:
    """As `shared_parameters` but, where it can be, in the model's own memory."""
    if has_hook(plan, "shared_parameters"):
        return plan.shared_parameters()
    return on_cpu(_shared(plan))


def shared_roles(plan: TrainingPlan) -> Parameters:
    """Which of the `shared_parameters` are frozen, tied or buffers. It holds no values."""
    if not has_hook(plan, "shared_parameters"):
        return _roles(plan, _shared(plan))
    own = plan.shared_parameters()  # A plan's own version may return a plain dict.
    return own.with_values({}) if isinstance(own, Parameters) else Parameters({})


def first_names(plan: TrainingPlan) -> dict[str, str]:
    """Each name in the `state_dict`, and its tensor's first name: tied weights have several."""
    first: dict[int, str] = {}
    state = plan.model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def _shared(plan: TrainingPlan) -> dict[str, torch.Tensor]:
    kept = tagged(plan, "local").keys() | tagged(plan, "persistent").keys()
    return {name: each for name, each in plan.model.state_dict().items() if name not in kept}


def _roles(plan: TrainingPlan, shared: Tensors) -> Parameters:
    parameters = saved_parameters(plan.model)
    return Parameters(
        {},
        frozen=[name for name in frozen_entries(plan.model) if name in shared],
        buffers=[name for name in shared if name not in parameters],
        tied={n: first for n, first in first_names(plan).items() if n in shared and n != first},
    )


def _check_settings(plan: TrainingPlan) -> None:
    name, directions = type(plan).__name__, plan.higher_is_better
    if plan.output_kind not in (None, *get_args(OutputKind)):
        raise PlanError(f'{name}.output_kind must be "logits" or "probabilities"')
    if not isinstance(directions, Mapping) or not all(
        isinstance(each, bool) for each in directions.values()
    ):
        raise PlanError(f"{name}.higher_is_better must map metrics' names to True or False")


def _check_state(plan: TrainingPlan) -> None:
    try:
        inspect.signature(plan.model.state_dict).bind(keep_vars=True)
    except TypeError:
        raise PlanError("the model's own state_dict must take **options and pass them on") from None
    state = plan.model.state_dict(keep_vars=True)
    for name, entry in state.items():
        if nn.parameter.is_lazy(entry):
            raise PlanError(f"{name!r} has no shape yet; run a dummy batch in init_model")
    unfit = {name for name, entry in state.items() if not can_travel(entry)}
    if unfit and (shared := unfit - tagged(plan, "local").keys()):
        raise PlanError(
            f"the model's state_dict must hold dense tensors only, and {min(shared)!r} is none; "
            "if init_model makes it the same in every round, list it or its layer in local"
        )


def _check_hooks(plan: TrainingPlan) -> None:
    for name, (arguments, _) in _HOOKS.items():
        wanted = f"{type(plan).__name__}.{name}({', '.join(('self', *arguments))})"
        if name in _REQUIRED_HOOKS and not has_hook(plan, name):
            raise PlanError(f"the plan must define {wanted}")
        try:
            inspect.signature(getattr(plan, name)).bind(*arguments)
        except (TypeError, ValueError):
            raise PlanError(f"the hook {name} has a wrong signature; write {wanted}") from None
