"""The site's side in Flower."""

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from ..._base.errors import PeerError, UsageError
from .._envelope import HELLO, KEY, PROTECT, Envelope, checked, field
from .._site import SEE_SITE_LOG, JoinedRound, Site, log, reason_for_server
from ._records import from_content, only_arrays, run_config_digest, task_of, to_content


class SecaggMod:
    """Replaces a ClientApp's replies with masked uploads, and refuses to send any other.

    Put it first in `ClientApp(mods=[...])`, so that it sees each reply last. The SuperNode names
    the site's configuration file: `--node-config "secagg='/path/site.json'"`.
    `weighted_by_key` is the metric that holds a reply's weight, as in the strategy.
    """

    def __init__(self, *, weighted_by_key: str = "num-examples") -> None:
        self._weighted_by_key = weighted_by_key

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        # Flower sends an exception's text to the server, so none may escape.
        try:
            site = _site(context)
            joined = None
            if KEY not in message.content:
                site.check_plain(message.metadata.message_type)
            else:
                received = checked(from_content(message.content))
                if field(received, "step") != PROTECT:
                    return Message(to_content(_step(site, received, context)), reply_to=message)
                joined = self._join(site, received, message, context)
        except Exception as error:
            return _failure(message, ErrorCode.MOD_FAILED_PRECONDITION, reason_for_server(error))
        try:
            if joined is None:
                return call_next(message, context)
            training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
            message.content = RecordDict({k: v for k, v in message.content.items() if k != KEY})
            upload = self._protect(joined, call_next(message, context), training=training)
            return Message(to_content(upload), reply_to=message)
        except Exception:
            log.exception("secagg: the task failed, and nothing was sent")
            return _failure(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, SEE_SITE_LOG)

    def _join(
        self, site: Site, received: Envelope, message: Message, context: Context
    ) -> JoinedRound:
        if field(received, "weighted_by_key") != self._weighted_by_key.encode():
            raise PeerError(
                f"this site weighs by {self._weighted_by_key!r}; "
                "give SecaggMod and the strategy the same weighted_by_key"
            )
        joined = site.join(received, task_of(message, run_config_digest(context)))
        if self._weighted_by_key in joined.metric_names:
            raise PeerError(f"{self._weighted_by_key!r} is the weight, and not sent as a metric")
        return joined

    def _protect(self, joined: JoinedRound, reply: Message, *, training: bool) -> Envelope:
        if reply.has_error():
            raise UsageError(f"the handler replied with an error: {reply.error.reason}")
        records = list(reply.content.metric_records.values())
        if len(records) != 1 or self._weighted_by_key not in records[0]:
            raise UsageError(f"a reply needs one MetricRecord, with {self._weighted_by_key!r}")
        values = only_arrays(reply.content) if training else {}
        return joined.protect(values, records[0][self._weighted_by_key], records[0])


def _site(context: Context) -> Site:
    # Only node_config is the site's own: run_config comes from whoever starts the run.
    path = context.node_config.get(KEY)
    if not isinstance(path, str):
        raise UsageError("""start this SuperNode with --node-config "secagg='/path/site.json'\"""")
    return Site(path)


def _step(site: Site, received: Envelope, context: Context) -> Envelope:
    reply = site.reply(received)
    if received["step"] == HELLO:
        # A strategy cannot see the run's configuration, but must put it in each round's digest.
        reply["run_config"] = run_config_digest(context)
    return reply


def _failure(message: Message, code: int, reason: str) -> Message:
    return Message(Error(code, f"secagg: {reason}"), reply_to=message)
