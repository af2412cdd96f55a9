"""Setting up: identities, the session, and each node's file."""

import os
import re
from argparse import Namespace

from .. import Identity, Node, PublicIdentity, Session, SparseGraph
from .._base.errors import UsageError
from .._base.files import read_file
from .arguments import Commands, add_command, fraction, given, whole
from .outputs import check_output, file_stem
from .terminal import say


def declare_identity(commands: Commands) -> None:
    parser = add_command(commands, "identity", _identity, "make a party's keys")
    parser.add_argument("name", help="how the other parties will know you")
    parser.add_output(
        "write STEM.identity (private) and STEM.public (default: the name)",
        required=False,
        metavar="STEM",
    )


def _identity(arguments: Namespace) -> None:
    identity = Identity.generate(arguments.name)
    stem = arguments.out or file_stem(identity.name)
    if os.path.isdir(stem) and stem.endswith(os.sep):
        stem += file_stem(identity.name)
    private, public = f"{stem}.identity", f"{stem}.public"
    for path in (private, public):
        check_output(path, force=arguments.force)
    identity.save(private, overwrite=arguments.force)
    identity.public.save(public, overwrite=arguments.force)
    say(f"wrote {private} (keep it private) and {public} (send it to the others)")
    say(f"fingerprint: {identity.public.fingerprint}")


def declare_session(commands: Commands) -> None:
    parser = add_command(commands, "session", _session, "fix the roster and the policy")
    parser.add_argument("nodes", nargs="+", metavar="PUBLIC", help="each node's .public file")
    parser.add_file("--aggregator", "the aggregator's .public file")
    parser.add_scheme()
    parser.add_argument(
        "--threshold",
        type=fraction,
        metavar="FRACTION",
        help="finish rounds while more than this share of the cohort is left (2/3 is advised)",
    )
    parser.add_argument(
        "--min-nodes", type=whole, default=3, metavar="N", help="the smallest sum (default: 3)"
    )
    parser.add_argument(
        "--sparse",
        type=fraction,
        nargs=2,
        metavar=("CORRUPT", "DROPPING"),
        help="mask with neighbours only, given the shares of nodes that may collude and drop out",
    )
    parser.add_argument("--modulus", metavar="FILE", help="Joye-Libert's N, in decimal digits")
    parser.add_output("the session, which is public")


def _session(arguments: Namespace) -> None:
    inputs = [*arguments.nodes, arguments.aggregator, arguments.modulus]
    check_output(arguments.out, force=arguments.force, inputs=inputs)
    sparse = None
    if arguments.sparse:
        corrupt, dropping = map(float, arguments.sparse)
        sparse = SparseGraph(corrupt=corrupt, dropping=dropping)
    session = Session(
        [PublicIdentity.load(path) for path in arguments.nodes],
        PublicIdentity.load(arguments.aggregator),
        **given(arguments, "scheme"),
        threshold=arguments.threshold,
        min_nodes=arguments.min_nodes,
        sparse=sparse,
        modulus=_read_modulus(arguments.modulus) if arguments.modulus else None,
    )
    session.save(arguments.out, overwrite=arguments.force)
    say(f"wrote {arguments.out}")
    _show_roster(session)


def _read_modulus(path: str) -> int:
    try:
        return int("".join(read_file(path).decode("utf-8-sig").split()))
    except ValueError:
        raise UsageError(f"{path} should hold the modulus in decimal digits alone") from None


def declare_node(commands: Commands) -> None:
    parser = add_command(commands, "node", _node, "join a session: make a node's file")
    parser.add_file("--session", "the session")
    parser.add_file("--identity", "your .identity file")
    parser.add_argument("--fingerprint", metavar="HEX", help="refuse a session with another")
    # No --force: a node that forgets its rounds could be made to use a mask twice.
    parser.add_argument(
        "-o", "--out", required=True, metavar="FILE", help="the node's file; never copy it"
    )


def _node(arguments: Namespace) -> None:
    session = Session.load(arguments.session)
    expected = arguments.fingerprint
    if expected is not None and re.sub(r"[\s:-]", "", expected).lower() != session.fingerprint:
        raise UsageError(
            f"{arguments.session} has the fingerprint {session.fingerprint}, not the one given; "
            "compare it with the other parties before you use this session"
        )
    Node.create(arguments.out, session, Identity.load(arguments.identity))
    say(f"wrote {arguments.out} (keep it private; never copy it or restore it from a backup)")
    _show_roster(session)


def _show_roster(session: Session) -> None:
    for node in session.nodes:
        say(f"node {node.name}: {node.fingerprint}")
    say(f"aggregator {session.aggregator.name}: {session.aggregator.fingerprint}")
    say(f"fingerprint: {session.fingerprint}")
