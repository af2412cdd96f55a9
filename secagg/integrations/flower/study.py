"""Studies over Flower: `GridSites` in the ServerApp, and `StudyApp` as the ClientApp."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.serverapp import Grid

from ..._base.checks import real
from ..._base.files import PathLike
from ..._codec.parcel import checked, field
from ..._link.messages import wait_for
from ..._link.remote import RemoteSites
from ..._parties.abandoned import unless_abandoned
from ..._parties.site_steps import refusal_for
from ..._parties.steps import KEY
from ..._study.site import PinnedSite
from .._study import for_study, study_parcel
from ._carrier import has_expired, send
from ._mod import config_path
from ._records import as_reply, from_content, to_content

if TYPE_CHECKING:  # It needs torch, and a study of statistics does not.
    from ...federation import StudySite

__all__ = ["GridSites", "StudyApp"]

_MESSAGE_TYPE = f"{MessageType.QUERY}.{KEY}"


class GridSites(RemoteSites):
    """The SuperNodes of `grid`, as the sites of an `Experiment` or a `Study`.

    Args:
        identity: the server's private key file.
        terms: the terms file that the sites have accepted.
        roster: in place of `terms`, the sites' public key files.
        timeout: the wait, in seconds, for each exchange. A slower site counts as dropped.
        wait: the longest wait, in seconds, for the whole roster to connect at the start.

    Raises:
        UsageError, StorageError: as `RemoteSites` does.
    """

    def __init__(
        self,
        grid: Grid,
        *,
        identity: PathLike,
        terms: PathLike | None = None,
        roster: Sequence[PathLike] | None = None,
        timeout: float = 3600,
        wait: float = 600,
    ) -> None:
        self._grid, self._timeout = grid, real("timeout", timeout, above=True)
        self._ever_connected: set[int] = set()
        super().__init__(
            self._carry, identity=identity, terms=terms, roster=roster, addresses=grid.get_node_ids
        )
        wanted = len(self.roster)
        deadline = time.monotonic() + real("wait", wait)
        while (present := len(list(grid.get_node_ids()))) < wanted:
            if time.monotonic() >= deadline:
                log(WARNING, "secagg: starting with %d of %d sites connected", present, wanted)
                break
            time.sleep(1)

    def _carry(self, messages: Mapping[Any, bytes]) -> Iterator[tuple[int, bytes | str]]:
        self._ever_connected.update(self._grid.get_node_ids())
        contents = {
            node: to_content(study_parcel(message))
            for node, message in messages.items()
            if node in self._ever_connected  # Any other address is no node, and gets no reply.
        }
        timeout = wait_for(messages, self._timeout)
        return for_study(send(self._grid, contents, _MESSAGE_TYPE, timeout))


class StudyApp(ClientApp):
    """A ClientApp that serves a study, and nothing else.

    Args:
        open_site: takes the path of the site's configuration file, which the SuperNode names with
            `--node-config "secagg='/path/site.json'"`, and Flower's context. It is called for
            every message, so leave reading the data to the plan.
    """

    def __init__(self, open_site: Callable[[Path, Context], "StudySite | PinnedSite"]) -> None:
        super().__init__()

        @self.query(KEY)
        def serve(message: Message, context: Context) -> Message:
            # Flower sends an exception's text to the server, so none may escape.
            try:
                task = field(checked(from_content(message.content)), "message")
                with unless_abandoned(partial(has_expired, message)):
                    reply = open_site(Path(config_path(context)), context).handle(task)
            except Exception as error:
                return as_reply(message, refusal_for(error))
            return as_reply(message, study_parcel(reply))
