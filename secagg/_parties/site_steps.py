"""A site's answers to the parcels of `steps`. Nothing stays in memory between messages."""

import traceback
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from .._base.checks import whole
from .._base.errors import PeerError, RuleError, UsageError
from .._base.openssl import OpenSSLError
from .._codec.parcel import Parcel, field, json_field, parcel
from .._node.disclosure import FAILED, FailureIs
from .._node.guard import check_ranges
from .._node.key_store import LacksKeysError
from .._node.node import answer_handshake, is_second_sum
from .._node.site_folder import SiteFolder
from .._node.task import Task
from .._protocol.hybrid import OldCryptographyError
from .._protocol.session import Session
from .._values import tree
from .._values.base import Snapshot
from .._values.tree import AUX_PREFIX
from .array_file import read_arrays, write_arrays
from .arrays import Arrays, fitted
from .checked_mean import report_other_tensors
from .held_model import HeldModel
from .metrics import CountedMetrics, Metrics, metrics_of
from .old_update import read_old_update
from .responder import Answered, Contribution, Recalled, Responder, Step
from .run_files import RunFiles
from .steps import (
    ANSWER,
    END,
    HANDSHAKE,
    HELLO,
    NEWEST,
    PROTECT,
    LacksModelError,
    NoReply,
    Shown,
    bound_model,
    log,
    version_of,
)

_FAILURE = b"failed"  # what the outbox holds for a failure. Any other reply there is an upload.


class JoinedRound:
    """A round that has passed the site's checks, and waits for the result of its task."""

    def __init__(
        self,
        site: SiteFolder,
        step: Step,
        metrics: Metrics,
        sent: Arrays,
        base: Snapshot | None,
        updates: RunFiles,
        *,
        sums_weights: bool,
    ) -> None:
        self._site, self._step, self._sent, self._updates = site, step, sent, updates
        self._metrics, self._base, self._sums_weights = metrics, base, sums_weights

    def protect(
        self, reply: object, weight: object, reported: Mapping[str, Any], *, is_change: bool = False
    ) -> Parcel | NoReply:
        """Return the upload of the task's result. If this raises, call `fail`."""
        joined = self._step.joined
        values = fitted(
            reply,
            self._sent,
            is_change=is_change,
            sums_weights=self._sums_weights,
            has_base=self._base is not None,
        )
        count = 1 if joined.noise else whole("the reply's weight, its count of samples,", weight)
        aux, missing = self._metrics.pack(reported, count, len(joined.cohort))
        spoiled: list[str] = []
        if missing and self._step.must_spoil(has_zero_words=self._metrics.has_zero_words):
            spoiled = [AUX_PREFIX + key for key in aux]
            self._site.keep_private(
                f"The metrics {missing} were absent, NaN or too large, so all were spoiled. The "
                f"task reported {list(reported)}.\n"
            )
        contribution = Contribution(values=values, weight=count, aux=aux or None, spoiled=spoiled)
        try:
            return _as_parcel(self._step.send(contribution, keep=partial(self._keep, values, aux)))
        except LacksKeysError:  # The run has ended meanwhile, so nothing else would remove it.
            self._updates.path(self._step.id).unlink(missing_ok=True)
            raise

    def fail(self, error: BaseException) -> Parcel | NoReply:
        """Record that the task failed, and return what the server may see of that."""
        self._site.keep_private("".join(traceback.format_exception(error)))
        try:
            if self._step.disclosure.failure is FailureIs.HIDDEN:
                return _as_parcel(self._step.send(Contribution(values=self._sent)))
            return _as_parcel(self._step.fail(_FAILURE))
        except Exception:  # `join` has counted the failure already.
            log.exception("secagg: the failure could not be recorded")
            return NoReply(FAILED)

    def _keep(self, values: Arrays, aux: Mapping[str, Any]) -> None:
        """A second sum needs the update again. Its base is the model that the site holds."""
        self._step.clear_earlier(self._updates)
        if self._step.joined.bits and self._base is not None:
            own = {name: each for name, each in values.items() if each is not self._sent[name]}
            path, fields = self._updates.path(self._step.id), {"base": self._base.digest.hex()}
            write_arrays(path, {"values": own, "aux": aux}, fields)


