"""A site as it stands on disk: its configuration, its key, its rules and a node for each run."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._base.checks import instance
from .._base.errors import PeerError, RuleError, SecaggError, StorageError, UsageError
from .._base.files import PathLike, as_path, write_file, write_once
from .._base.system import system
from .._base.unpicklable import Unpicklable
from .._protocol import hybrid
from .._protocol.agreement import differences, options_in_words
from .._protocol.algorithms import check_round_algorithms
from .._protocol.identity import Identity, PublicIdentity, check_signing_keys, sign
from .._protocol.session import Session, Terms
from . import guard
from .accounting import Cost
from .failures import Failures
from .log import Release
from .node import Node
from .node_file import NodeFile
from .rules import Rules
from .site_config import POLICY, SiteConfig, as_json, read_settings
from .site_policy import check_cost, check_roster, rules_of
from .site_runs import Runs, is_ticket

log = logging.getLogger("secagg.integrations")


class SiteFolder(Unpicklable):
    """Keeps nothing in memory between messages: all is in the state folder."""

    _instead = "pass the path of its configuration file"

    def __init__(self, config: SiteConfig, rules: Rules | None, path: Path | None, /) -> None:
        """Get one from `load`, `create` or `throwaway`. Only a throwaway site has no `path`."""
        self.config, self.rules, self.state, self._path = config, rules, config.state, path
        self.runs = Runs(config.state, path)
        self._identity = Identity.load(config.identity)
        self._failures = Failures(config.state, self._identity.name)

    @classmethod
    def load(cls, path: PathLike) -> "SiteFolder":
        config, absolute = SiteConfig.load(path), as_path(path).absolute()
        return cls(config, rules_of(config, absolute), absolute)

    @classmethod
    def create(cls, path: PathLike, name: str, **settings: Any) -> "SiteFolder":
        """Write a strict configuration, and a new key beside it. Nothing is overwritten."""
        identity, target = Identity.generate(name), as_path(path).absolute()
        # A site's name is the user's text, so only a harmless one becomes a file's name.
        is_harmless = re.fullmatch(r"\w[\w.-]*", name) and not system.is_device_name(name)
        stem = name if is_harmless else target.stem
        defaults = {"version": 2, "identity": f"{stem}.key", "state": f"{stem}-state"}
        settings = defaults | _without_none(settings)
        key = SiteConfig.parse(settings, path).identity
        files = {
            key: identity.to_bytes(),
            key.with_suffix(".pub"): identity.public.to_bytes(),
            target: as_json(settings),
        }
        if len(files) < 3:
            raise UsageError("the configuration, the key and the public key need three files")
        written: list[Path] = []
        try:
            for file, content in files.items():
                write_file(file, content, private=file == key)
                written.append(file)
        except StorageError:
            for file in written:
                file.unlink()
            raise
        return cls.load(path)

    @classmethod
    def throwaway(cls, folder: PathLike, name: str, rules: Rules | None = None) -> "SiteFolder":
        """A site for simulations. It takes any session that its rules do, and so trusts anybody."""
        state = as_path(folder).absolute()
        config = SiteConfig(identity=state / "throwaway.key", state=state)
        Runs(state).prepare()
        write_once(config.identity, Identity.generate(name).to_bytes())
        site = cls(config, rules, None)
        if site.name != name:
            raise UsageError(f"{folder} belongs to the site {site.name!r}; give each site its own")
        return site

    @property
    def name(self) -> str:
        return self._identity.name

    @property
    def public(self) -> PublicIdentity:
        return self._identity.public

    @property
    def failures(self) -> int:
        return self._failures.count()

    @property
    def has_policy(self) -> bool:
        """Whether its file is of version 1, with a policy in place of terms and rules."""
        return self._path is not None and self.config.version == 1

    @property
    def max_key_days(self) -> float:
        return (self.rules or Rules).max_key_days

    def __repr__(self) -> str:
        return f"SiteFolder(name={self.name!r})"

    def configure(self, **settings: Any) -> "SiteFolder":
        """Change the file. Values are JSON, and None removes a setting. Returns the new site."""
        path = self._own_file()
        changed = _without_none(read_settings(path) | settings)
        SiteConfig.parse(changed, path)  # A bad setting is refused before it is written.
        write_file(path, as_json(changed), overwrite=True)
        return SiteFolder.load(path)

    def check_acceptable(self, terms: Terms) -> None:
        instance("terms", terms, Terms)
        if self.public not in terms.nodes:
            raise UsageError(
                f"the key of {self.name!r} is not on the roster of these terms; have them made "
                "again with this site's public key"
            )
        guard.check_graph(self.config.disclosure, terms)
        if terms.handshake:
            hybrid.check_available()

    def check_cost(self, cost: Cost) -> None:
        check_cost(self.config, self._own_file(), cost)

    def accept(self, terms: Terms, **rules: Any) -> "SiteFolder":
        """Pin the terms, and set any `rules`. They replace a version 1 file's roster and policy."""
        self.check_acceptable(terms)
        self._keep_terms(terms)
        return self.configure(version=2, terms=terms.fingerprint, **dict.fromkeys(POLICY), **rules)

    def accepted_terms(self) -> Terms | None:
        """None if it has accepted none, or has lost its copy."""
        try:
            terms = Terms.load(self._terms_file())
        except SecaggError:
            return None
        return terms if terms.fingerprint == self.config.terms else None

    def sign(self, statement: bytes) -> bytes:
        return sign(self._identity, statement)

    def rekey(self) -> "SiteFolder":
        """Replace the key, and the `.pub` file beside it. All sites then need new terms."""
        if not self.has_policy:
            self.configure(terms=None)
        identity, key = Identity.generate(self.name), self.config.identity
        identity.save(key, overwrite=True)
        identity.public.save(key.with_suffix(".pub"), overwrite=True)
        return SiteFolder.load(self._own_file())

    def reset_failures(self) -> None:
        self._failures.reset()

    def log(self) -> list[Release]:
        """All that has left the site, in every run whose file is still in the state folder."""
        files = map(NodeFile.open, self.runs.node_files())
        releases = [release for file in files for release in file.releases()]
        return sorted(releases, key=lambda release: release.time)

    def erase_keys(self, ticket: str) -> None:
        """That run has ended. Its keys go, even if the site no longer accepts its terms."""
        if is_ticket(ticket) and self.runs.node_file(ticket).exists():
            NodeFile.open(self.runs.node_file(ticket)).erase_keys()

    def erase_old_keys(self) -> None:
        """In every run's file: a server that has crashed never says that its run has ended."""
        for path in self.runs.node_files():
            try:
                self.run_file(path).erase_old_keys()
            except StorageError as error:
                log.warning("secagg: old keys may remain in a file of an earlier run: %s", error)

    def run_file(self, path: Path) -> NodeFile:
        """A run's file, whose keys last as the site's rules say now. It joins no round."""
        file = NodeFile.open(path)
        file.rules = self.rules
        return file

    def check_plain(self, task_name: str) -> None:
        """Refuse a task that would be answered in the clear, unless the site allows it."""
        if task_name not in self.config.allow_plain:
            raise RuleError(
                f"this site requires secure aggregation, but got a plain {task_name!r} request; "
                "switch secagg on at the server"
            )

    def keep_private(self, failure: str) -> Path:
        """Write the details of a failure where no runtime's log collection looks."""
        path = self.state / "last-failure.txt"
        with suppress(StorageError):  # It must not change what the server hears.
            self.runs.prepare()
            write_file(path, failure.encode(errors="replace"), private=True, overwrite=True)
        return path

    def ticket_for(self, held: str | None = None) -> str:
        """The ticket for a greeting: the one that the server holds if it still serves, or a new."""
        check_round_algorithms()  # before the other sites spend a round that counts on this one
        self.erase_old_keys()
        if held is not None and self.runs.is_valid(held):
            return held
        return self.runs.issue_ticket()

    def node(self, ticket: str, session: Session | None = None) -> Node:
        """The node of a ticket's run. Its first `session` uses the ticket up for a new file."""
        if not self.runs.was_issued(ticket):
            raise _unknown_ticket()
        path = self.runs.node_file(ticket)
        if session is not None and not path.exists():
            self.check_session(session, is_new=True)
            with self.runs.locked():
                if self.runs.use_up(ticket):
                    return self._create_node(path, session)
        if not path.exists():
            raise _unknown_ticket()
        return self._open_node(path, session)

    def create_node(self, session: Session) -> Path:
        """Make the file for a session that the operator brings by hand, which needs no ticket."""
        self.check_session(session, is_new=True)
        self.runs.prepare()
        run = _run_by_hand(session)
        path = self.runs.node_file(run)
        if path.exists():
            raise UsageError(f"this site already has a node for that session: {path}")
        if run in self.runs.lost():
            raise UsageError(
                "this site had a node for that session, and its file is gone. A new one would "
                "forget which rounds it has answered, so ask for a new session"
            )
        self._create_node(path, session)
        return path

    def open_node(self, session: Session) -> Node:
        """The node that `create_node` made, under the site's rules as they are now."""
        path = self.runs.node_file(_run_by_hand(session))
        if not path.exists():
            raise UsageError(
                "this site has no node for that session; make one with `secagg node`. If its "
                "file was lost, the site needs a new session"
            )
        self.runs.note_start(path.stem)  # Release 0.2 left no trace.
        return self._open_node(path, session)

    def check_session(self, session: Session, *, is_new: bool) -> None:
        """Refuse a session that the site's terms or policy do not allow."""
        if self.has_policy:
            self.config.check_policy(session)
        elif self._path is not None:
            self._check_accepted(session)
        if self.public not in session.nodes:
            raise RuleError("this site's key is not on the server's roster")
        guard.check_terms(self.rules, session)
        if is_new:
            try:
                check_signing_keys((*session.nodes, session.aggregator))
            except UsageError as error:
                raise RuleError(str(error)) from None
        if self.has_policy:
            check_roster(self.config, session, announce=is_new)

    def _check_accepted(self, session: Session) -> None:
        if self.config.terms is None:
            raise RuleError("this site has accepted no terms yet; its operator must do so first")
        if session.terms_fingerprint == self.config.terms:
            if not self._terms_file().exists():  # The fingerprint was pinned by hand, or by 0.2.
                self._keep_terms(session.terms)
            return
        way_out = "give the server the agreed file as terms=, or have every site accept new terms"
        accepted = self.accepted_terms()
        if accepted is not None and (found := differences(session, accepted)):
            raise RuleError(
                f"the session's terms differ from those that this site accepted: "
                f"{'; '.join(found)}. To go on, {way_out}"
            )
        raise RuleError(
            f"the session has {options_in_words(session)}, and those are not the terms that this "
            f"site accepted; {way_out}"
        )

    def _keep_terms(self, terms: Terms) -> None:
        """The fingerprint binds the site. The copy gives its study, and names what differs."""
        self.runs.prepare()
        terms.save(self._terms_file(), overwrite=True)

    def _terms_file(self) -> Path:
        return self.state / "accepted.terms"

    def _open_node(self, path: Path, session: Session | None) -> Node:
        file = NodeFile.open(path)
        if session is not None and file.session != session:
            raise PeerError("the server changed the session in the middle of a run")
        if file.public != self.public:
            raise RuleError("this site has changed its key since the run began; start a new run")
        # What the operator changes holds at once.
        self.check_session(file.session, is_new=False)
        if file.rules != self.rules:
            file.replace_rules(self.rules)
        return Node(file, self._identity)

    def _create_node(self, path: Path, session: Session) -> Node:
        file = NodeFile.create(path, self.public, session, self.rules, self.config.identity)
        self.runs.note_start(path.stem)
        return Node(file, self._identity)

    def _own_file(self) -> Path:
        if self._path is None:
            raise UsageError("a throwaway site has no configuration file")
        return self._path


def _run_by_hand(session: Session) -> str:
    return f"session-{session.fingerprint[:32]}"


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _unknown_ticket() -> PeerError:
    return PeerError("this site has no file for this run, so it must be greeted again")
