"""What a site's configuration leads to: its rules or, in version 1, the roster that it trusts."""

import json
import logging
from pathlib import Path

from .._base.errors import RuleError, StorageError
from .._base.files import read_file, write_file, write_once
from .._base.system import system
from .._protocol.session import Session
from .accounting import Cost
from .ledger import Budget, ledger_id
from .rules import Rules
from .site_config import SiteConfig, as_json, read_settings
from .site_runs import Runs

# Operators' logging set-ups know a site's warnings by this name.
log = logging.getLogger("secagg.integrations")


def rules_of(config: SiteConfig, path: Path) -> Rules | None:
    """The rules in the configuration file at `path`."""
    if config.version == 1:
        return None
    # Until it has accepted terms the site joins nothing, and a budget cannot be made without them.
    has_budget = config.budget is not None and config.terms is not None
    return Rules(
        terms=config.terms,
        clip=config.clip,
        max_weight=config.max_weight,
        validation_ratio=config.validation_ratio,
        sums=config.sums,
        max_failures=config.max_failures,
        max_key_days=config.max_key_days,
        budget=_budget(config, path) if has_budget else None,
    )


def check_cost(config: SiteConfig, path: Path, cost: Cost) -> None:
    """Raise `PeerError` if the site has a budget that cannot pay for it. It needs no terms."""
    if config.budget is not None:
        _budget(config, path).check(cost)


def _budget(config: SiteConfig, path: Path) -> Budget:
    """`Budget` makes a missing ledger, which is right only the first time.

    The configuration remembers that there is one, as the state folder may be lost with the ledger.
    """
    settings = dict(config.budget or {})
    ledger, note = settings["ledger"], config.state / "ledger-made.txt"
    way_out = (
        "put it there, as a new one would forget what is spent. For new data that need a new "
        f'ledger, take "ledger_id" out of {path}, and remove {note}'
    )
    if (config.ledger_id is not None or note.exists()) and not ledger.exists():
        raise StorageError(f"the site's ledger is not at {ledger}; {way_out}")
    Runs(config.state).prepare()
    budget = Budget(**settings)
    if config.ledger_id is None:
        _remember_ledger(path, ledger_id(budget), was_in_use=note.exists())
    elif config.ledger_id != ledger_id(budget):
        raise StorageError(f"{ledger} is not the site's own ledger; find that one and {way_out}")
    write_once(note, b"This site has a privacy ledger. It never makes a second by itself.\n")
    return budget


def _remember_ledger(path: Path, own_id: str, *, was_in_use: bool) -> None:
    settings = read_settings(path) | {"ledger_id": own_id}
    try:
        is_private = system.is_private(path)
        write_file(path.resolve(), as_json(settings), private=is_private, overwrite=True)
    except StorageError as error:
        advice = (
            f'add "ledger_id": "{own_id}" to it by hand. Without that, the site would start again '
            "at an epsilon of zero if its state folder were lost"
        )
        if not was_in_use:
            raise StorageError(f"{error}; {advice}") from None
        log.warning("secagg: %s; %s", error, advice)


def check_roster(config: SiteConfig, session: Session, *, announce: bool) -> None:
    offered = session.roster_fingerprint
    trusted = config.roster or _first_roster(config.state, offered)
    if offered != trusted:
        raise RuleError(
            f"the server's roster has the fingerprint {offered}, but this site trusts "
            f'{trusted}; if the change is agreed, set "roster" in the site\'s configuration'
        )
    if announce and config.roster is None:
        log.warning(
            "secagg: no roster is configured, so this site trusts and keeps the first that it "
            "saw: %s, of sites %s. Compare it with the other sites' by a route that avoids the "
            'server, then set it as "roster".',
            trusted,
            [node.name for node in session.nodes],
        )


def _first_roster(state: Path, offered: str) -> str:
    Runs(state).prepare()
    path = state / "roster.json"
    write_once(path, as_json({"version": 1, "roster": offered}))
    try:
        match json.loads(read_file(path)):
            case {"version": 1, "roster": str(kept)}:
                return kept
    except ValueError:
        pass
    raise StorageError(f'{path} is damaged; set "roster" in the site\'s configuration')