class Arrival:
    """A `protect` parcel at a site, up to the point where its task may run."""

    def __init__(self, site: SiteFolder, received: Parcel) -> None:
        self._site, self._received, self._ticket = site, received, _ticket(site, received)
        session = Session.from_bytes(field(received, "session"))
        if session.handshake and version_of(received) < 3:  # Its model could not be checked.
            raise PeerError("the message is damaged: under a handshake, its version must be 3")
        self._responder = Responder(site.node(self._ticket, session))
        self._held = HeldModel(site.state, self._ticket)
        self._patched: Snapshot | None = None

    def one_at_a_time(self) -> AbstractContextManager[None]:
        """Hold this from here to the reply, so that a copy of the message waits for it."""
        return self._responder.one_at_a_time()

    @property
    def has_patch(self) -> bool:
        """Whether the parcel stands in for the model. If not, the runtime has carried it whole."""
        return version_of(self._received) >= 3 and "patch" in self._received

    @property
    def sums_weights(self) -> bool:
        """Whether the upload stands for weights, even if the task gives differences.

        Under a handshake it must, as the sites can check only a model that is the sum itself.
        """
        return "base" in self._received or self._responder.node.session.handshake

    def patched_model(self) -> Snapshot:
        """The model that the parcel stands for. The training code must be shown a copy.

        Raises:
            LacksModelError: the server must send the whole model.
        """
        digest, patch = field(self._received, "model"), field(self._received, "patch")
        self._patched = self._held.receive(digest, patch, self._responder.node)
        return self._patched

    def report_other_tensors(self) -> None:
        """Call this if the task holds tensors that are not the round's model."""
        report_other_tensors(self._responder.node, "arrays that are not the round's model")

    def join(
        self, shown: Shown, model: object, *, trains: bool = True
    ) -> JoinedRound | Parcel | NoReply:
        """Check the round before any training. For a repeated message, return the earlier reply.

        `model` is the one that the code is shown, or `{}`. With a patch, it must have been made
        from `patched_model`. Under rules, the task counts as failed from here until its upload.
        """
        site, received = self._site, self._received
        if shown.group and version_of(received) == 1 and site.rules is not None:
            raise RuleError(
                "the message has a group_id that its request does not cover, which this site's "
                "rules refuse; leave it out, or upgrade secagg on the server and on every site"
            )
        # A copy, since the training code may change what it was given, in place.
        start = self._patched or Snapshot.copy_of(model)
        base = start if "base" in received else None
        metrics = metrics_of(received)
        plain = metrics.like().keys() - metrics.weighted()
        step = self._responder.admit(
            field(received, "request"),
            Task(metrics=bool(metrics.names), plain_means=[AUX_PREFIX + key for key in plain]),
            model=bound_model(received, shown, start.digest),
            base=base,
        )
        if isinstance(step, Answered):
            return _as_parcel(step.reply())
        if site.has_policy:
            check_ranges(step.joined, site.config.clip, site.config.max_weight)
        _check_request(step, metrics, has_base=base is not None)
        if step.joined.bits and base is None and self._responder.node.session.handshake:
            # Such a request could tie any two tensors of one shape, and its sum would pass a check.
            raise PeerError("under a handshake, a round with bits must have its model as the base")
        # A second sum needs the base again, and from version 3 the next patch needs the model.
        is_needed_later = base is not None or version_of(received) >= 3
        if start.infos:
            self._held.report(start, self._responder.node)
        if start.infos and is_needed_later and not step.is_late():
            self._held.keep(start)
        sent = _by_round_names(start, model, by_field=base is not None) if trains else {}
        step.permit.begin()
        updates = _updates(site, self._ticket)
        return JoinedRound(site, step, metrics, sent, base, updates, sums_weights=self.sums_weights)


def must_sort_keys(site: SiteFolder, received: Parcel) -> bool:
    """Whether the training code must be shown every mapping with its keys sorted.

    Before version 3 the digest ignores their order, so a server could give each site another.
    """
    return version_of(received) < 3 and site.rules is not None


