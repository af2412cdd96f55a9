"""What a site's configuration leads to: its rules or, in version 1, the roster that it trusts."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.errors import PeerError, StorageError
from .._base.files import read_file, write_file
from .._protocol.session import Session
from .failures import make_folder
from .ledger import Budget
from .rules import Rules
from .site_config import SiteConfig

# Operators' logging set-ups know a site's warnings by this name.
log = logging.getLogger("secagg.integrations")


def rules_of(config: SiteConfig) -> Rules | None:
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
        budget=_budget(config.budget or {}, config.state) if has_budget else None,
    )


def _budget(settings: Mapping[str, Any], state: Path) -> Budget:
    """`Budget` makes a missing ledger, which is right only the first time."""
    make_folder(state)
    note, ledger = state / "ledger-made.txt", settings["ledger"]
    if note.exists() and not ledger.exists():
        raise StorageError(
            f"the site's ledger is not at {ledger}; put it there, as a new one would forget what "
            f"is spent. For new data that need a new ledger, remove {note}"
        )
    budget = Budget(**settings)
    write_once(note, b"This site has a privacy ledger. It never makes a second by itself.\n")
    return budget


def write_once(path: Path, content: bytes) -> None:
    try:
        if not path.exists():
            write_file(path, content, private=True)
    except StorageError:
        if not path.exists():  # otherwise another process was first
            raise


def check_roster(config: SiteConfig, session: Session, *, announce: bool) -> None:
    offered = session.roster_fingerprint
    trusted = config.roster or _first_roster(config.state, offered)
    if offered != trusted:
        raise PeerError(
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
    make_folder(state)
    path = state / "roster.json"
    write_once(path, as_json({"version": 1, "roster": offered}))
    try:
        match json.loads(read_file(path)):
            case {"version": 1, "roster": str(kept)}:
                return kept
    except ValueError:
        pass
    raise StorageError(f'{path} is damaged; set "roster" in the site\'s configuration')


def as_json(settings: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()
