"""The site's side in NVFlare. No part takes arguments, since a job's come from the server."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel

from ..._base.errors import PeerError, UsageError
from ..._codec.parcel import Parcel, field, json_field
from ..._node.site_folder import SiteFolder
from ..._parties.abandoned import unless_abandoned
from ..._parties.site_steps import Arrival, JoinedRound, must_sort_keys, refusal_for, reply_to
from ..._parties.steps import HANDSHAKE, SILENT, NoReply, end_parcel, version_of
from ..._values.base import Base
from ._private_log import private_log
from ._site_mail import cleared, is_cleared, is_task_gone, serve, take_parcel
from ._tasks import (
    EXPLAIN,
    OUTLINE,
    STEP_TASK,
    libraries_of,
    own_folder,
    params_of,
    put_model,
    shown_by,
    sort_keys,
)

# Private properties of the context. The first lasts for one task. It also lets the input filter run
# twice, as it does when both the site's privacy.json and the job name it.
_JOINED = "secagg.joined"  # the round and whether it sums weights
_REFUSAL = "secagg.refusal"  # why our filters stopped the last task; SILENT if they did not
_TICKETS = "secagg.tickets"  # the field of that name, from each of this job's handshakes

_MODEL_KINDS = (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF, DataKind.FL_MODEL)


class SecaggInputFilter(Filter):  # type: ignore[misc]
    """Checks a task against the site's policy before training, and refuses a plain one."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if task_name == STEP_TASK or fl_ctx.get_prop(_JOINED):
            return shareable
        try:
            site = _site(fl_ctx)
            received = take_parcel(shareable, fl_ctx)
            if received is None:
                site.check_plain(task_name)
            else:
                _join(site, received, task_name, shareable, fl_ctx)
        except Exception as error:
            refusal = refusal_for(error)
            _note_refusal(refusal, fl_ctx)
            raise PeerError(refusal.reason) from None
        return shareable


class SecaggOutputFilter(Filter):  # type: ignore[misc]
    """Replaces a result with a masked upload, and lets no other result leave."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        if is_cleared(shareable, fl_ctx):
            return shareable
        if fl_ctx.get_prop(_JOINED) is None:
            return _plain(shareable, fl_ctx)
        joined, sums_weights = fl_ctx.get_prop(_JOINED)
        kind = DataKind.WEIGHTS if sums_weights else _kind_of(shareable)
        reply = joined  # A repeated task gets the first reply, whatever the script has made of it.
        if isinstance(joined, JoinedRound):
            with private_log(_site(fl_ctx)):
                try:
                    reply = _protected(joined, shareable)
                except Exception as error:
                    reply = joined.fail(error)
        if isinstance(reply, NoReply):
            _note_refusal(reply, fl_ctx)
            raise UsageError(
                "the result could not be protected; the cause is in last-failure.txt, in the "
                "site's state folder"
            )
        return cleared(reply, fl_ctx, kind)


class SecaggExecutor(Executor):  # type: ignore[misc]
    """Takes the steps that need no training. Register it for the task "secagg"."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        def answer(received: Parcel) -> Parcel | NoReply:
            refusal: NoReply = fl_ctx.get_prop(_REFUSAL, SILENT)
            _note_refusal(SILENT, fl_ctx)
            if received["step"] == EXPLAIN:
                return refusal
            reply = reply_to(_site(fl_ctx), received)
            if received["step"] == HANDSHAKE:
                tickets = {*fl_ctx.get_prop(_TICKETS, ()), field(received, "tickets")}
                fl_ctx.set_prop(_TICKETS, tickets, private=True, sticky=True)
            return reply

        return serve(shareable, fl_ctx, answer)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Erase the job's keys when it ends. An aborted job can send no task that says so."""
        if event_type == EventType.END_RUN:
            for tickets in fl_ctx.get_prop(_TICKETS, ()):
                reply_to(_site(fl_ctx), end_parcel(tickets))


def config_path(fl_ctx: FLContext) -> Path:
    # By name, because the simulator gives every site a copy of one local folder.
    return own_folder(fl_ctx) / f"{fl_ctx.get_identity_name()}.json"


def _site(fl_ctx: FLContext) -> SiteFolder:
    return SiteFolder.load(config_path(fl_ctx))


def _join(
    site: SiteFolder, received: Parcel, task_name: str, shareable: Shareable, fl_ctx: FLContext
) -> None:
    arrival, outline = Arrival(site, received), from_shareable(shareable).meta.pop(OUTLINE, {})
    if arrival.has_patch:
        libraries = json_field(received, "libraries", dict)
        put_model(shareable, outline, libraries, arrival.patched_model())
    elif version_of(received) >= 3:  # The script then gets the same, whichever way it came.
        params = params_of(shareable)
        put_model(shareable, params, libraries_of(params), Base(params))
    elif must_sort_keys(site, received):
        sort_keys(shareable)
    with unless_abandoned(partial(is_task_gone, fl_ctx)):
        joined = arrival.join(shown_by(task_name, shareable), params_of(shareable))
    fl_ctx.set_prop(_JOINED, (joined, arrival.sums_weights), private=True, sticky=False)
    _note_refusal(SILENT, fl_ctx)


def _note_refusal(reason: NoReply, fl_ctx: FLContext) -> None:
    fl_ctx.set_prop(_REFUSAL, reason, private=True, sticky=True)


def _kind_of(result: Shareable) -> Any:
    """Whether the script has sent differences. Anything else goes as weights."""
    try:
        is_change = from_shareable(result).data_kind == DataKind.WEIGHT_DIFF
    except ValueError:  # It holds no model.
        is_change = False
    return DataKind.WEIGHT_DIFF if is_change else DataKind.WEIGHTS


def _protected(joined: JoinedRound, shareable: Shareable) -> Parcel | NoReply:
    if (code := shareable.get_return_code()) != ReturnCode.OK:
        raise UsageError(f"the script ended with {code}; NVFlare's log on this site says why")
    result = from_shareable(shareable)
    if result.data_kind not in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF):
        raise UsageError("the script must send the model's params")
    weight = result.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
    return joined.protect(
        result.data,
        1 if weight is None else weight,
        result.get_meta_prop(MetaKey.INITIAL_METRICS) or {},
        is_change=result.data_kind == DataKind.WEIGHT_DIFF,
    )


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
