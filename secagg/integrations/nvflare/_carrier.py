"""Parcels to the sites and back, through NVFlare's task queue."""

import copy
import math
import queue
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.model_controller import ModelController

from ..._base.errors import PeerError, UsageError
from ..._codec.parcel import Parcel, field, parcel
from ..._parties.steps import END_SECONDS, GONE, KEY, SILENT, NoReply, opened, printable
from . import _pieces as pieces
from ._tasks import STEP_TASK


class AbortedError(UsageError):
    """The job is ending. NVFlare has logged why, so a workflow just returns."""


class SharedTask(NamedTuple):
    """What some sites are all sent."""

    sites: list[str]
    model: FLModel
    parcel: Parcel


class Reply(NamedTuple):
    site: str
    content: Parcel | NoReply
    kind: ParamsType | None = None  # whether an upload stands for weights or for differences


def returned(code: str) -> NoReply:
    return NoReply(f"NVFlare returned {printable(str(code))}; that site's NVFlare log says why")


class Carrier:
    """Each site that is sent a task gives exactly one `Reply`: its parcel, or why there is none.

    Timeouts are in seconds, and 0 means none.
    """

    def __init__(self, controller: ModelController) -> None:
        self._controller = controller
        self._rooms: dict[str, int] = {}
        self._arrivals: queue.SimpleQueue[Reply] = queue.SimpleQueue()

    def connected(self) -> list[str]:
        """NVFlare's list of clients is fixed when the job starts, and keeps the dead ones."""
        names = [client.name for client in self._controller.engine.get_clients()]
        return [name for name in names if not self.is_dead(name)]

    def is_dead(self, site: str) -> bool:
        return bool(self._controller.get_client_disconnect_time(site))

    def room_at(self, site: str) -> int | None:
        """The most bytes that the site takes in one message, if it has said so."""
        return self._rooms.get(site)

    def exchange(
        self, parcels: Mapping[str, Parcel], timeout: float
    ) -> Iterator[tuple[str, Parcel | NoReply]]:
        """Take a step that the sites' executor serves."""
        tasks = [_step(site, sent) for site, sent in parcels.items()]
        for reply in self.send(STEP_TASK, tasks, timeout):
            yield reply.site, reply.content

    def last_exchange(
        self, parcels: Mapping[str, Parcel], timeout: float
    ) -> Iterator[tuple[str, Parcel | NoReply]]:
        """As `exchange`, at the end of a run, which a silent site must not hold up for long."""
        if self._controller.get_num_standing_tasks():  # An error has cut their round short.
            self._controller.cancel_all_tasks()
        return self.exchange(parcels, min(timeout or END_SECONDS, END_SECONDS))

    def send(self, name: str, tasks: list[SharedTask], timeout: float) -> Iterator[Reply]:
        """Yield each reply as it comes, so that uploads need not pile up in memory."""
        ready = []
        for task in tasks:
            fitting = [site for site in task.sites if pieces.fits(task.parcel, self.room_at(site))]
            ready.append(task._replace(sites=fitting))
            for site in task.sites:
                if site in fitting:
                    continue
                try:
                    ready.append(
                        SharedTask([site], task.model, self._put(site, task.parcel, timeout))
                    )
                except PeerError as error:
                    yield Reply(site, NoReply(str(error)))
        large = []
        for reply in self._run(name, ready, timeout):
            if not isinstance(reply.content, NoReply) and pieces.is_cut(reply.content):
                large.append((reply.site, reply.content, reply.kind))
            else:
                yield reply
        for site, rest, kind in large:
            try:
                yield Reply(site, self._get(site, rest, timeout), kind)
            except PeerError as error:
                yield Reply(site, NoReply(f"its reply came only in part: {error}"))

    def note_error(self, site: str, code: str) -> None:
        """From NVFlare's thread: the site has answered the open task with an error."""
        self._arrivals.put(Reply(site, returned(code)))

    def _put(self, site: str, whole: Parcel, timeout: float) -> Parcel:
        """Hand the site the parcel's largest field, and return the rest."""
        rest, data = pieces.cut(whole)
        room, started = self._rooms[site], time.monotonic()
        for offset in range(0, len(data), room):
            piece = parcel(pieces.PUT, offset=b"%d" % offset, piece=data[offset : offset + room])
            self._move_piece(site, piece, started, timeout)
        return rest

    def _get(self, site: str, rest: Parcel, timeout: float) -> Parcel:
        """Fetch the field that a site's reply lacks, and return the whole."""
        parts, started = [], time.monotonic()
        for offset in range(0, pieces.cut_size(rest), pieces.own_room()):
            ask = parcel(pieces.GET, offset=b"%d" % offset)
            parts.append(field(self._move_piece(site, ask, started, timeout), "piece"))
        return pieces.rejoined(rest, b"".join(parts))

    def _move_piece(self, site: str, sent: Parcel, started: float, timeout: float) -> Parcel:
        """No piece starts after the timeout, or one site could hold the job up for ever."""
        if timeout and time.monotonic() - started > timeout:
            raise PeerError(
                "a message over NVFlare's streaming_max_blob_size went in pieces, which took too "
                "long; raise that limit, or the timeout"
            )
        (reply,) = self._run(STEP_TASK, [_step(site, sent)], timeout)
        return opened(reply.content)

    def _run(self, name: str, tasks: list[SharedTask], timeout: float) -> Iterator[Reply]:
        self._check_abort()
        arrivals = self._arrivals = queue.SimpleQueue()
        for task in tasks:
            self._schedule(name, task, timeout, arrivals)
        waiting = [site for task in tasks for site in task.sites]
        # NVFlare itself ends a task at its timeout, or when it waits only for dead sites.
        while waiting and (self._controller.get_num_standing_tasks() or not arrivals.empty()):
            self._check_abort()
            try:
                reply = arrivals.get(timeout=0.1)
            except queue.Empty:
                continue
            if reply.site in waiting:
                waiting.remove(reply.site)
                yield reply
        self._check_abort()
        for site in waiting:
            yield Reply(site, GONE if self.is_dead(site) else SILENT)

    def _schedule(
        self, name: str, task: SharedTask, timeout: float, arrivals: queue.SimpleQueue[Reply]
    ) -> None:
        alive = [site for site in task.sites if not self.is_dead(site)]
        if not alive:  # NVFlare would take no targets to mean all.
            return
        # A filter may change a task in place, so each gets dicts of its own.
        model = copy.copy(task.model)
        model.params = dict(model.params)
        model.meta = {**model.meta, KEY: pieces.with_room(task.parcel)}
        ModelController.send_model(
            self._controller,
            name,
            model,
            alive,
            timeout=math.ceil(timeout),  # NVFlare takes only whole seconds.
            callback=lambda result: arrivals.put(self._read(result)),
        )

    def _read(self, result: FLModel) -> Reply:
        site, content = result.meta["client_name"], (result.params or {}).get(KEY)
        if isinstance(content, str):
            return Reply(site, NoReply.from_text(content))
        try:
            received = opened(content)
            if (room := pieces.room_told(received)) is not None:
                self._rooms[site] = room
        except PeerError as error:
            return Reply(site, NoReply(str(error)))
        return Reply(site, received, result.params_type)

    def _check_abort(self) -> None:
        if self._controller.abort_signal.triggered:
            raise AbortedError("the job was aborted in the middle of a round")


class CarryingController(ModelController):  # type: ignore[misc]
    """A workflow with a `Carrier`, which it tells of the errors that NVFlare only logs."""

    @cached_property
    def _carrier(self) -> Carrier:
        return Carrier(self)

    def _accept_train_result(
        self, client_name: str, result: Shareable, fl_ctx: FLContext, is_unknown_task: bool = False
    ) -> bool:
        code = result.get_return_code()
        if code and code != ReturnCode.OK and not is_unknown_task:
            self._carrier.note_error(client_name, code)
        return bool(super()._accept_train_result(client_name, result, fl_ctx, is_unknown_task))


def _step(site: str, sent: Parcel) -> SharedTask:
    return SharedTask([site], FLModel(params={}), sent)
