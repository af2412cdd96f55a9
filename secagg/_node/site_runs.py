"""The runs in a site's state folder: their tickets and their node files.

Each run has a node file. If a site made one whenever a server asked, the server could replay a
request once the file was gone, and get two uploads under the same masks. So a run starts with a
random ticket from the site, which is good for one node file. The server binds the tickets into each
request, and a replay against a new ticket therefore fails.
"""

import re
import secrets
from contextlib import AbstractContextManager, suppress
from datetime import datetime, timezone
from pathlib import Path

from .._base.errors import StorageError
from .._base.files import (
    locked,
    make_folder,
    patiently,
    read_file,
    remove_file,
    write_file,
    write_once,
)

# Anybody can ask for a ticket, so only the newest unused ones are kept.
MOST_UNUSED_TICKETS = 256

_TICKET = re.compile(r"[0-9a-f]{32}")
_RUN = re.compile(r"(session-)?[0-9a-f]{32}")


def is_ticket(text: object) -> bool:
    return isinstance(text, str) and _TICKET.fullmatch(text) is not None


class Runs:
    """A run's name is its ticket or, if the operator brought its session by hand, `session-...`."""

    def __init__(self, folder: Path, config: Path | None = None) -> None:
        self._folder = folder
        # Beside the configuration, as it must outlast a state folder that is lost.
        self._list = None if config is None else config.with_name(f"{config.name}.runs")
        self._began = folder / "began.txt"

    def prepare(self) -> None:
        """Make the folder. An empty one notes the time, as it knows nothing of earlier runs."""
        make_folder(self._folder)
        if not self._began.exists() and not self.node_files():
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            write_once(self._began, f"{now}\n".encode())

    def began(self) -> str | None:
        """When the folder's records start. A folder of release 0.2 does not say."""
        if not self._began.exists():
            return None
        return read_file(self._began).decode(errors="replace").strip()

    def issue_ticket(self) -> str:
        self.prepare()
        ticket = secrets.token_hex(16)
        write_file(self._unused(ticket), private=True)
        oldest_first = sorted(self._folder.glob("*.ticket"), key=_written_at)
        for path in oldest_first[:-MOST_UNUSED_TICKETS]:
            remove_file(path)
        return ticket

    def is_valid(self, ticket: object) -> bool:
        """Whether this site has issued the ticket, and still has its node file if it was used."""
        if not isinstance(ticket, str) or not is_ticket(ticket):
            return False
        return self._unused(ticket).exists() or self.node_file(ticket).exists()

    def was_issued(self, ticket: str) -> bool:
        return self.is_valid(ticket) or (is_ticket(ticket) and self._used(ticket).exists())

    def locked(self) -> AbstractContextManager[None]:
        """Hold this from using a ticket up until its node file is there."""
        return locked(self._folder / "runs.lock")

    def use_up(self, ticket: str) -> bool:
        """True for one caller only, who may then make the run's node file."""
        try:
            patiently(self._unused(ticket).rename, self._used(ticket))
        except FileNotFoundError:
            return False
        except OSError as error:
            raise StorageError(f"cannot rename {self._unused(ticket)}: {error.strerror}") from error
        return True

    def note_start(self, run: str) -> None:
        """Leave a trace of a run, by which a loss of its node file is noticed."""
        write_once(self._used(run), b"")
        # The configuration's folder may be read-only. The trace above must then do.
        with suppress(OSError, StorageError):
            if self._list is not None and run not in self._listed():
                with self._list.open("a") as file:
                    file.write(f"{run}\n")

    def node_file(self, run: str) -> Path:
        return self._folder / f"{run}.db"

    def node_files(self) -> list[Path]:
        """Oldest first."""
        files = (path for path in self._folder.glob("*.db") if _RUN.fullmatch(path.stem))
        return sorted(files, key=_written_at)

    def lost(self) -> list[str]:
        """The runs that started here and whose node file, with its part of the log, is gone."""
        started = {path.stem for path in self._folder.glob("*.used")} | self._listed()
        return sorted(run for run in started if not self.node_file(run).exists())

    def _listed(self) -> set[str]:
        if self._list is None or not self._list.exists():
            return set()
        return set(filter(_RUN.fullmatch, read_file(self._list).decode(errors="replace").split()))

    def _unused(self, ticket: str) -> Path:
        return self._folder / f"{ticket}.ticket"

    def _used(self, run: str) -> Path:
        return self._folder / f"{run}.used"


def _written_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:  # another process has just used it
        return 0
