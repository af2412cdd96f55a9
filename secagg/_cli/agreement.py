"""The roster and the options that terms and sessions share: their flags, and reading them out."""

import re
from argparse import Namespace
from typing import Any

from .._base.errors import UsageError
from .._base.files import read_file
from .._protocol.agreement import Agreement
from .._protocol.identity import PublicIdentity
from .._protocol.sparse import SparseGraph
from .._protocol.sum_tags import has_sum_tags
from .._schemes.jl.modulus import RSA_2048
from .arguments import Parser, fraction, given, whole
from .terminal import say

_PLAIN_OPTIONS = ("handshake", "scheme", "threshold", "min_nodes", "colluders", "groups")


def add_options(parser: Parser, *, min_nodes: str) -> None:
    parser.add_argument(
        "--handshake",
        action="store_true",
        default=None,  # so that `given` passes over it
        help="fresh post-quantum keys for each run, and sums that the sites can check (advised)",
    )
    parser.add_scheme()
    parser.add_argument(
        "--threshold",
        type=fraction,
        metavar="FRACTION",
        help="finish rounds while more than this share of the cohort is left (2/3 is advised)",
    )
    parser.add_argument(
        "--min-nodes", type=whole, metavar="N", help=f"the smallest sum (default: {min_nodes})"
    )
    parser.add_argument(
        "--colluders", type=whole, metavar="N", help="how many nodes may side with the aggregator"
    )
    parser.add_argument(
        "--group",
        nargs="+",
        action="append",
        dest="groups",
        metavar="NAME",
        help="nodes that only ever count together; repeat it until each node is in one",
    )
    parser.add_argument(
        "--sparse",
        type=fraction,
        nargs=2,
        metavar=("CORRUPT", "DROPPING"),
        help="mask with neighbours only, given the shares of nodes that may collude and drop out",
    )
    parser.add_argument("--modulus", metavar="FILE", help="Joye-Libert's N, in decimal digits")


def options(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `Session` or `Terms` that were given."""
    chosen = given(arguments, *_PLAIN_OPTIONS)
    if arguments.sparse:
        corrupt, dropping = map(float, arguments.sparse)
        chosen["sparse"] = SparseGraph(corrupt=corrupt, dropping=dropping)
    if arguments.modulus:
        chosen["modulus"] = _read_modulus(arguments.modulus)
    return chosen


def parties(arguments: Namespace) -> tuple[list[PublicIdentity], PublicIdentity]:
    """The nodes and the aggregator. `*.pub` may well name the aggregator's file too."""
    aggregator = PublicIdentity.load(arguments.aggregator)
    return [
        key for key in map(PublicIdentity.load, arguments.nodes) if key != aggregator
    ], aggregator


def _read_modulus(path: str) -> int:
    try:
        return int("".join(read_file(path).decode("utf-8-sig").split()))
    except ValueError:
        raise UsageError(f"{path} should hold the modulus in decimal digits alone") from None


def check_fingerprint(path: str, actual: str, expected: str) -> None:
    if re.sub(r"[\s:-]", "", expected).lower() != actual:
        raise UsageError(
            f"{path} has the fingerprint {actual}, not the one given; compare it with the other "
            "parties before you use this file"
        )


def show_roster(agreed: Agreement) -> None:
    for node in agreed.nodes:
        say(f"node {node.name}: {node.fingerprint}")
    say(f"aggregator {agreed.aggregator.name}: {agreed.aggregator.fingerprint}")


def show_options(agreed: Agreement) -> None:
    """Every option in plain words, and what the options leave open."""
    size, sparse = len(agreed.nodes), agreed.sparse
    say(f"scheme: {agreed.scheme}")
    say(f"handshake: {_handshake_in_words(agreed)}")
    say(f"min nodes: every sum covers at least {agreed.min_nodes} of the {size} nodes")
    if agreed.threshold is not None:
        say(f"threshold: a round finishes while over {agreed.threshold:.1%} of its cohort answers")
    elif not sparse:
        say("threshold: none, so a round needs its whole cohort")
    if sparse:
        say(
            f"sparse: nodes mask with neighbours only, which holds while at most "
            f"{float(sparse.corrupt):.1%} collude and {float(sparse.dropping):.1%} drop out"
        )
    say(f"colluders: {agreed.colluders} of the nodes may side with the aggregator")
    for group in agreed.groups:
        say(f"group, which only ever counts whole: {', '.join(group)}")
    if agreed.min_nodes < size and not agreed.groups:
        say(
            "caution: the aggregator can repeat a round without one node, and subtract the two "
            "sums to get that node's update. Groups, or min nodes at the whole roster, prevent it"
        )
    if min([agreed.min_nodes, *map(len, agreed.groups)]) == 2:
        say("caution: in a sum of two nodes, each can work out the other's update")
    if agreed.modulus not in (None, RSA_2048):
        say("caution: the modulus is not the default, and whoever chose it may know its factors")


def _handshake_in_words(agreed: Agreement) -> str:
    if not agreed.handshake:
        return (
            "none, so a stolen .key file opens that node's recorded uploads, and the nodes cannot "
            "check a sum"
        )
    fresh_keys = "each run starts with fresh post-quantum keys"
    if has_sum_tags(agreed):
        return f"{fresh_keys}, and the nodes can check each sum"
    return f"{fresh_keys}, but the nodes cannot check {agreed.scheme} sums"
