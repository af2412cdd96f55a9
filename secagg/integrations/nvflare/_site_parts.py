"""The site's side in NVFlare. No part takes arguments, since a job's come from the server."""

import traceback

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from ..._base.errors import PeerError, UsageError
from .._envelope import KEY, checked, field
from .._site import SEE_SITE_LOG, JoinedRound, Site, reason_for_server
from ._tasks import EXPLAIN, STEP_TASK, own_folder, task_of

# Private properties of the context. The first two last for one task. They also let a filter run
# twice, as it does when both the site's privacy.json and the job name it.
_JOINED = "secagg.joined"
_CLEARED = "secagg.cleared"  # the one reply that may leave
_REFUSAL = "secagg.refusal"


class SecaggInputFilter(Filter):  # type: ignore[misc]
    """Checks a task against the site's policy before training, and refuses a plain one."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if task_name == STEP_TASK or fl_ctx.get_prop(_JOINED):
            return shareable
        try:
            site = _site(fl_ctx)
            received = _take_envelope(shareable)
            if received is None:
                site.check_plain(task_name)
            else:
                joined = site.join(checked(received), task_of(task_name, shareable))
                fl_ctx.set_prop(_JOINED, joined, private=True, sticky=False)
                fl_ctx.set_prop(_REFUSAL, SEE_SITE_LOG, private=True, sticky=True)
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
        if shareable.get_return_code() != ReturnCode.OK:
            return make_reply(shareable.get_return_code())  # without whatever else it holds
        joined: JoinedRound | None = fl_ctx.get_prop(_JOINED)
        if joined is None:
            _site(fl_ctx).check_plain(fl_ctx.get_prop(FLContextKey.TASK_NAME))
            return shareable
        try:
            result = from_shareable(shareable)
            if result.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
                raise UsageError("the script must send the model's params")
            weight = result.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND, 1)
            metrics = result.get_meta_prop(MetaKey.INITIAL_METRICS) or {}
            upload = joined.protect(result.data, weight, metrics)
        except Exception:
            # NVFlare streams its error log to the server, unless the site has turned that off.
            path = _site(fl_ctx).keep_private(traceback.format_exc())
            raise UsageError(f"the result could not be protected; the cause is in {path}") from None
        return _cleared(upload, result.data_kind, fl_ctx)


class SecaggExecutor(Executor):  # type: ignore[misc]
    """Takes the steps that need no training. Register it for the task "secagg"."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        try:
            received = checked(_take_envelope(shareable))
            if field(received, "step") == EXPLAIN:
                reply = fl_ctx.get_prop(_REFUSAL, SEE_SITE_LOG)
            else:
                reply = _site(fl_ctx).reply(received)
        except Exception as error:
            reply = reason_for_server(error)
        return _cleared(reply, DataKind.WEIGHTS, fl_ctx)


def _site(fl_ctx: FLContext) -> Site:
    # By name, because the simulator gives every site a copy of one local folder.
    return Site(own_folder(fl_ctx) / f"{fl_ctx.get_identity_name()}.json")


def _take_envelope(shareable: Shareable) -> object:
    try:
        return from_shareable(shareable).meta.pop(KEY, None)
    except ValueError:  # not a model, as with submit_model
        return None


def _cleared(reply: object, data_kind: str, fl_ctx: FLContext) -> Shareable:
    shareable = DXO(data_kind, data={KEY: reply}).to_shareable()
    fl_ctx.set_prop(_CLEARED, shareable, private=True, sticky=False)
    return shareable
