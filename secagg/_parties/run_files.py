"""Files that a site needs only while one request of one run is open."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .._base.files import patiently
from .._base.system import system
from .._codec import wire
from .._node.node import Node, file_of
from .._protocol.session import Session

# A site is not always told of a run's end, so its last files are removed when they are this old.
KEEP_SECONDS = 7 * 24 * 3600

KEPT = ".kept"  # ends the name of an update that a training node keeps for further sums
REQUEST_ID = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"(?P<run>[0-9a-f]{32})-(?P<request>[0-9a-f]{64})(-[0-9a-f]+)?")


class RunFiles:
    """One run's files of one kind, in a folder that other runs may share.

    Each is named after its run and its request. So two runs never touch each other's files, and
    what was kept for one request can never be used for another.
    """

    def __init__(self, folder: Path, run: str, suffix: str) -> None:
        self.folder = system.for_long_names(folder)  # A name here has up to 168 characters.
        self._run, self._suffix = run, suffix

    def path(self, request_id: str, part: str = "") -> Path:
        """`part` tells apart several files of one request. Both are hex digits."""
        name = f"{request_id}-{part}" if part else request_id
        return self.folder / f"{self._run}-{name}{self._suffix}"

    def request_ids(self) -> list[str]:
        """Those for which this run has a file."""
        paths = self.folder.glob(f"{self._run}-*{self._suffix}")
        return [name["request"] for path in paths if (name := _NAME.fullmatch(path.stem))]

    def keep_only(self, request_ids: Collection[str]) -> None:
        """The run has moved on: remove its files for other requests, and those of ended runs."""
        for path in list(self.folder.glob(f"*{self._suffix}")):
            if not (name := _NAME.fullmatch(path.stem)):
                continue
            with suppress(OSError):  # The next request tries again.
                if name["run"] == self._run:
                    is_over = name["request"] not in request_ids
                else:
                    is_over = time.time() - path.stat().st_mtime > KEEP_SECONDS
                if is_over:
                    patiently(path.unlink)


def erase_updates(folder: Path, run: str) -> None:
    """That run has ended. What was kept for its further sums is in the clear."""
    RunFiles(folder, run, KEPT).keep_only(())
    for path in list(folder.glob(f"*{KEPT}")):
        if REQUEST_ID.fullmatch(path.stem):  # Release 0.2 named it after the request alone.
            with suppress(OSError):
                path.unlink()


def run_of(node: Node) -> str:
    """A name for the run that a node's file serves."""
    return run_in(file_of(node), node.session)


def run_in(node_file: Path, session: Session) -> str:
    """As `run_of`, where the site may no longer let that file's node be opened."""
    file_name = node_file.name.encode(errors="surrogateescape")
    return wire.sha256(session.fingerprint.encode(), file_name).hex()[:32]
