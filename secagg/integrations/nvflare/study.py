"""Studies over NVFlare: a controller and an executor to subclass, and a recipe that joins them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.job_config.api import FedJob
from nvflare.recipe.spec import Recipe

from ..._base.checks import instance, name_list, real
from ..._base.errors import UsageError
from ..._codec.parcel import Parcel, field
from ..._link.messages import wait_for
from ..._link.remote import RemoteSites
from ..._node.site_folder import SiteFolder
from ..._parties.site_steps import refusal_for
from ..._parties.steps import NoReply
from ..._parties.terms_option import check_one_source
from ..._study.site import PinnedSite
from .._study import for_study, study_parcel
from ._carrier import AbortedError, CarryingController
from ._private_log import private_log
from ._site_mail import serve
from ._site_parts import config_path
from ._tasks import STEP_TASK, own_folder

if TYPE_CHECKING:  # It needs torch, and a study of statistics does not.
    from ...federation import StudySite

__all__ = ["StudyController", "StudyExecutor", "StudyRecipe"]


class StudyController(CarryingController, ABC):
    """The server's workflow. Subclass it, and write `run_study`.

    Args:
        terms: the terms file that the sites have accepted. Paths start at the server's
            `local/secagg`.
        roster: in place of `terms`, the sites' public key files.
        identity: the server's private key file.
        timeout: the wait, in seconds, for each exchange. A slower site counts as dropped.

    Raises:
        UsageError: not exactly one of `terms` and `roster` is given.
    """

    def __init__(
        self,
        *,
        terms: str | None = None,
        roster: Sequence[str] | None = None,
        identity: str = "server.key",
        timeout: float = 3600,
    ) -> None:
        super().__init__(persistor_id="", ignore_result_error=True, task_check_period=0.1)
        check_one_source(terms, roster, {})
        if terms is None and roster is None:
            raise UsageError("pass terms=, the file that the sites have accepted")
        # NVFlare writes the attributes that are named as the arguments into the job.
        self._terms, self._identity = None if terms is None else str(terms), str(identity)
        self._roster = None if roster is None else name_list("roster", roster)
        self._timeout = real("timeout", timeout, above=True)

    @abstractmethod
    def run_study(self, sites: RemoteSites, folder: Path) -> None:
        """Run an `Experiment` on `sites`.

        `folder` is the server's `local/secagg`. It outlasts the job, so a study that writes its
        checkpoints there can resume in a later job.
        """

    def run(self) -> None:
        folder = own_folder(self.fl_ctx)
        sites = RemoteSites(
            self._carry,
            identity=folder / self._identity,
            terms=None if self._terms is None else folder / self._terms,
            roster=None if self._roster is None else [folder / path for path in self._roster],
            addresses=self._carrier.connected,
        )
        with suppress(AbortedError):
            self.run_study(sites, folder)

    def _carry(self, messages: Mapping[Any, bytes]) -> Iterator[tuple[str, bytes | str]]:
        parcels = {site: study_parcel(message) for site, message in messages.items()}
        return for_study(self._carrier.exchange(parcels, wait_for(messages, self._timeout)))


class StudyExecutor(Executor, ABC):  # type: ignore[misc]
    """Serves a study's tasks on a site. Subclass it, and write `open_site`.

    Give the subclass no arguments, since a job's come from the server.
    """

    @abstractmethod
    def open_site(self, config: Path, fl_ctx: FLContext) -> "StudySite | PinnedSite":
        """Return the site, whose configuration file is `config`. It is called for every message."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        def answer(received: Parcel) -> Parcel | NoReply:
            with private_log(SiteFolder.load(config_path(fl_ctx))):
                return self._serve(field(received, "message"), fl_ctx, abort_signal)

        return serve(shareable, fl_ctx, answer)

    def _serve(self, message: bytes, fl_ctx: FLContext, abort_signal: Signal) -> Parcel | NoReply:
        try:
            site = self.open_site(config_path(fl_ctx), fl_ctx)
        except Exception as error:  # It may have read the rows, so it is logged in private too.
            return refusal_for(error)
        done = threading.Event()
        threading.Thread(target=_abort_on, args=(abort_signal, site, done), daemon=True).start()
        try:
            return study_parcel(site.handle(message))
        finally:
            done.set()


class StudyRecipe(Recipe):  # type: ignore[misc]
    """A job of one study.

    Args:
        controller: runs on the server.
        executor: runs on every site.
        min_clients: how many sites NVFlare needs to start the job, and to keep it going.
        installed: the modules or packages that every party has installed, such as those of the
            two classes. The job brings all other code with it, which a hardened site refuses.
    """

    def __init__(
        self,
        controller: StudyController,
        executor: StudyExecutor,
        *,
        min_clients: int,
        name: str = "study",
        installed: Sequence[str] = (),
    ) -> None:
        instance("controller", controller, StudyController)
        instance("executor", executor, StudyExecutor)
        job = FedJob(name=name, min_clients=min_clients)
        job.set_app_packages(["secagg", *name_list("installed", installed)])
        job.to_server(controller)
        # A round has many short exchanges, and by default a site asks for the next after 2 seconds.
        job.to_server({"server": {"task_request_interval": 0.5}})
        job.to_clients(executor, tasks=[STEP_TASK])
        super().__init__(job)


def _abort_on(signal: Signal, site: "StudySite | PinnedSite", done: threading.Event) -> None:
    while not done.wait(0.1):
        if signal.triggered:
            site.abort()
