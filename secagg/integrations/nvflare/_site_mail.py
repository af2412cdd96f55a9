"""Parcels into and out of a site's tasks, for the filters and for both executors."""

from collections.abc import Callable
from functools import partial

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_constant import FLContextKey, ReservedKey, ReservedTopic, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable

from ..._base.errors import PeerError
from ..._codec.parcel import Parcel, checked, field, parcel
from ..._parties.abandoned import unless_abandoned
from ..._parties.site_steps import refusal_for
from ..._parties.steps import KEY, NoReply
from . import _pieces as pieces

# Private properties of the context. The first two last for one task.
_CLEARED = "secagg.cleared"  # the one reply that may leave
_SERVER_ROOM = "secagg.server_room"
_INCOMING = "secagg.incoming"  # the pieces that the server has put, by offset
_OUTGOING = "secagg.outgoing"  # the field that was cut from the last reply


def take_parcel(shareable: Shareable, fl_ctx: FLContext) -> Parcel | None:
    """Remove the task's parcel, if it has one, and return the whole of it."""
    try:
        content = from_shareable(shareable).meta.pop(KEY, None)
    except ValueError:  # not a model, as with submit_model
        return None
    if content is None:
        return None
    received = checked(content)
    fl_ctx.set_prop(_SERVER_ROOM, pieces.room_told(received), private=True, sticky=False)
    if field(received, "step") in (pieces.PUT, pieces.GET):
        return received
    data = b""
    if pieces.is_cut(received):
        data = b"".join(fl_ctx.get_prop(_INCOMING, {}).values())
        received = pieces.rejoined(received, data)
    # The pieces stay until the next task, in case NVFlare sends this one again.
    _keep(fl_ctx, _INCOMING, {0: data})
    _keep(fl_ctx, _OUTGOING, b"")
    return received


def cleared(
    reply: Parcel | NoReply, fl_ctx: FLContext, data_kind: str = DataKind.WEIGHTS
) -> Shareable:
    """Return a parcel or a reason as the task's result, which the output filter then lets out."""
    content: Parcel | str
    if isinstance(reply, NoReply):
        content = reply.to_text()
    elif reply["step"] == pieces.GET or pieces.fits(reply, fl_ctx.get_prop(_SERVER_ROOM)):
        content = reply  # A piece fills the room by itself, and must not be cut again.
    else:
        content, data = pieces.cut(reply)
        _keep(fl_ctx, _OUTGOING, data)
    shareable = DXO(data_kind, data={KEY: content}).to_shareable()
    fl_ctx.set_prop(_CLEARED, shareable, private=True, sticky=False)
    return shareable


def is_cleared(shareable: Shareable, fl_ctx: FLContext) -> bool:
    return shareable is fl_ctx.get_prop(_CLEARED)


def serve(
    shareable: Shareable, fl_ctx: FLContext, answer: Callable[[Parcel], Parcel | NoReply]
) -> Shareable:
    """Run an executor's task. `answer` gets any parcel but those that move a piece."""
    reply: Parcel | NoReply
    try:
        received = checked(take_parcel(shareable, fl_ctx))
        if received["step"] == pieces.PUT:
            reply = _take_piece(received, fl_ctx)
        elif received["step"] == pieces.GET:
            reply = _give_piece(received, fl_ctx)
        else:
            with unless_abandoned(partial(is_task_gone, fl_ctx)):
                reply = answer(received)
    except Exception as error:
        reply = refusal_for(error)
    return cleared(reply if isinstance(reply, NoReply) else pieces.with_room(reply), fl_ctx)


def is_task_gone(fl_ctx: FLContext) -> bool:
    """Ask whether the server has given the task up, as NVFlare does before it sends a result.

    Without a clear answer, the task counts as standing.
    """
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    if runner is None:
        return False
    request = Shareable()
    request.set_header(ReservedKey.TASK_ID, fl_ctx.get_prop(FLContextKey.TASK_ID))
    replies = fl_ctx.get_engine().send_aux_request(
        targets=[runner.parent_target],
        topic=ReservedTopic.TASK_CHECK,
        request=request,
        timeout=runner.task_check_timeout,
        fl_ctx=fl_ctx,
        optional=True,
    )
    reply = (replies or {}).get(runner.parent_target)
    return isinstance(reply, Shareable) and reply.get_return_code() == ReturnCode.TASK_UNKNOWN


def _take_piece(received: Parcel, fl_ctx: FLContext) -> Parcel:
    offset = pieces.number(received, "offset")
    earlier = fl_ctx.get_prop(_INCOMING, {}) if offset else {}
    _keep(fl_ctx, _INCOMING, {**earlier, offset: field(received, "piece")})
    return parcel(pieces.PUT)


def _give_piece(received: Parcel, fl_ctx: FLContext) -> Parcel:
    offset, room = pieces.number(received, "offset"), pieces.number(received, "room")
    piece = fl_ctx.get_prop(_OUTGOING, b"")[offset : offset + room]
    if not piece:
        raise PeerError("the site no longer holds the rest of its reply")
    return parcel(pieces.GET, piece=piece)


def _keep(fl_ctx: FLContext, name: str, value: object) -> None:
    fl_ctx.set_prop(name, value, private=True, sticky=True)
