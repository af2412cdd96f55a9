"""The site's side in Flower."""

import traceback
from contextlib import ExitStack, suppress

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from ..._base.errors import PeerError, StorageError, UsageError
from ..._codec.parcel import Parcel, checked, field, json_field
from ..._node.guard import FAILED
from ..._node.site import Site
from .._site import JoinedRound, join, reason_for_server, reply_to
from .._steps import HELLO, KEY, PROTECT, log
from ._records import (
    failure,
    from_content,
    only_arrays,
    refusal,
    run_config_digest,
    task_of,
    to_content,
)
from ._simulation import WARNING_TEXT, is_simulated, simulated_site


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
        with ExitStack() as stack:
            try:
                simulated = self._simulation and is_simulated(context)
                if simulated:
                    site = stack.enter_context(simulated_site(context))
                else:
                    site = Site.load(config_path(context))
                joined = None
                if KEY not in message.content:
                    site.check_plain(message.metadata.message_type)
                else:
                    received = checked(from_content(message.content))
                    if field(received, "step") != PROTECT:
                        reply = _step(site, received, context, simulated=simulated)
                        return Message(to_content(reply), reply_to=message)
                    joined = self._join(site, received, message, context)
            except Exception as error:
                return refusal(message, reason_for_server(error))
            try:
                if joined is None:
                    return call_next(message, context)
                training = _is_training(message)
                message.content = RecordDict({k: v for k, v in message.content.items() if k != KEY})
                upload = self._protect(joined, call_next(message, context), training=training)
                return Message(to_content(upload), reply_to=message)
            except Exception:
                return _failed(site, joined, message)

    def _join(
        self, site: Site, received: Parcel, message: Message, context: Context
    ) -> JoinedRound:
        if field(received, "weighted_by_key") != self._weighted_by_key.encode():
            raise PeerError(
                f"this site weighs by {self._weighted_by_key!r}; "
                "give SecaggMod and the strategy the same weighted_by_key"
            )
        if self._weighted_by_key in json_field(received, "metrics", list):
            raise PeerError(f"{self._weighted_by_key!r} is the weight, and not sent as a metric")
        model = only_arrays(message.content) if _is_training(message) else {}
        task = task_of(message, run_config_digest(context))
        return join(site, received, task, model, message.metadata.group_id)

    def _protect(self, joined: JoinedRound, reply: Message, *, training: bool) -> Parcel:
        if reply.has_error():
            raise UsageError(f"the handler replied with an error: {reply.error.reason}")
        records = list(reply.content.metric_records.values())
        if len(records) != 1 or self._weighted_by_key not in records[0]:
            raise UsageError(f"a reply needs one MetricRecord, with {self._weighted_by_key!r}")
        values = only_arrays(reply.content) if training else {}
        return joined.protect(values, records[0][self._weighted_by_key], records[0])


def config_path(context: Context) -> str:
    # Only node_config is the site's own: run_config comes from whoever starts the run.
    path = context.node_config.get(KEY)
    if isinstance(path, str):
        return path
    if is_simulated(context):
        raise PeerError(
            "this node has no secagg setting; in Flower's simulation runtime, give SecaggMod and "
            "SecaggStrategy simulation=True"
        )
    raise UsageError("""start this SuperNode with --node-config "secagg='/path/site.json'\"""")


def _is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _step(site: Site, received: Parcel, context: Context, *, simulated: bool) -> Parcel:
    if received["step"] != HELLO:
        return reply_to(site, received)
    if simulated != ("simulation" in received):
        raise PeerError(
            "this node has only a throwaway key; give SecaggStrategy simulation=True too"
            if simulated
            else "this site has its own configuration, and takes no part in a simulation"
        )
    if simulated:
        log.warning(WARNING_TEXT)
    # A strategy cannot see the run's configuration, but must put it in each round's digest.
    return {**reply_to(site, received), "run_config": run_config_digest(context)}


def _failed(site: Site, joined: JoinedRound | None, message: Message) -> Message:
    log.exception("secagg: the task failed, and its result was not sent")
    with suppress(StorageError):
        site.keep_private(traceback.format_exc())
    try:
        if joined is not None and (upload := joined.fail()):
            return Message(to_content(upload), reply_to=message)
    except Exception:
        log.exception("secagg: the failure could not be recorded")
    return failure(message, FAILED)
