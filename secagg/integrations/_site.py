"""A site's side of a federation, for any runtime. It assumes that the server may lie."""

import json
import logging
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from .. import Identity, Node, SecaggRound, Session
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import PathLike, read_file, write_file
from ._envelope import (
    ANSWER,
    HELLO,
    PROTECT,
    Envelope,
    bound_model,
    envelope,
    field,
    json_field,
    to_json,
)
from ._site_config import SiteConfig

log = logging.getLogger("secagg.integrations")

# Why a step failed can depend on private values, so the server hears only this.
SEE_SITE_LOG = "the site failed; the cause is in its own log"


@dataclass(frozen=True)
class JoinedRound:
    """A round that has passed the site's checks, and waits for the result of its task."""

    secagg_round: SecaggRound
    metric_names: list[str]

    def protect(self, values: object, weight: object, metrics: Mapping[str, object]) -> Envelope:
        aux = {}
        for name in self.metric_names:
            try:
                aux[name] = float(metrics[name])  # type: ignore[arg-type]
            except (KeyError, TypeError, ValueError):
                raise UsageError(
                    f"the server averages the metric {name!r}, but this site reports no single "
                    f"number of that name among {list(metrics)}"
                ) from None
        if not isinstance(weight, Real) or not float(weight).is_integer():
            raise UsageError("the reply's weight must be a whole number, such as its sample count")
        upload = self.secagg_round.protect(values, weight=int(float(weight)), aux=aux or None)
        return envelope(PROTECT, upload=upload)


class Site:
    """Keeps nothing in memory between messages: all is in the state folder.

    Each session gets a node file there. Creating one on demand would let a server replay a request
    once the file is gone, and so get two uploads under the same masks. So a hello issues a random
    ticket, which is good for one node file, and on which the masks depend.
    """

    def __init__(self, config_path: PathLike) -> None:
        self._config = SiteConfig.load(config_path)
        self._identity = Identity.load(self._config.identity)

    def check_plain(self, task_name: str) -> None:
        """Refuse a task that would be answered in the clear, unless the site allows it."""
        if task_name not in self._config.allow_plain:
            raise PeerError(
                f"this site requires secure aggregation, but got a plain {task_name!r} request; "
                "switch secagg on at the server"
            )

    def reply(self, received: Envelope) -> Envelope:
        """Take a step that needs no training."""
        step = field(received, "step")
        if step == HELLO:
            ticket = self._issue_ticket().encode()
            return envelope(HELLO, identity=self._identity.public.to_bytes(), ticket=ticket)
        if step != ANSWER:
            raise PeerError("the message asks for an unknown step")
        path = self._node_path(received)
        if not path.exists():
            raise _unknown_ticket()
        return envelope(ANSWER, answer=Node.open(path).answer(field(received, "ask")))

    def join(self, received: Envelope, task: object) -> JoinedRound:
        """Check a round before any training. `task` is all that the training code will see."""
        session = Session.from_bytes(field(received, "session"))
        self._config.check_session(session)
        if self._identity.public.fingerprint not in {node.fingerprint for node in session.nodes}:
            raise PeerError("this site's key is not on the server's roster")
        metric_names = json_field(received, "metrics", list)
        node = self._open_node(self._node_path(received), session)
        secagg_round = node.join(field(received, "request"), model=bound_model(received, task))
        self._config.check_round(secagg_round)
        if secagg_round.spent:
            raise PeerError("this site has sent its upload for this round; it never sends a second")
        return JoinedRound(secagg_round, metric_names)

    def keep_private(self, failure: str) -> Path:
        """Write the details of a failure where no runtime's log collection looks."""
        path = self._config.state / "last-failure.txt"
        write_file(path, failure.encode(errors="replace"), private=True, overwrite=True)
        return path

    def _issue_ticket(self) -> str:
        try:
            self._config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot create {self._config.state}: {error.strerror}") from error
        ticket = secrets.token_hex(16)
        write_file(self._config.state / f"{ticket}.ticket", private=True)
        return ticket

    def _node_path(self, received: Envelope) -> Path:
        ticket = json_field(received, "tickets", dict).get(self._identity.name, "")
        if not is_ticket(ticket):
            raise _unknown_ticket()
        return self._config.state / f"{ticket}.db"

    def _open_node(self, path: Path, session: Session) -> Node:
        ticket = path.with_suffix(".ticket")
        if not path.exists() and not ticket.exists():
            raise _unknown_ticket()
        self._check_roster(session, announce=not path.exists())
        try:
            ticket.unlink()  # succeeds for one process only
        except FileNotFoundError:
            node = Node.open(path)
        else:
            node = Node.create(path, session, self._identity)
        if node.session.fingerprint != session.fingerprint:
            raise PeerError("the server changed the session in the middle of a run")
        return node

    def _check_roster(self, session: Session, *, announce: bool) -> None:
        offered = session.roster_fingerprint
        trusted = self._config.roster or self._first_roster(offered)
        if offered != trusted:
            raise PeerError(
                f"the server's roster has the fingerprint {offered}, but this site trusts "
                f'{trusted}; if the change is agreed, set "roster" in the site\'s configuration'
            )
        if announce and self._config.roster is None:
            log.warning(
                "secagg: no roster is configured, so this site trusts and keeps the first that it "
                "saw: %s, of sites %s. Compare it with the other sites' by a route that avoids the "
                'server, then set it as "roster".',
                trusted,
                [node.name for node in session.nodes],
            )

    def _first_roster(self, offered: str) -> str:
        path = self._config.state / "roster.json"
        if not path.exists():
            write_file(path, to_json({"version": 1, "roster": offered}), private=True)
        try:
            match json.loads(read_file(path)):
                case {"version": 1, "roster": str(kept)}:
                    return kept
        except ValueError:
            pass
        raise StorageError(f'{path} is damaged; set "roster" in the site\'s configuration')


def is_ticket(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def reason_for_server(error: Exception) -> str:
    """Log a failure from before any training, and return what the server may know of it."""
    if isinstance(error, PeerError):
        log.error("secagg: refused the server's message: %s", error)
        return str(error)
    log.error("secagg: this site cannot take part", exc_info=error)
    return "the site's secagg configuration or files are missing or wrong; see its own log"


def _unknown_ticket() -> PeerError:
    return PeerError("this site has no file for this run, so cannot go on with it; start a new run")
