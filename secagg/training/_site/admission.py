"""What the node's rules must be told of a training request, and what only this layer can check."""

from collections.abc import Collection

from ..._node.disclosure import MetricsAre, StateIs
from ..._node.round import SecaggRound
from ..._node.task import Task
from ..._values.tree import AUX_PREFIX
from .._failures import PlanError, RefusalError
from .._plans.plan import TrainingPlan, first_names, shared_trainable
from .._plans.state_dicts import frozen_entries
from .._scoring.pooling import needs_sums
from .._scoring.scores import POOLED_AUC
from .._wire.args import DifferentialPrivacy, JointPrivacy
from .._wire.layout import metric_names, upload_like
from .._wire.messages import TRAIN_TAG, TrainingRequest, joint_noise
from .._wire.packing import SMALL, Packing
from .gate import Gate
from .state import is_common


def task_of(request: TrainingRequest, node: str, gate: Gate) -> Task:
    privacy = request.args.privacy if request.train else None
    sends_metrics = gate.disclosure.metrics is not MetricsAre.WITHHELD
    return Task(
        plan=request.plan,
        validation_ratio=request.args.validation_ratio,
        states=_states(request, node, gate),
        sums=_further_sums(request),
        plain_means=[AUX_PREFIX + name for name in upload_like(request).aux],
        metrics=bool(metric_names(request)) and sends_metrics,
        reads_rows=request.train or sends_metrics,
        clips_rows=isinstance(privacy, JointPrivacy),
        sample_rate=privacy.sample_rate if isinstance(privacy, JointPrivacy) else 1.0,
        local_noise=isinstance(privacy, DifferentialPrivacy),
        count_for_study=gate.count_for_study,
    )


def check_sum(request: TrainingRequest, joined: SecaggRound | None) -> None:
    """Refuse unless the core's round is the one that the request describes."""
    noise, mode = None if joined is None else joined.noise, request.packing.mode
    joint = joint_noise(request)
    if joint is not None:
        agrees = mode == "joint" and noise == joint and not request.aux
    elif noise is not None:
        is_alone = request.args.privacy is None and not request.aux
        agrees = mode == "noised" and noise.max_rows is None and request.train and is_alone
    else:
        agrees = mode in ("exact", "sized")
    if not agrees:
        raise RefusalError("the sum's noise is not the one that the request describes")
    # A seeded round repeats its update exactly, and two cohorts' sums would then give it away.
    if joined and (joined.round != request.round or (request.train and joined.tag != TRAIN_TAG)):
        raise RefusalError(
            f"the sum must have the request's round and, to train, the tag {TRAIN_TAG!r}"
        )


def check_packing(request: TrainingRequest, plan: TrainingPlan) -> None:
    """Refuse what the request says of the model, where the plan says otherwise."""
    packing, firsts = request.packing, first_names(plan)
    for name, first in packing.tied.items():
        if firsts[name] != firsts[first]:
            raise PlanError(f"the request ties {name!r} to {first!r}, and the model does not")
    if packing.mode == "joint":
        sent = request.parameters.keys() - packing.tied.keys() - set(packing.fixed)
        if odd := sent ^ shared_trainable(plan).keys():
            raise PlanError(
                f"the request and the plan differ on whether {min(odd)!r} is trained; send "
                "plan.shared_parameters(), or a result's parameters, as they are"
            )


def frozen_names(plan: TrainingPlan) -> list[str]:
    """Of the tensors that may be bundled."""
    state = plan.model.state_dict()
    return [name for name in frozen_entries(plan.model) if state[name].numel() <= SMALL]


def check_bundled(packing: Packing, frozen: Collection[str], gate: Gate) -> None:
    """A bundle has a size, which would tell too much about a small tensor that is trained."""
    if gate.rules is not None and (trained := set(packing.bundled).difference(frozen)):
        raise RefusalError(
            f"the request takes {min(trained)!r} for frozen, and the plan does not; send "
            "plan.shared_parameters(), or a result's parameters, as they are"
        )


def _further_sums(request: TrainingRequest) -> list[str]:
    """What the upload holds beyond the mean and the usual metrics. Rules must name each."""
    sums = []
    if request.aux and request.train:
        sums.append("scaffold")
    # Its histograms show each held-out row's score and label.
    if any(map(needs_sums, request.args.metrics)):
        sums.append(POOLED_AUC)
    return sums


def _states(request: TrainingRequest, node: str, gate: Gate) -> dict[str, str | None]:
    """The state that each node of the roster is to go on from."""
    own, is_shared = request.states.get(node), gate.disclosure.state is not StateIs.ANY
    if (request.states or is_shared) and request.state_id != own:
        raise RefusalError(
            "the request's digest does not name the state that the node is to continue; pass the "
            "last result's state_ids or, if that round ran without rules, none"
        )
    if is_shared and own is not None and not is_common(own):
        raise RefusalError("that state was made without rules; start afresh, with no state_ids")
    # A node without rules has an id of its own, and no node with rules would go on from one.
    states = {name: each if is_common(each) else own for name, each in request.states.items()}
    return {each.name: states.get(each.name) for each in gate.responder().node.session.nodes}
