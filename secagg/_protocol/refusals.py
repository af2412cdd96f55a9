"""The errors with which a node turns down a follow-up that could expose an update."""

from .._base.errors import PeerError


def refusal(reason: str) -> PeerError:
    return PeerError(f"refused, and nothing released: {reason}; check the aggregator")


def second_list() -> PeerError:
    return refusal("this node has signed another survivor list, and two could expose an update")
