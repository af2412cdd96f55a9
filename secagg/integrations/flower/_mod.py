"""The site's side in Flower."""

import traceback
from contextlib import ExitStack
from functools import partial

from flwr.app import ArrayRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable

from ..._base.errors import RuleError, UsageError
from ..._codec.parcel import Parcel, checked, field, json_field
from ..._node.disclosure import FAILED
from ..._node.site_folder import SiteFolder
from ..._parties.abandoned import unless_abandoned
from ..._parties.arrays import as_arrays
from ..._parties.site_steps import (
    Arrival,
    JoinedRound,
    must_sort_keys,
    refusal_for,
    reply_to,
)
from ..._parties.steps import HELLO, KEY, PROTECT, NoReply, log, version_of
from ._carrier import has_expired
from ._records import (
    Model,
    as_reply,
    from_content,
    only_arrays,
    run_config_digest,
    shown_by,
    sort_keys,
    with_model,
    without_parcel,
)
from ._simulation import WARNING_TEXT, is_simulated, simulated_site

_TASK_FAILED = "secagg: the task failed, and its result was not sent"


class SecaggMod:
    """Replaces a ClientApp's replies with masked uploads, and refuses to send any other.

    Put it first in `ClientApp(mods=[...])`, so that it sees each reply last. The SuperNode names
    the site's configuration file: `--node-config "secagg='/path/site.json'"`.

    Args:
        weighted_by_key: the metric that holds a reply's weight, as in the strategy.
        simulation: lets the nodes of Flower's simulation runtime take part, with throwaway keys
            that protect nothing. A node that has a configuration file always follows it.
    """

    def __init__(self, *, weighted_by_key: str = "num-examples", simulation: bool = False) -> None:
        self._weighted_by_key, self._simulation = weighted_by_key, simulation

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        # Flower sends an exception's text to the server, so none may escape.
        with unless_abandoned(partial(has_expired, message)), ExitStack() as stack:
            try:
                simulated = self._simulation and is_simulated(context)
                if simulated:
                    site = stack.enter_context(simulated_site(context))
                else:
                    site = SiteFolder.load(config_path(context))
                if KEY not in message.content:
                    site.check_plain(message.metadata.message_type)
                    return _run_plain(site, message, context, call_next)
                received = checked(from_content(message.content))
                if field(received, "step") != PROTECT:
                    return as_reply(message, _step(site, received, context, simulated=simulated))
                arrival = Arrival(site, received)
                stack.enter_context(arrival.one_at_a_time())
                joined = self._join(site, arrival, received, message, context)
            except Exception as error:
                return as_reply(message, refusal_for(error))
            if not isinstance(joined, JoinedRound):  # The message is a repeat.
                return as_reply(message, joined)
            try:
                reply = self._protect(joined, message, call_next(message, context))
            except (Exception, SystemExit) as error:
                log.exception(_TASK_FAILED)
                reply = joined.fail(error)
            return as_reply(message, reply)

    def _join(
        self,
        site: SiteFolder,
        arrival: Arrival,
        received: Parcel,
        message: Message,
        context: Context,
    ) -> JoinedRound | Parcel | NoReply:
        """Check the round, and leave in the message only what its digest covers."""
        if field(received, "weighted_by_key") != self._weighted_by_key.encode():
            raise RuleError(
                f"this site weighs by {self._weighted_by_key!r}; "
                "give SecaggMod and the strategy the same weighted_by_key"
            )
        if self._weighted_by_key in json_field(received, "metrics", list):
            raise RuleError(f"{self._weighted_by_key!r} is the weight, and not sent as a metric")
        trains = _is_training(message)
        message.content = without_parcel(message.content)
        model = _take_model(arrival, received, message)
        shown = shown_by(message, run_config_digest(context), has_model=bool(model))
        if site.rules is not None:  # No version binds the order of the run's configuration.
            sort_keys(context.run_config)
        if must_sort_keys(site, received):
            sort_keys(message.content)
            for record in message.content.values():
                if not isinstance(record, ArrayRecord):  # Every version binds the arrays' order.
                    sort_keys(record)
        return arrival.join(shown, model, trains=trains)

    def _protect(self, joined: JoinedRound, message: Message, reply: Message) -> Parcel | NoReply:
        if reply.has_error():
            raise UsageError(f"the handler replied with an error: {reply.error.reason}")
        records = list(reply.content.metric_records.values())
        if len(records) != 1 or self._weighted_by_key not in records[0]:
            raise UsageError(f"a reply needs one MetricRecord, with {self._weighted_by_key!r}")
        values = only_arrays(reply.content) if _is_training(message) else {}
        return joined.protect(values, records[0][self._weighted_by_key], records[0])


def config_path(context: Context) -> str:
    # Only node_config is the site's own: run_config comes from whoever starts the run.
    path = context.node_config.get(KEY)
    if isinstance(path, str):
        return path
    if is_simulated(context):
        raise RuleError(
            "this node has no secagg setting; in Flower's simulation runtime, give SecaggMod and "
            "SecaggStrategy simulation=True"
        )
    raise UsageError("""start this SuperNode with --node-config "secagg='/path/site.json'\"""")


def _is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _take_model(arrival: Arrival, received: Parcel, message: Message) -> Model:
    """Return the round's model, if it has one, and put it in the message for the handler."""
    if version_of(received) < 3:  # These bind the arrays' bytes, as they came.
        return only_arrays(message.content) if _is_training(message) else {}
    if arrival.has_patch:
        model = arrival.patched_model().leaves(copy=False, library="numpy")
    elif _is_training(message) or "model" in received:
        model = as_arrays(only_arrays(message.content))
    else:
        if any(message.content.array_records.values()):
            arrival.report_other_tensors()
        return {}
    # A whole model is written anew too, as the digest covers its values and not their layout.
    message.content = with_model(message.content, model)
    return model


def _step(site: SiteFolder, received: Parcel, context: Context, *, simulated: bool) -> Parcel:
    if received["step"] != HELLO:
        return reply_to(site, received)
    if simulated != ("simulation" in received):
        raise RuleError(
            "this node has only a throwaway key; give SecaggStrategy simulation=True too"
            if simulated
            else "this site has its own configuration, and takes no part in a simulation"
        )
    if simulated:
        log.warning(WARNING_TEXT)
    # A strategy cannot see the run's configuration, but must put it in each round's digest.
    return {**reply_to(site, received), "run_config": run_config_digest(context)}


def _run_plain(
    site: SiteFolder, message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """Run a task that the site lets out in the clear. The cause of a failure still stays here."""
    try:
        return call_next(message, context)
    except Exception:
        log.exception(_TASK_FAILED)
        site.keep_private(traceback.format_exc())
        return as_reply(message, NoReply(FAILED))
