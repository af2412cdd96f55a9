"""One round's training task, on its way to each site with as little of the model as it needs."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property

from nvflare.apis.fl_constant import ReturnCode
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType

from ..._codec.parcel import parcel, to_json
from ..._parties.open_round import OpenRound
from ..._parties.steps import SILENT, NoReply
from ..._values import tree
from ._carrier import Carrier, SharedTask, returned
from ._tasks import EXPLAIN, OUTLINE, libraries_of, outline_of

_EXPLAIN_SECONDS = 30
# A filter that refuses can send no reason, so the site is asked for one in these cases.
_UNEXPLAINED = (
    returned(ReturnCode.TASK_DATA_FILTER_ERROR),
    returned(ReturnCode.TASK_RESULT_FILTER_ERROR),
    SILENT,
)
_DOWNLOADER_BYTES = 2**21  # NVFlare's downloader fills a message with tensors up to this size.


class Delivery:
    """Its methods are what `Coordinator.finish` takes.

    Attributes:
        kinds: whether the uploads so far stand for weights or for differences.
    """

    def __init__(
        self, carrier: Carrier, task_name: str, task: FLModel, round: OpenRound[str], timeout: float
    ) -> None:
        self.kinds: set[ParamsType] = set()
        self._carrier, self._task_name, self._task = carrier, task_name, task
        self._round, self._timeout = round, timeout

    def uploads(self) -> Iterator[tuple[str, object]]:
        return self._send({site: self._round.patch_for(site) for site in self._round.cohort})

    def resend(self, sites: list[str]) -> Iterator[tuple[str, object]]:
        return self._send(dict.fromkeys(sites))

    def _send(self, patches: Mapping[str, bytes | None]) -> Iterator[tuple[str, object]]:
        """Sites that need the same share a task."""
        groups: dict[bytes | None, list[str]] = {}
        for site, patch in patches.items():
            if patch is None and self._round.takes_patches and not self._takes_tensors(site):
                patch = self._whole_as_patch
            groups.setdefault(patch, []).append(site)
        tasks = [self._task_for(sites, patch) for patch, sites in groups.items()]
        unexplained = {}
        for reply in self._carrier.send(self._task_name, tasks, self._timeout):
            if reply.kind is not None:
                self.kinds.add(reply.kind)
            if reply.content in _UNEXPLAINED:
                unexplained[reply.site] = reply.content
            else:
                yield reply.site, reply.content
        asks = dict.fromkeys(unexplained, parcel(EXPLAIN))
        for site, reason in self._carrier.exchange(asks, _EXPLAIN_SECONDS):
            is_explained = isinstance(reason, NoReply) and reason != SILENT
            yield site, reason if is_explained else unexplained[site]

    def _takes_tensors(self, site: str) -> bool:
        """Whether the whole model fits the site's messages, in the way that NVFlare sends it."""
        leaves = tree.flatten(self._task.params)[0].values()
        sizes = [getattr(leaf, "nbytes", 0) for leaf in leaves]
        largest_message = max([*sizes, min(sum(sizes), _DOWNLOADER_BYTES)])
        room = self._carrier.room_at(site)
        return room is None or largest_message <= room

    @cached_property
    def _whole_as_patch(self) -> bytes:
        """Unlike a tensor, these bytes can go in pieces."""
        return self._round.whole_model()

    def _task_for(self, sites: list[str], patch: bytes | None) -> SharedTask:
        if patch is None:
            return SharedTask(sites, self._task, self._round.request)
        model = copy.copy(self._task)
        model.params, model.meta = {}, model.meta | {OUTLINE: outline_of(dict(model.params))}
        more = {"patch": patch, "libraries": to_json(libraries_of(self._task.params))}
        return SharedTask(sites, model, self._round.request | more)
