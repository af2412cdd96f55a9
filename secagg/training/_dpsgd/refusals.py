"""What DP-SGD refuses from the plan alone. No row is read, so a refusal tells nothing of one."""

import logging

from torch import nn
from torch.optim import Optimizer

from ..._base.checks import quoted
from .._failures import PlanError
from .._fitting.optimizer import checked_optimizer, checked_scheduler, needs_closure
from .._plans.modes import mixing_batch_norms, staying_in_eval
from .._plans.plan import TrainingPlan, tagged
from .._plans.state_dicts import check_training_is_named
from .._wire.args import JointPrivacy, Privacy
from .snapshot import PlanSnapshot

log = logging.getLogger("secagg.training")


def check_private_model(plan: TrainingPlan, privacy: Privacy) -> None:
    """Refuse what the model and the optimizer rule out. The plan is left as it was.

    Raises:
        PlanError: A layer or the optimizer would learn from the rows without noise, nothing is
            left to train, the schedule cannot run, or joint DP-SGD is asked of a plan that keeps
            layers on the node.
    """
    _check_layers(plan.model)
    if isinstance(privacy, JointPrivacy):
        check_training_is_named(plan.model, "joint DP-SGD")
        own = {**tagged(plan, "local"), **tagged(plan, "persistent")}
        if own:
            raise PlanError(
                f"joint DP-SGD trains one model for all nodes, and {quoted(own, 3)} would stay on "
                "each; leave out the plan's local and persistent, or use DifferentialPrivacy"
            )
    snapshot = PlanSnapshot(plan)
    try:
        checked_scheduler(plan, private_optimizer(plan), updates=1)
    except PlanError:
        raise
    except Exception:
        # They may need the count of rows, which is not known yet.
        log.debug("the optimizer or its schedule cannot be built yet", exc_info=True)
    finally:
        snapshot.restore()


def _check_layers(model: nn.Module) -> None:
    if mixing := mixing_batch_norms(model):
        raise PlanError(
            f"the BatchNorm at {quoted(mixing, 3)} mixes the rows of a batch, which differential "
            "privacy cannot cover; use GroupNorm or LayerNorm, or have init_model put it in eval "
            "mode"
        )
    staying = staying_in_eval(model)
    for name, layer in model.named_modules():
        if setting := _setting_that_learns(layer, is_training=layer not in staying):
            raise PlanError(
                f"with {setting}, the layer {name!r} learns from its inputs in a way that "
                f"would get no noise; differential privacy needs it without {setting}"
            )


def _setting_that_learns(layer: nn.Module, *, is_training: bool) -> str | None:
    """Only torch's own layers are known. Another's setting of the same name may mean anything."""
    module = type(layer).__module__
    if module.startswith("torch.nn"):
        if is_training and getattr(layer, "track_running_stats", None):
            return "track_running_stats"
        if getattr(layer, "max_norm", None):
            return "max_norm"
    if module.startswith("torch.ao") and getattr(layer, "observer_enabled", None):
        observer = getattr(layer, "activation_post_process", None)
        if hasattr(observer, "min_val"):  # Those with a fixed range have none.
            return "observer_enabled"
    return None


def private_optimizer(plan: TrainingPlan) -> Optimizer:
    """Build the optimizer, and freeze the parameters that it leaves out.

    Raises:
        PlanError: It reads the loss, or has other parameters than the model's real ones.
    """
    optimizer = checked_optimizer(plan)
    if needs_closure(optimizer):
        raise PlanError(
            f"{type(optimizer).__name__} reads the loss, which gets no noise; under differential "
            "privacy use an optimizer that needs gradients only, such as SGD or Adam"
        )
    inside = {id(each) for each in plan.model.parameters()}
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not stepped <= inside:
        raise PlanError(
            "differential privacy covers the model's parameters, and the optimizer has others; "
            "make them part of the model"
        )
    if not any(each.requires_grad for each in plan.model.parameters()):
        raise PlanError("the model has no parameter left to train")
    for name, each in plan.model.named_parameters():
        if each.requires_grad and each.is_complex():
            raise PlanError(f"differential privacy needs real parameters, and {name!r} is complex")
    return optimizer
