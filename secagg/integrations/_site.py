"""A site's steps, for any runtime. Nothing stays in memory from one message to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import Session
from .._base.checks import whole
from .._base.errors import PeerError
from .._codec import kinds
from .._codec.parcel import Parcel, field, json_field, parcel
from .._node.guard import Task
from .._node.node import Admitted
from .._node.site import Site
from .._protocol.header import Header
from .._values.tree import AUX_PREFIX
from ._metrics import CountedMetrics, Metrics, metrics_of
from ._steps import ANSWER, HELLO, NEWEST, PROTECT, bound_model, log, version_of
from ._update import Arrays, as_arrays, fitted, keep, kept


@dataclass(frozen=True)
class JoinedRound:
    """A round that has passed the site's checks, and waits for the result of its task."""

    _admitted: Admitted
    _metrics: Metrics
    _sent: Arrays
    _kept_at: Path
    has_base: bool  # the upload then stands for weights, whatever the reply held

    def protect(
        self, reply: object, weight: object, reported: Mapping[str, Any], *, is_change: bool = False
    ) -> Parcel:
        joined = self._admitted.joined
        as_change = is_change and not self.has_base
        values = fitted(reply, self._sent, is_change=is_change, as_change=as_change)
        count = 1 if joined.noise else whole("the reply's weight, its count of samples,", weight)
        aux = self._metrics.pack(reported, count, len(joined.cohort))
        upload = joined.protect(values, weight=count, aux=aux or None)
        # Only now: of two processes that got one request, just the one that uploads may keep.
        if joined.bits and self.has_base:
            keep(self._kept_at, values=values, base=self._sent, aux=aux)
        return parcel(PROTECT, upload=upload)

    def fail(self) -> Parcel | None:
        """Record that the task failed. Under a budget, return the upload that hides it."""
        if self._admitted.noised_only:
            return parcel(PROTECT, upload=self._admitted.joined.protect(self._sent))
        self._admitted.fail()
        return None


def join(site: Site, received: Parcel, task: object, model: object, group: str = "") -> JoinedRound:
    """Check a round before any training.

    `task` and `group` are all that the training code will see, and `model` is the part of `task`
    that it updates. Under rules, the task counts as failed from here until its upload is made.
    """
    if group and version_of(received) == 1 and site.rules is not None:
        raise PeerError(
            "the message has a group_id that its request does not cover, which this site's rules "
            "refuse; leave it out, or upgrade secagg on the server and on every site"
        )
    ticket, metrics, sent = _ticket(site, received), metrics_of(received), as_arrays(model)
    has_base = "base" in received
    if has_base:  # the training code may change what it was given, in place
        sent = {name: array.copy() for name, array in sent.items()}
    plain = metrics.like().keys() - metrics.weighted()
    admitted = site.admit(
        ticket,
        Session.from_bytes(field(received, "session")),
        field(received, "request"),
        Task(metrics=bool(metrics.names), plain_means=[AUX_PREFIX + key for key in plain]),
        model=bound_model(received, task, group),
        base=sent if has_base else None,
    )
    _check_request(admitted, metrics, has_base=has_base)
    for earlier in site.state.glob(_kept_at(site, ticket, "*").name):
        earlier.unlink(missing_ok=True)
    admitted.begin()
    return JoinedRound(admitted, metrics, sent, _kept_at(site, ticket, admitted.id), has_base)


def reply_to(site: Site, received: Parcel) -> Parcel:
    """Take a step that needs no training."""
    step = field(received, "step")
    if step == HELLO:
        issued = site.issue_ticket().encode()
        return parcel(HELLO, identity=site.public.to_bytes(), ticket=issued, newest=b"%d" % NEWEST)
    if step != ANSWER:
        raise PeerError("the message asks for an unknown step")
    ticket, ask = _ticket(site, received), field(received, "ask")
    node = site.node(ticket)
    if kinds.expect(ask)[0] != kinds.Kind.SECOND_SUM_ASK:
        return parcel(ANSWER, answer=node.answer(ask))
    header = Header.parse(memoryview(ask), kinds.Kind.SECOND_SUM_ASK)
    kept_at = _kept_at(site, ticket, header.digest.hex())
    if not kept_at.exists():
        raise PeerError("this site keeps no update for a second sum; go on to a new round")
    parts = kept(kept_at)
    answer = node.answer(ask, values=parts["values"], aux=parts.get("aux"), base=parts["base"])
    kept_at.unlink()
    return parcel(ANSWER, answer=answer)


def reason_for_server(error: Exception) -> str:
    """Log a failure from before any training, and return what the server may know of it."""
    if isinstance(error, PeerError):
        log.error("secagg: refused the server's message: %s", error)
        return str(error)
    log.error("secagg: this site cannot take part", exc_info=error)
    return "the site's secagg configuration or files are missing or wrong; see its own log"


def _check_request(admitted: Admitted, metrics: Metrics, *, has_base: bool) -> None:
    joined = admitted.joined
    if joined.noise and (joined.noise.max_rows or metrics.names or not has_base):
        raise PeerError("this site adds noise only to its model's whole change, with no metrics")
    if isinstance(metrics, CountedMetrics):
        weighted = metrics.weighted()
        for key in metrics.like():
            encoding = joined.encoding.get(AUX_PREFIX + key)
            if encoding is None or encoding.weighted != (key in weighted):
                raise PeerError("the request does not hold the metrics as the message names them")


def _ticket(site: Site, received: Parcel) -> str:
    ticket: str = json_field(received, "tickets", dict).get(site.name, "")
    return ticket


def _kept_at(site: Site, ticket: str, request_id: str) -> Path:
    """For a ticket that the site has accepted, and so knows to be no path.

    The name holds the request: a node tells two updates apart by their sizes only, and a second
    sum over another update would show the difference between the two.
    """
    return site.state / f"{ticket}-{request_id}.update"
