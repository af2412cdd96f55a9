"""A site's side of a study: bytes in, bytes out, and nothing in memory between messages."""

import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .._base.errors import PeerError, StorageError
from .._base.files import PathLike
from .._node.site import Site
from ..training import (
    Executor,
    Learner,
    MetricsSender,
    ReturnCode,
    TrainingNode,
    TrainingPlan,
)
from ._functions import NodeFunction, functions_by_name
from ._messages import HELLO, Hello, SiteTask, bound_tickets, error_reply, work_reply


class StudySite:
    """One site of a study, on its own machine. Pass each of the server's messages to `handle`.

    Args:
        config: the site's JSON file, which names its key, its state folder and its rules.
        data: whatever the plans' `training_data` takes.
        plans: the training plans that the site will run.
        functions: the node functions of your own strategies. The built-in ones are there already.
        metrics: where the site streams its own metrics.
        device: where it trains.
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
        site = Site.load(config)
        self._serve(
            SiteLearner(
                site,
                data,
                states=site.state / "training",
                functions=functions_by_name(functions),
                plans=list(plans) if isinstance(plans, Iterable) else plans,
                metrics=metrics,
                device=device,
                clip=site.config.clip,
                max_weight=site.config.max_weight,
            )
        )

    def _serve(self, learner: "SiteLearner") -> None:
        self._executor = Executor(learner)

    def handle(self, message: bytes) -> bytes:
        """Do what a message asks, and return the reply. A failure, too, comes back as a reply."""
        result = self._executor.execute("handle", message)
        if result.code is ReturnCode.OK:
            return result.payload
        return error_reply(result.reason or result.code.value)

    def abort(self) -> None:
        """From any thread: stop the running task before its next batch."""
        self._executor.abort()


class SiteLearner(Learner):
    """Finds the node file that a message belongs to, and hands the work to a training node.

    `options` go to `TrainingNode`. Only a `plain` one, in an experiment's own process, sends
    anything in the clear.
    """

    def __init__(
        self,
        site: Site,
        data: Any,
        *,
        states: Path,
        functions: dict[str, NodeFunction],
        plain: bool = False,
        **options: Any,
    ) -> None:
        self._site, self._functions, self._plain = site, functions, plain
        self._new_node: Callable[..., TrainingNode] = lambda **more: TrainingNode(
            site.name, data, state=states, sums=functions, **options, **more
        )
        # Built at once, so that a bad plan list or device is an error here and not a dropout.
        self.node = self._new_node(policy="off")

    def handle(self, payload: bytes, abort: threading.Event) -> bytes:
        task = SiteTask.from_bytes(payload)
        if task.session is None and not self._plain:
            raise PeerError("this site requires secure aggregation, and the message has no session")
        return self._hello(task) if task.step == HELLO else work_reply(self._work(task, abort))

    def _hello(self, task: SiteTask) -> bytes:
        site, ticket = self._site, self._site.issue_ticket()
        if task.session is not None:
            site.node(ticket, task.session)  # Other terms are refused before any round opens.
        sums = None if site.rules is None else tuple(site.rules.sums)
        return Hello(site.public, ticket, tuple(self._functions), sums).to_bytes()

    def _work(self, task: SiteTask, abort: threading.Event) -> bytes:
        if task.session is None:
            self.node = self._new_node(policy="off")
        else:
            party = self._site.node(task.tickets.get(self._site.name, ""), task.session)
            self.node = self._new_node(secagg=party, tickets=bound_tickets(task.tickets))
        reply = self.node.handle(task.payload, abort=abort)
        if (error := self.node.last_round.error) is not None:
            with suppress(StorageError):
                self._site.keep_private("".join(traceback.format_exception(error)))
        return reply