def reply_to(site: SiteFolder, received: Parcel) -> Parcel:
    """Take a step that needs no training."""
    step = field(received, "step")
    if step == HELLO:
        ticket = site.ticket_for(received.get("ticket", b"").decode(errors="replace"))
        return parcel(
            HELLO,
            identity=site.public.to_bytes(),
            ticket=ticket.encode(),
            newest=b"%d" % NEWEST,
            max_key_days=repr(site.max_key_days).encode(),
        )
    if step == HANDSHAKE:
        node = site.node(_ticket(site, received), Session.from_bytes(field(received, "session")))
        return parcel(HANDSHAKE, answer=answer_handshake(node, field(received, "ask")))
    if step == END:
        if site.runs.was_issued(ticket := _ticket(site, received)):
            site.erase_keys(ticket)
            _updates(site, ticket).keep_only(())  # It holds an update in the clear.
            HeldModel(site.state, ticket).remove()
        return parcel(END)
    if step != ANSWER:
        raise PeerError("the message asks for an unknown step")
    ticket, ask = _ticket(site, received), field(received, "ask")
    responder, updates = Responder(site.node(ticket)), _updates(site, ticket)
    answer = responder.answer(ask, partial(_recall, updates, HeldModel(site.state, ticket)))
    if is_second_sum(ask):  # The update is not needed again: a repeated ask gets the stored answer.
        updates.keep_only(())
    return parcel(ANSWER, answer=answer)


def refusal_for(error: Exception) -> NoReply:
    """Log an error from before any training, and return what the server may know of it."""
    if isinstance(error, LacksModelError):
        log.info("secagg: %s", error)
        return NoReply(str(error))
    if isinstance(error, PeerError):
        log.error("secagg: refused the server's message: %s", error)
        return NoReply(str(error), for_good=isinstance(error, RuleError))
    if isinstance(error, OpenSSLError | OldCryptographyError):
        log.error("secagg: this site cannot take part: %s", error)
        return NoReply(str(error), for_good=True)
    # Any other error may name the site's own paths. A full disk can pass, and a bad setting cannot.
    log.error("secagg: this site cannot take part", exc_info=error)
    return NoReply(
        "the site's secagg configuration or files are missing or wrong; see its own log",
        for_good=isinstance(error, UsageError),
    )


def _by_round_names(start: Snapshot, model: object, *, by_field: bool) -> Arrays:
    """The snapshot's arrays. A round of fixed words names a named tuple's fields by position."""
    arrays = start.leaves(copy=False, library="numpy")
    names = tree.flatten(model, by_field=by_field)[0]
    own_names = tree.flatten(model, by_field=True)[0]
    return {name: arrays[own] for name, own in zip(names, own_names, strict=True)}


def _as_parcel(reply: bytes) -> Parcel | NoReply:
    return NoReply(FAILED) if reply == _FAILURE else parcel(PROTECT, upload=reply)


def _check_request(step: Step, metrics: Metrics, *, has_base: bool) -> None:
    joined = step.joined
    if joined.noise and (joined.noise.max_rows or metrics.names or not has_base):
        raise RuleError("this site adds noise only to its model's whole change, with no metrics")
    if isinstance(metrics, CountedMetrics):
        weighted = metrics.weighted()
        for key in metrics.like():
            encoding = joined.encoding.get(AUX_PREFIX + key)
            if encoding is None or encoding.weighted != (key in weighted):
                raise PeerError("the request does not hold the metrics as the message names them")


def _ticket(site: SiteFolder, received: Parcel) -> str:
    ticket: str = json_field(received, "tickets", dict).get(site.name, "")
    return ticket


def _updates(site: SiteFolder, ticket: str) -> RunFiles:
    """For a ticket that the site has accepted, and so knows to be no path."""
    return RunFiles(site.state, ticket, ".update")


def _recall(
    updates: RunFiles, held: HeldModel, request_id: str, names: Collection[str]
) -> Recalled:
    """The file is found by its request, since a node tells two updates apart by their sizes only.

    A second sum over another update would show the difference between the two.
    """
    path = updates.path(request_id)
    if not path.exists():
        raise PeerError("this site keeps no update for a second sum; go on to a new round")
    if old := read_old_update(path):
        return old
    kept, fields = read_arrays(path)
    base = held.base_of_update(bytes.fromhex(fields["base"]))
    parts: dict[str, Arrays] = {"values": base.leaves(copy=False, library="numpy"), "aux": {}}
    for key, array in kept.leaves(copy=False, library="numpy").items():
        part, _, name = key.partition("/")
        parts[part][name] = array
    return Recalled(parts["values"], parts["aux"] or None, base)
