"""The plans that arrive as source code, and the operator's decision on each."""

import sqlite3
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..._base.checks import instance, text
from ..._base.errors import StorageError, UsageError
from ..._base.files import PathLike, as_path
from ..._base.openssl import new_sha256
from .._failures import RefusalError

APPLICATION_ID = int.from_bytes(b"SAPL", "big")
VERSION = 1
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS plans (hash TEXT PRIMARY KEY, name TEXT, status TEXT, source BLOB);
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


@dataclass(frozen=True)
class RegisteredPlan:
    """One entry of a `PlanRegistry`: a plan's source, and whether the operator has approved it."""

    hash: str
    name: str
    status: Literal["pending", "approved", "rejected"]
    source: str = field(repr=False)


class PlanRegistry:
    """An SQLite file of plan sources, keyed by SHA-256. It is created if it is missing.

    Raises:
        StorageError: The file is no plan registry, or cannot be used. Every method may raise it.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)
        if not self._run("SELECT 1 FROM sqlite_master"):
            self._run(_SCHEMA)
        found = self._run("SELECT * FROM pragma_application_id, pragma_user_version")
        if found != [(APPLICATION_ID, VERSION)]:
            raise StorageError(f"{path} is not a plan registry of format version {VERSION}")

    def register(self, source: str, *, name: str = "plan") -> str:
        """Add a source as pending, and return its hash. A known source keeps its status.

        Raises:
            UsageError: The source is no string, or the name is not valid text.
        """
        instance("source", source, str)
        digest = source_hash(source)
        row = digest, text("name", name), _encoded(source)
        self._run("INSERT OR IGNORE INTO plans VALUES (?, ?, 'pending', ?)", *row)
        return digest

    def approve(self, hash: str) -> None:
        """Let the plan run on this node.

        Raises:
            UsageError: No plan has this hash.
        """
        self._decide(hash, "approved")

    def reject(self, hash: str) -> None:
        """Refuse requests for the plan.

        Raises:
            UsageError: No plan has this hash.
        """
        self._decide(hash, "rejected")

    def _decide(self, digest: str, status: str) -> None:
        if self._status(text("hash", digest)) is None:
            raise UsageError(f"no plan has the hash {digest}; register its source first")
        self._run("UPDATE plans SET status = ? WHERE hash = ?", status, digest)

    def _status(self, digest: str) -> str | None:
        rows = self._run("SELECT status FROM plans WHERE hash = ?", digest)
        return rows[0][0] if rows else None

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with closing(sqlite3.connect(self._path, isolation_level=None)) as database:
                if statement is _SCHEMA:
                    return database.executescript(statement).fetchall()
                return database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the plan registry {self._path}: {error}") from error

    def list(self) -> list[RegisteredPlan]:
        """Every plan, in the order in which they were registered."""
        rows = self._run("SELECT hash, name, status, source FROM plans ORDER BY rowid")
        return [
            RegisteredPlan(digest, name, status, source.decode(errors="surrogatepass"))
            for digest, name, status, source in rows
        ]


def source_hash(source: str) -> str:
    return new_sha256(_encoded(source)).hexdigest()


def check_approved(registry: PlanRegistry | None, source: str) -> None:
    digest = source_hash(source)
    status = registry._status(digest) if registry else None
    if status is None:
        raise RefusalError(f"plan {digest} is not registered; ask the node's operator to add it")
    if status != "approved":
        raise RefusalError(f"plan {digest} is not approved: the node's operator has it as {status}")


def run_source(source: str) -> types.ModuleType:
    """Run a plan's source, once per process, as a module of its own."""
    name = _module_name(source)
    if name not in sys.modules:
        # Dataclasses look their module up by name while it is still running.
        module = sys.modules[name] = types.ModuleType(name)
        try:
            exec(compile(source, f"<{name}>", "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def importable(source: str) -> Iterator[None]:
    """Let a loader's spawned workers import the source's module, to unpickle its classes.

    They inherit `sys.path`, and nothing else. Call this only for a source that may run.
    """
    name = _module_name(source)
    # As a literal: in a file of its own, a coding comment could make it another text.
    code = f"exec(compile({source!a}, '<{name}>', 'exec', dont_inherit=True))"
    with tempfile.TemporaryDirectory(prefix="secagg-plan-", ignore_cleanup_errors=True) as folder:
        Path(folder, f"{name}.py").write_text(code, encoding="ascii")
        sys.path.append(folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
            sys.path_importer_cache.pop(folder, None)


def _module_name(source: str) -> str:
    return f"secagg_plan_{source_hash(source)}"


def _encoded(source: str) -> bytes:
    return source.encode(errors="surrogatepass")
