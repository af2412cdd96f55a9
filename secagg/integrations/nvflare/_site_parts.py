"""The site's side in NVFlare. No part takes arguments, since a job's come from the server."""

import traceback
from collections.abc import Mapping
from pathlib import Path

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel

from ..._base.errors import PeerError, UsageError
from ..._codec.parcel import checked, field
from ..._node.guard import FAILED
from ..._node.site import Site
from .._site import JoinedRound, join, reason_for_server, reply_to
from .._steps import KEY
from ._tasks import EXPLAIN, STEP_TASK, own_folder, task_of

# Private properties of the context. The first two last for one task. They also let a filter run
# twice, as it does when both the site's privacy.json and the job name it.
_JOINED = "secagg.joined"
_CLEARED = "secagg.cleared"  # the one reply that may leave
_REFUSAL = "secagg.refusal"

_MODEL_KINDS = (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF, DataKind.FL_MODEL)


class SecaggInputFilter(Filter):  # type: ignore[misc]
    """Checks a task against the site's policy before training, and refuses a plain one."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if task_name == STEP_TASK or fl_ctx.get_prop(_JOINED):
            return shareable
        try:
            site = _site(fl_ctx)
            received = take_parcel(shareable)
            if received is None:
                site.check_plain(task_name)
            else:
                task = task_of(task_name, shareable)
                joined = join(site, checked(received), task, task["params"])
                fl_ctx.set_prop(_JOINED, joined, private=True, sticky=False)
                fl_ctx.set_prop(_REFUSAL, FAILED, private=True, sticky=True)
        except Exception as error:
            reason = reason_for_server(error)
            fl_ctx.set_prop(_REFUSAL, reason, private=True, sticky=True)
            raise PeerError(reason) from None
        return shareable


class SecaggOutputFilter(Filter):  # type: ignore[misc]
    """Replaces a result with a masked upload, and lets no other result leave."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        if shareable is fl_ctx.get_prop(_CLEARED):
            return shareable
        joined: JoinedRound | None = fl_ctx.get_prop(_JOINED)
        if joined is None:
            return _plain(shareable, fl_ctx)
        try:
            return _protected(joined, shareable, fl_ctx)
        except Exception:
            # NVFlare streams its error log to the server, unless the site has turned that off.
            path = _site(fl_ctx).keep_private(traceback.format_exc())
        if upload := joined.fail():
            return cleared(upload, fl_ctx)
        raise UsageError(f"the result could not be protected; the cause is in {path}")


class SecaggExecutor(Executor):  # type: ignore[misc]
    """Takes the steps that need no training. Register it for the task "secagg"."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        try:
            received = checked(take_parcel(shareable))
            if field(received, "step") == EXPLAIN:
                reply = fl_ctx.get_prop(_REFUSAL, FAILED)
            else:
                reply = reply_to(_site(fl_ctx), received)
        except Exception as error:
            reply = reason_for_server(error)
        return cleared(reply, fl_ctx)


def config_path(fl_ctx: FLContext) -> Path:
    # By name, because the simulator gives every site a copy of one local folder.
    return own_folder(fl_ctx) / f"{fl_ctx.get_identity_name()}.json"


def take_parcel(shareable: Shareable) -> object:
    try:
        return from_shareable(shareable).meta.pop(KEY, None)
    except ValueError:  # not a model, as with submit_model
        return None


def cleared(reply: object, fl_ctx: FLContext, data_kind: str = DataKind.WEIGHTS) -> Shareable:
    """Return a parcel or a reason as the task's result, which the output filter then lets out."""
    shareable = DXO(data_kind, data={KEY: reply}).to_shareable()
    fl_ctx.set_prop(_CLEARED, shareable, private=True, sticky=False)
    return shareable


def _site(fl_ctx: FLContext) -> Site:
    return Site.load(config_path(fl_ctx))


def _protected(joined: JoinedRound, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
    if (code := shareable.get_return_code()) != ReturnCode.OK:
        raise UsageError(f"the script ended with {code}; NVFlare's log on this site says why")
    result = from_shareable(shareable)
    if result.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
        raise UsageError("the script must send the model's params")
    weight = result.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
    upload = joined.protect(
        result.data,
        1 if weight is None else weight,
        result.get_meta_prop(MetaKey.INITIAL_METRICS) or {},
        is_change=result.data_kind == DataKind.WEIGHT_DIFF,
    )
    return cleared(upload, fl_ctx, DataKind.WEIGHTS if joined.has_base else result.data_kind)


def _plain(shareable: Shareable, fl_ctx: FLContext) -> Shareable:
    if shareable.get_return_code() != ReturnCode.OK:
        return make_reply(shareable.get_return_code())  # without whatever else it holds
    task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
    _site(fl_ctx).check_plain(task_name)
    # The job names the tasks, so it could run the training script under an allowed name.
    if _holds_a_model(shareable):
        raise PeerError(
            f"allow_plain lets {task_name!r} out, but never with a model's weights, which this "
            "reply holds"
        )
    return shareable


def _holds_a_model(part: object) -> bool:
    if isinstance(part, FLModel):
        return bool(part.params or part.optimizer_params)
    if isinstance(part, DXO):
        return _holds_a_model(part.to_dict())
    if isinstance(part, Mapping):
        kind = part.get("kind")  # a DXO, as it travels
        return (isinstance(kind, str) and kind in _MODEL_KINDS) or _holds_a_model([*part.values()])
    return isinstance(part, list | tuple) and any(map(_holds_a_model, part))
