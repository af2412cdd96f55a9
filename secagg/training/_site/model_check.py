"""A study's site checks that a new model is the mean of a training round.

The sum's tags prove the round's tensors. The server also says how those were packed, and the site
compares that with what its own plan gives. It builds a plan only for a request that it has
admitted, and admits one only with its model. So the check has two steps, both before any row is
read. The sites of the round have compared its packing in the same way, before they trained.
"""

from typing import NamedTuple

from ..._base.checks import quoted
from ..._base.errors import PeerError
from ..._node.node import Node
from ..._parties.checked_mean import CheckedMean, checked_mean, report_other_tensors
from ..._parties.held_model import HeldModel
from ..._parties.steps import LacksModelError
from ..._torch.tensors import Parameters, Tensors, views_of
from ..._values.base import Snapshot
from ..._values.coding import Form
from ..._values.patch import Patch
from .._failures import OneRefusalError, RefusalError
from .._plans.plan import TrainingPlan, shared_roles
from .._wire.layout import uploaded_model
from .._wire.messages import TRAIN_TAG, TrainingRequest
from .._wire.origin import SumOrigin
from .._wire.packing import Packing


class _Checked(NamedTuple):
    mean: CheckedMean
    start: Snapshot
    packing: Packing


class ModelCheck:
    """For one request, in a session whose sums have tags. Call `receive`, and then `finish`."""

    def __init__(self, held: HeldModel, node: Node) -> None:
        self._held, self._node = held, node
        self._checked: _Checked | None = None

    def receive(self, digest: bytes, request: TrainingRequest) -> Snapshot:
        """As `HeldModel.receive`, but it refuses a patch that is not the sum that it claims."""
        if request.origin is None:
            return self._held.receive(digest, request.patch)
        if self._held.holds(digest):  # The message is a repeat, or a round is tried again.
            return self._held.load(digest)
        try:
            model = self._from_sum(Patch(request.patch), request.origin)
        except LacksModelError:
            raise
        except PeerError as error:  # As a failure, it would only be sent the whole model.
            raise OneRefusalError(str(error)) from error
        if model.digest != digest:
            raise OneRefusalError("the server's model is not the sum that its patch holds")
        return model

    def finish(self, model: Snapshot, request: TrainingRequest, plan: TrainingPlan) -> None:
        """Compare the packings with the plan's, and tell the operator what has been checked."""
        roles = shared_roles(plan)
        if uploaded := uploaded_model(request):
            _check_packing(request.packing, uploaded, roles)
        if request.aux:
            report_other_tensors(self._node, "aux vars, such as SCAFFOLD's control variates")
        if self._checked is None:
            self._held.report(model, self._node)
        else:
            _check_packing(self._checked.packing, views_of(self._checked.start), roles)
            self._held.report(model, self._node, self._checked.mean)

    def _from_sum(self, patch: Patch, origin: SumOrigin) -> Snapshot:
        start = self._held.load(bytes.fromhex(origin.model_digest))
        mean = checked_mean(patch, origin.base(patch, start), self._node)
        result = mean.result
        # A later sum depends on what the server sends with it. And changes without a base are a
        # sum of gradients, under joint DP-SGD.
        has_changes = any(each.coding.form is Form.CHANGE for each in patch.listed.values())
        if result.tag != TRAIN_TAG or (has_changes and not patch.base_digest):
            raise PeerError("the patch is a true sum, but not that of the trained models")
        if result.skipped:
            raise PeerError(f"the patch leaves out the second sum of {quoted(result.skipped, 3)}")
        self._checked = _Checked(mean, start, origin.packing)
        return origin.model(mean.model, start)


def _check_packing(packing: Packing, model: Tensors, roles: Parameters) -> None:
    if packing != Packing.agreed(roles.with_values(model), packing.mode):
        raise RefusalError(
            "the server and this site's plan differ on which tensors are frozen, tied or buffers, "
            "so no mean can be checked; give both the same plan"
        )
