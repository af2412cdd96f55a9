"""Where a study's sites are."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from typing import Any

from .._base.errors import UsageError
from .._base.files import PathLike
from .._parties.terms_option import as_terms, check_one_source
from .._protocol.identity import Identity, PublicIdentity
from .._protocol.session import Terms

SiteExchange = Callable[[dict[Any, bytes]], Iterable[tuple[Any, bytes | str]]]


class RemoteSites:
    """Sites on other machines. Give it to `Study.run` or `Experiment` in place of the data.

    For the first each site is a `PinnedSite`, and for the second a `StudySite`.

    Args:
        exchange: sends `{address: message}`, and yields `(address, reply)` for each site that
            answers in time. In place of a reply it may yield a str that says what went wrong. It
            is free to send a message more than once.
        identity: the server's key file, or its `Identity`.
        terms: the terms that the sites have accepted, or their file.
        roster: in place of `terms`, each site's public key file or `PublicIdentity`. The
            experiment's options, from `scheme` to `groups`, must then match the sites' terms. Terms
            with a handshake cannot be given in this way.
        addresses: returns the addresses that are connected now, and is called before each round.
            By default a site's address is its name.

    Raises:
        UsageError: an argument has the wrong type, or both `terms` and `roster` are given.
        StorageError: a file is missing or damaged.
    """

    def __init__(
        self,
        exchange: SiteExchange,
        *,
        identity: PathLike | Identity,
        terms: PathLike | Terms | None = None,
        roster: Iterable[PathLike | PublicIdentity] | None = None,
        addresses: Callable[[], Iterable[Hashable]] | None = None,
    ) -> None:
        if not callable(exchange):
            raise UsageError("exchange must be a function of {address: message}")
        if addresses is not None and not callable(addresses):
            raise UsageError("addresses must be a function that returns the connected addresses")
        check_one_source(terms, roster, {})
        self.exchange = exchange
        self.identity = identity if isinstance(identity, Identity) else Identity.load(identity)
        self.terms = None if terms is None else as_terms(terms)
        if self.terms is not None:
            roster = self.terms.nodes
        if not isinstance(roster, Iterable):
            raise UsageError(
                "pass the agreed terms=, or else roster must list the sites' key files"
            )
        publics = (p if isinstance(p, PublicIdentity) else PublicIdentity.load(p) for p in roster)
        self.roster = tuple(sorted(publics, key=lambda public: public.name))
        self.names = tuple(public.name for public in self.roster)
        self.addresses = addresses or (lambda: self.names)


def throwaway_server(site_names: Sequence[str]) -> Identity:
    names = (f"hub{number}" for number in count())
    return Identity.generate(next(name for name in names if name not in site_names))
