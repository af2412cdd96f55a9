"""Parcels to the nodes and back, through Flower's SuperLink.

Flower's timeout only ends the server's wait. The SuperLink delivers a message until its TTL is
over, which is 12 hours by default, and takes no reply after that. So each message's TTL is its
timeout: nobody gets a message that the server has given up, and a longer wait is not cut short.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, ErrorCode
from flwr.serverapp import Grid

from ..._base.checks import real
from ..._parties.steps import GONE, NoReply
from ._records import from_content, from_error

_LONGEST_TTL = 1e9  # seconds, or some 30 years. Flower has no message that lives for ever.


def ttl_for(timeout: float | None) -> float:
    if timeout is None:
        return _LONGEST_TTL
    return min(real("timeout", timeout, most=math.inf, above=True), _LONGEST_TTL)


def has_expired(message: Message) -> bool:
    """On a node: whether the server has surely stopped waiting for the reply.

    The SuperLink shuts out a node whose clock is ahead of its own by more than the tolerance.
    """
    about = message.metadata
    return time.time() - SYSTEM_TIME_TOLERANCE > about.created_at + about.ttl


def send(
    grid: Grid,
    contents: Mapping[int, RecordDict],
    message_type: str,
    timeout: float | None,
    group_id: str = "",
) -> Iterator[tuple[int, object]]:
    """Send each node its content, and yield the replies as `parcels_of` does."""
    # The SuperLink takes no message for a node that has signed off, and gives no reason for it.
    connected = set(grid.get_node_ids())
    for node in contents.keys() - connected:
        yield node, GONE
    messages = [
        Message(content, node, message_type, ttl=ttl_for(timeout), group_id=group_id)
        for node, content in contents.items()
        if node in connected
    ]
    if messages:
        replies = grid.send_and_receive(messages, timeout=timeout)
        yield from parcels_of(replies, [message.metadata for message in messages])


def parcels_of(
    replies: Iterable[Message], sent: Iterable[Metadata]
) -> Iterator[tuple[int, object]]:
    """Yield each node's id, with its parcel or a `NoReply`.

    The SuperLink answers for a node under its own id, so a reply is matched by the id of the
    message that it answers. The grid has written those into `sent`.
    """
    asked = {about.message_id: about.dst_node_id for about in sent if about.message_id}
    for reply in replies:
        node = asked.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)
        yield node, _reason(reply.error) if reply.has_error() else from_content(reply.content)


def _reason(error: Error) -> NoReply:
    reply = from_error(error)
    if error.code == ErrorCode.MESSAGE_UNAVAILABLE:
        return NoReply(f"{reply.reason} (A message's TTL is the timeout. A slow site needs more.)")
    return reply
