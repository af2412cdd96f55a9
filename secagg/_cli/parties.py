"""Setting up by hand: identities, the session, and each node's file."""

import os
from argparse import Namespace

from .. import Identity, Node, Session
from .._base.errors import UsageError
from .._base.files import names_a_folder
from .._node.site_folder import SiteFolder
from .._protocol import hybrid
from .._protocol.session import Terms
from . import agreement
from .arguments import Commands, Parser, add_command
from .outputs import check_output, file_stem
from .terminal import say


def declare_identity(commands: Commands) -> None:
    parser = add_command(commands, "identity", _identity, "make the aggregator's keys")
    parser.add_argument("name", help="how the other parties will know you")
    parser.add_output(
        "STEM.key, which is private; STEM.pub goes beside it. Any other STEM, by default the name, "
        "gives STEM.identity and STEM.public",
        required=False,
        metavar="STEM.key",
    )


def _identity(arguments: Namespace) -> None:
    identity = Identity.generate(arguments.name)
    stem = arguments.out or file_stem(identity.name)
    if os.path.isdir(stem) and names_a_folder(stem):
        stem += file_stem(identity.name)
    private, public = f"{stem}.identity", f"{stem}.public"
    if arguments.out and arguments.out.endswith(".key"):
        private, public = stem, f"{stem.removesuffix('.key')}.pub"
    for path in (private, public):
        check_output(path, force=arguments.force)
    identity.save(private, overwrite=arguments.force)
    identity.public.save(public, overwrite=arguments.force)
    say(f"wrote {private} (keep it private) and {public} (send it to the others)")
    say(f"fingerprint: {identity.public.fingerprint}")


def declare_session(commands: Commands) -> None:
    parser = add_command(commands, "session", _session, "start a run of rounds under the terms")
    parser.add_files("nodes", "PUB", "without terms: each node's .pub")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--terms", metavar="FILE", help="the terms that the sites accepted")
    source.add_argument("--aggregator", metavar="FILE", help="without terms: its .pub file")
    agreement.add_options(parser, min_nodes="3")
    parser.add_output("the session, which is public")


def _session(arguments: Namespace) -> None:
    inputs = [*arguments.nodes, arguments.aggregator, arguments.modulus, arguments.terms]
    check_output(arguments.out, force=arguments.force, inputs=inputs)
    options = agreement.options(arguments)
    if arguments.terms is None:
        session = Session(*agreement.parties(arguments), **options)
    elif arguments.nodes or options:
        raise UsageError("the terms fix the roster and every option; give --terms and -o alone")
    else:
        session = Terms.load(arguments.terms).new_session()
    session.save(arguments.out, overwrite=arguments.force)
    say(f"wrote {arguments.out}")
    _show(session)


def declare_node(commands: Commands) -> None:
    parser = add_command(commands, "node", _node, "join a session: make a node's file")
    parser.add_file("--session", "the session")
    owner = parser.add_mutually_exclusive_group(required=True)
    owner.add_argument("--site", metavar="FILE", help="your site, whose rules the node enforces")
    owner.add_argument("--identity", metavar="FILE", help="your key, for a node without rules")
    parser.add_argument("--fingerprint", metavar="HEX", help="refuse a session with another")
    # No --force: a node that forgets its rounds could be made to use a mask twice.
    parser.add_argument(
        "-o", "--out", metavar="FILE", help="with --identity: the node's file; never copy it"
    )


def _node(arguments: Namespace) -> None:
    if arguments.site and arguments.out:
        raise UsageError("a site keeps its nodes' files in its state folder; leave out -o")
    if not arguments.site and not arguments.out:
        arguments.parser.error("--identity needs -o, the node's file to make")
    session, path = Session.load(arguments.session), arguments.out
    if arguments.fingerprint is not None:
        agreement.check_fingerprint(arguments.session, session.fingerprint, arguments.fingerprint)
    if session.handshake:
        hybrid.check_available()
    if arguments.site:
        path = load_site(arguments.site).create_node(session)
    else:
        Node.create(path, session, Identity.load(arguments.identity))
    say(f"wrote {path} (keep it private; never copy it or restore it from a backup)")
    _show(session)


def open_site(path: str) -> SiteFolder:
    """A site that only commands use is never greeted, so each command erases its old keys."""
    site = SiteFolder.load(path)
    site.erase_old_keys()
    return site


def load_site(path: str) -> SiteFolder:
    """For the file commands, which could not enforce the older form of a site's policy."""
    site = open_site(path)
    if site.config.terms is None:
        raise UsageError(f"{path} has accepted no terms yet; do so with `secagg accept`")
    return site


def add_own_node(parser: Parser, *, required: bool = True) -> None:
    owner = parser.add_mutually_exclusive_group(required=required)
    owner.add_argument("--site", metavar="FILE", help="your site; it needs --session")
    owner.add_argument("--node", metavar="FILE", help="in place of a site: your node's file")
    parser.add_argument("--session", metavar="FILE", help="with --site: the session")


def own_node(arguments: Namespace) -> tuple[Node, list[str]]:
    """The node that the options of `add_own_node` name, and its files, which are no outputs."""
    if (arguments.site is None) != (arguments.session is None):
        arguments.parser.error("--site and --session go together")
    if arguments.site is None:
        return Node.open(arguments.node), [arguments.node]
    site = load_site(arguments.site)
    files = [arguments.site, arguments.session, str(site.config.identity), str(site.state)]
    return site.open_node(Session.load(arguments.session)), files


def _show(session: Session) -> None:
    agreement.show_roster(session)
    say(f"terms: {session.terms_fingerprint}")
    say(f"fingerprint: {session.fingerprint}")
