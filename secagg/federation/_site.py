"""A site's side of a study: bytes in, bytes out, and nothing in memory between messages."""

import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .._base.errors import PeerError, RuleError
from .._base.files import PathLike
from .._link.messages import END, HELLO, SiteTask, bound_tickets, error_reply, work_reply
from .._link.site_ends import end_run, greeting
from .._node.site_folder import SiteFolder
from .._parties.site_steps import refusal_for
from ..training import MetricsSender, NodeRecord, TrainingPlan
from ..training._api import StudyNode
from ._functions import NodeFunction, functions_by_name


class StudySite:
    """One site of a study, on its own machine. Pass each of the server's messages to `handle`.

    Under terms with a handshake it takes part in that, and erases its keys when the run ends. It
    checks each model that comes as a round's mean, and refuses one that fails. With any other new
    model but the run's first, it goes on and logs a warning.

    Args:
        config: the site's JSON file, which names its key, its state folder and its rules.
        data: whatever the plans' `training_data` takes.
        plans: the training plans that the site will run.
        functions: the node functions of your own strategies. The built-in ones are there already.
        metrics: where the site streams its own metrics.
        device: where it trains.

    Raises:
        UsageError: an argument, or a setting in the file, is bad.
        StorageError: the file, the key or the privacy ledger is missing or damaged.
    """

    def __init__(
        self,
        config: PathLike,
        data: Any,
        *,
        plans: Iterable[type[TrainingPlan]],
        functions: Iterable[NodeFunction] = (),
        metrics: MetricsSender | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        folder = SiteFolder.load(config)
        self._worker = SiteWorker(
            folder,
            data,
            states=folder.state / "training",
            functions=functions_by_name(functions),
            plans=list(plans) if isinstance(plans, Iterable) else plans,
            metrics=metrics,
            device=device,
            clip=folder.config.clip,
            max_weight=folder.config.max_weight,
        )

    def handle(self, message: bytes) -> bytes:
        """Do what a message asks, and return the reply. A repeated message gets the same reply.

        It never raises: a refusal or a failure, too, comes back as a reply.
        """
        return self._worker.handle(message)

    def abort(self) -> None:
        """From any thread: stop the running task before its next batch."""
        self._worker.abort()


class SiteWorker:
    """Finds the node file that a message belongs to, and hands the work to a training node.

    `options` go to `StudyNode`. Only a `plain` one, in an experiment's own process, sends
    anything in the clear.
    """

    def __init__(
        self,
        folder: SiteFolder,
        data: Any,
        *,
        states: Path,
        functions: dict[str, NodeFunction],
        plain: bool = False,
        **options: Any,
    ) -> None:
        self._folder, self._data, self._functions, self._plain = folder, data, functions, plain
        self._options = {**options, "state": states, "sums": functions}
        self._one_at_a_time, self._abort = threading.Lock(), threading.Event()
        # Built at once, so that a bad plan list or device is an error here and not a dropout.
        self.node = self._new_node(policy="off")

    def handle(self, message: bytes) -> bytes:
        with self._one_at_a_time:
            self._abort = threading.Event()
            try:
                return self._reply(message)
            except Exception as error:  # No row was read: the node catches what comes after.
                return error_reply(refusal_for(error))

    def abort(self) -> None:
        self._abort.set()

    def _reply(self, message: bytes) -> bytes:
        if not isinstance(message, bytes | bytearray | memoryview):
            raise PeerError("a study's message must be bytes")
        task = SiteTask.from_bytes(message)
        if task.session is None and not self._plain:
            raise RuleError("this site requires secure aggregation, and the message has no session")
        if task.step == HELLO:
            return greeting(self._folder, task, self._functions)
        if task.step == END:
            return end_run(self._folder, task, self._options["state"])
        return self._work(task)

    def _work(self, task: SiteTask) -> bytes:
        if task.session is None:
            self.node = self._new_node(policy="off")
        else:
            party = self._folder.node(task.tickets.get(self._folder.name, ""), task.session)
            self.node = self._new_node(secagg=party, tickets=bound_tickets(task.tickets))
        reply = self.node.handle(task.payload, abort=self._abort)
        keep_failure(self._folder, self.node.last_round)
        return work_reply(reply, for_good=self.node.last_round.refused_for_good)

    def _new_node(self, **options: Any) -> StudyNode:
        return StudyNode(self._folder.name, self._data, **self._options, **options)


def keep_failure(folder: SiteFolder, record: NodeRecord) -> None:
    if (error := record.error or record.validation_error) is not None:
        folder.keep_private("".join(traceback.format_exception(error)))
