"""An experiment's terms: the agreed ones, or those that its options describe."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._base.checks import quoted
from .._base.errors import UsageError
from .._base.files import PathLike
from .._link.remote import RemoteSites, throwaway_server
from .._parties.terms_option import as_terms, check_one_source
from .._protocol.agreement import options_of
from .._protocol.identity import Identity, PublicIdentity
from .._protocol.session import Terms
from .._schemes.registry import SCHEMES

PLAIN = "plain"  # as a scheme: the same run without protection


def terms_of(
    sites: RemoteSites | Sequence[str], given: PathLike | Terms | None, options: Mapping[str, Any]
) -> Terms:
    """`sites` are remote, or the names of sites to simulate. `options` are those of `Terms`.

    A plain run has terms too, so that its rounds fail where secure ones would.
    """
    if options["scheme"] not in (*SCHEMES, PLAIN):
        raise UsageError(f"scheme must be one of {', '.join((*SCHEMES, PLAIN))}")
    if options["scheme"] == PLAIN:
        options = {name: value for name, value in options.items() if name != "scheme"}
    agreed = None if given is None else as_terms(given)
    if isinstance(sites, RemoteSites) and sites.terms is not None:
        if agreed not in (None, sites.terms):
            raise UsageError("the experiment and its sites have different terms; pass terms= once")
        agreed = sites.terms
    check_one_source(agreed, None, options)
    if agreed is not None:
        _check_roster(sites, agreed)
        return agreed
    if isinstance(sites, RemoteSites):
        return Terms(sites.roster, sites.identity.public, **options)
    # These keys only let the options be checked now. A simulation makes its own as it runs.
    nodes = [Identity.generate(name).public for name in sites]
    return Terms(nodes, throwaway_server(sites).public, **options)


def with_keys(terms: Terms, nodes: Iterable[PublicIdentity], server: PublicIdentity) -> Terms:
    """The same options, for the same names with other keys."""
    return Terms(nodes, server, **options_of(terms))


def _check_roster(sites: RemoteSites | Sequence[str], terms: Terms) -> None:
    names = sorted(node.name for node in terms.nodes)
    if not isinstance(sites, RemoteSites):
        if sorted(sites) != names:
            raise UsageError(f"the terms name {quoted(names)}; give data for exactly those sites")
    elif sorted(terms.nodes, key=lambda node: node.name) != list(sites.roster):
        raise UsageError(
            f"the roster is not that of the terms, which name {quoted(names)}; give RemoteSites "
            "terms= in place of roster="
        )
