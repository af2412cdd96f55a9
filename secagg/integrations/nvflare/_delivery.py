"""One round's training task, on its way to each site with as little of the model as it needs."""

import copy
from collections.abc import Iterator, Mapping

from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.model_controller import ModelController

from ..._codec.parcel import Parcel, parcel
from ..._parties.held_model import LACKS_MODEL
from ..._parties.open_round import EXPLAIN, OpenRound
from ..._parties.steps import KEY, NoReply
from ._carrier import exchange, parcel_of, send
from ._tasks import OUTLINE, outline_of

_EXPLAIN_SECONDS = 30


class Delivery:
    """Its methods are what `Coordinator.finish` takes.

    Attributes:
        kinds: whether the uploads so far stand for weights or for differences.
    """

    def __init__(
        self,
        controller: ModelController,
        task_name: str,
        task: FLModel,
        round: OpenRound[str],
        timeout: int,
    ) -> None:
        self.kinds: set[ParamsType] = set()
        self._controller, self._task_name, self._task = controller, task_name, task
        self._round, self._timeout = round, timeout

    def uploads(self) -> Iterator[tuple[str, object]]:
        patches = {site: self._round.patch_for(site) for site in self._round.cohort}
        unanswered = {site for site, patch in patches.items() if patch is not None}
        for site, reply in self._send(patches):
            unanswered.discard(site)
            yield site, reply
        # A filter that refuses can send no reason, so ask whether the whole model would help.
        for site, reason in self.explain(dict.fromkeys(sorted(unanswered), parcel(EXPLAIN))):
            if reason == NoReply(LACKS_MODEL):
                yield site, reason

    def resend(self, sites: list[str]) -> Iterator[tuple[str, object]]:
        return self._send(dict.fromkeys(sites))

    def explain(self, parcels: Mapping[str, Parcel]) -> Iterator[tuple[str, object]]:
        return exchange(self._controller, parcels, _EXPLAIN_SECONDS)

    def _send(self, patches: Mapping[str, bytes | None]) -> Iterator[tuple[str, object]]:
        """Sites that need the same share a task."""
        groups: dict[bytes | None, list[str]] = {}
        for site, patch in patches.items():
            groups.setdefault(patch, []).append(site)
        tasks = [(sites, self._task_with(patch)) for patch, sites in groups.items()]
        for reply in send(self._controller, self._task_name, tasks, self._timeout):
            self.kinds.add(reply.params_type)
            yield parcel_of(reply)

    def _task_with(self, patch: bytes | None) -> FLModel:
        # A filter may change a task in place, so each gets dicts of its own.
        task, request = copy.copy(self._task), self._round.request
        if patch is None:
            task.params, task.meta = dict(task.params), {**task.meta, KEY: dict(request)}
        else:
            stand_in = {KEY: {**request, "patch": patch}, OUTLINE: outline_of(dict(task.params))}
            task.params, task.meta = {}, task.meta | stand_in
        return task
