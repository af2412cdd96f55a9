"""A site, for any runtime: its key, its rules, and one node file for each run."""

import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.checks import instance
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import PathLike, as_path, write_file
from .._base.unpicklable import Unpicklable
from .._native.base import Buffer
from .._protocol.identity import Identity, PublicIdentity, check_signing_keys
from .._protocol.session import Session, Terms
from . import guard
from .failures import Failures, make_folder
from .guard import Task
from .log import Release
from .node import Admitted, Node, admit
from .node_file import NodeFile
from .rules import Rules
from .site_config import POLICY, SiteConfig, read_settings
from .site_policy import as_json, check_roster, rules_of, write_once

_RUN_FILE = re.compile(r"(session-)?[0-9a-f]{32}\.db")


class Site(Unpicklable):
    """Keeps nothing in memory between messages: all is in the state folder.

    Each session gets a node file there. Creating one on demand would let a server replay a request
    once the file is gone, and so get two uploads under the same masks. So a run starts with a
    random ticket, which is good for one node file. The caller binds the tickets into `model=`.
    """

    _instead = "pass the path of its configuration file"

    def __init__(self, config: SiteConfig, rules: Rules | None, path: Path | None, /) -> None:
        """Get one from `load`, `create` or `throwaway`. Only a throwaway site has no `path`."""
        self.config, self.rules, self.state, self._path = config, rules, config.state, path
        self._identity = Identity.load(config.identity)
        self._failures = Failures(config.state, self._identity.name)

    @classmethod
    def load(cls, path: PathLike) -> "Site":
        config = SiteConfig.load(path)
        return cls(config, rules_of(config), as_path(path).absolute())

    @classmethod
    def create(cls, path: PathLike, name: str, **settings: Any) -> "Site":
        """Write a strict configuration, and a new key beside it. Nothing is overwritten."""
        identity, target = Identity.generate(name), as_path(path).absolute()
        # A site's name is the user's text, so only a harmless one becomes a file's name.
        stem = name if re.fullmatch(r"\w[\w.-]*", name) else target.stem
        defaults = {"version": 2, "identity": f"{stem}.key", "state": f"{stem}-state"}
        settings = _without_none(defaults | _without_none(settings))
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
    def throwaway(cls, folder: PathLike, name: str, rules: Rules | None = None) -> "Site":
        """A site for simulations. It takes any session that its rules do, and so trusts anybody."""
        state = as_path(folder).absolute()
        config = SiteConfig(identity=state / "throwaway.key", state=state)
        make_folder(state)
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

    def __repr__(self) -> str:
        return f"Site(name={self.name!r})"

    def configure(self, **settings: Any) -> "Site":
        """Change the file. Values are JSON, and None removes a setting. Returns the new site."""
        path = self._own_file()
        changed = _without_none(read_settings(path) | settings)
        config = SiteConfig.parse(changed, path)
        site = Site(config, rules_of(config), path)
        write_file(path, as_json(changed), overwrite=True)
        return site

    def accept(self, terms: Terms) -> "Site":
        """Pin the terms. They take the place of a version 1 file's roster and policy."""
        instance("terms", terms, Terms)
        if self.public not in terms.nodes:
            raise UsageError(
                f"the key of {self.name!r} is not on the roster of these terms; have them made "
                "again with this site's public key"
            )
        return self.configure(version=2, terms=terms.fingerprint, **dict.fromkeys(POLICY))

    def rekey(self) -> "Site":
        """Replace the key, and the `.pub` file beside it. All sites then need new terms."""
        site = self.configure(terms=None) if self.config.version > 1 else self
        identity, key = Identity.generate(self.name), self.config.identity
        identity.save(key, overwrite=True)
        identity.public.save(key.with_suffix(".pub"), overwrite=True)
        return Site.load(site._own_file())

    def reset_failures(self) -> None:
        self._failures.reset()

    def log(self) -> list[Release]:
        """All that has left the site, in every run whose file is still in the state folder."""
        runs = (path for path in self.state.glob("*.db") if _RUN_FILE.fullmatch(path.name))
        files = sorted(runs, key=lambda path: path.stat().st_mtime_ns)
        releases = [each for path in files for each in NodeFile.open(path).releases()]
        return sorted(releases, key=lambda release: release.time)

    def check_plain(self, task_name: str) -> None:
        """Refuse a task that would be answered in the clear, unless the site allows it."""
        if task_name not in self.config.allow_plain:
            raise PeerError(
                f"this site requires secure aggregation, but got a plain {task_name!r} request; "
                "switch secagg on at the server"
            )

    def keep_private(self, failure: str) -> Path:
        """Write the details of a failure where no runtime's log collection looks."""
        make_folder(self.state)
        path = self.state / "last-failure.txt"
        write_file(path, failure.encode(errors="replace"), private=True, overwrite=True)
        return path

    def issue_ticket(self) -> str:
        make_folder(self.state)
        ticket = secrets.token_hex(16)
        write_file(self.state / f"{ticket}.ticket", private=True)
        return ticket

    def node(self, ticket: str, session: Session | None = None) -> Node:
        """The node of a ticket's run. Its first `session` uses the ticket up for a new file."""
        if not is_ticket(ticket):
            raise _unknown_ticket()
        path, unused = self.state / f"{ticket}.db", self.state / f"{ticket}.ticket"
        if not path.exists() and (session is None or not unused.exists()):
            raise _unknown_ticket()
        if session is not None:
            self._check_session(session, is_new=not path.exists())
            if _use_up(unused):
                return self._create_node(path, session)
        return self._open_node(path, session)

    def admit(
        self,
        ticket: str,
        session: Session,
        request: Buffer,
        task: Task,
        *,
        model: Any = None,
        base: Any = None,
    ) -> Admitted:
        """Check a round before any data is read."""
        admitted = admit(self.node(ticket, session), request, task, model=model, base=base)
        if self.rules is None and self._path is not None:
            guard.check_ranges(admitted.joined, self.config.clip, self.config.max_weight)
        if admitted.joined.spent:
            raise PeerError("this site has sent its upload for this round; it never sends a second")
        return admitted

    def create_node(self, session: Session) -> Path:
        """Make the file for a session that the operator brings by hand, which needs no ticket."""
        self._check_session(session, is_new=True)
        make_folder(self.state)
        path = self._path_for(session)
        if path.exists():
            raise UsageError(f"this site already has a node for that session: {path}")
        self._create_node(path, session)
        return path

    def open_node(self, session: Session) -> Node:
        """The node that `create_node` made, under the site's rules as they are now."""
        if not self._path_for(session).exists():
            raise UsageError(
                "this site has no node for that session; make one with `secagg node`. If its "
                "file was lost, the site needs a new session"
            )
        self._check_session(session, is_new=False)
        return self._open_node(self._path_for(session), session)

    def _path_for(self, session: Session) -> Path:
        return self.state / f"session-{session.fingerprint[:32]}.db"

    def _open_node(self, path: Path, session: Session | None) -> Node:
        file = NodeFile.open(path)
        if session is not None and file.session != session:
            raise PeerError("the server changed the session in the middle of a run")
        if file.public != self.public:
            raise PeerError("this site has changed its key since the run began; start a new run")
        if file.rules != self.rules:  # what the operator changes holds at once
            self._check_session(file.session, is_new=False)
            file.replace_rules(self.rules)
        return Node(file, self._identity)

    def _create_node(self, path: Path, session: Session) -> Node:
        file = NodeFile.create(path, self.public, session, self.rules, self.config.identity)
        return Node(file, self._identity)

    def _check_session(self, session: Session, *, is_new: bool) -> None:
        has_policy = self._path is not None and self.config.version == 1
        if has_policy:
            self.config.check_policy(session)
        elif self._path is not None and self.config.terms is None:
            raise PeerError("this site has accepted no terms yet; its operator must do so first")
        if self.public not in session.nodes:
            raise PeerError("this site's key is not on the server's roster")
        guard.check_terms(self.rules, session)
        if is_new:
            try:
                check_signing_keys((*session.nodes, session.aggregator))
            except UsageError as error:
                raise PeerError(str(error)) from None
        if has_policy:
            check_roster(self.config, session, announce=is_new)

    def _own_file(self) -> Path:
        if self._path is None:
            raise UsageError("a throwaway site has no configuration file")
        return self._path


def is_ticket(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{32}", text) is not None


def _use_up(ticket: Path) -> bool:
    """True for one caller only."""
    try:
        ticket.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StorageError(f"cannot remove {ticket}: {error.strerror}") from error
    return True


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _unknown_ticket() -> PeerError:
    return PeerError("this site has no file for this run, so cannot go on with it; start a new run")
