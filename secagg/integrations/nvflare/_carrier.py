"""Parcels to the sites and back, through NVFlare's task queue."""

import queue
from collections.abc import Iterator, Mapping

from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.model_controller import ModelController

from ..._base.errors import UsageError
from ..._codec.parcel import Parcel
from ..._parties.steps import KEY, NoReply
from ._tasks import STEP_TASK


def send(
    controller: ModelController, name: str, tasks: list[tuple[list[str], FLModel]], timeout: int
) -> Iterator[FLModel]:
    """Yield each reply as it comes, so that uploads need not pile up in memory."""
    replies: queue.SimpleQueue[FLModel] = queue.SimpleQueue()
    for sites, task in tasks:
        ModelController.send_model(
            controller, name, task, sites, timeout=timeout, callback=replies.put
        )
    while controller.get_num_standing_tasks() or not replies.empty():
        if controller.abort_signal.triggered:
            raise UsageError("the job was aborted in the middle of a round")
        try:
            yield replies.get(timeout=0.1)
        except queue.Empty:
            continue


def exchange(
    controller: ModelController, parcels: Mapping[str, Parcel], timeout: int
) -> Iterator[tuple[str, object]]:
    """Take a step that the sites' executor serves."""
    tasks = [([site], FLModel(params={}, meta={KEY: sent})) for site, sent in parcels.items()]
    return map(parcel_of, send(controller, STEP_TASK, tasks, timeout))


def parcel_of(reply: FLModel) -> tuple[str, object]:
    """Return the site's name, with its parcel or a `NoReply`."""
    content = (reply.params or {}).get(KEY)
    if isinstance(content, str):
        content = NoReply.from_text(content)
    return reply.meta["client_name"], content
