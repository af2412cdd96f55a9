"""A site's list of the requests that it has refused, for `secagg audit`."""

import json
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from .._base.files import read_file
from .._parties.steps import printable

# Anybody can send a message to be refused. The first are kept, so that none can be pushed out.
MOST_BYTES = 2**24
_FIELDS = ("time", "request", "reason")


class Refusals:
    def __init__(self, state_folder: Path) -> None:
        self._path = state_folder / "refusals.jsonl"

    @property
    def is_full(self) -> bool:
        return self._path.exists() and self._path.stat().st_size >= MOST_BYTES

    def add(self, request: str, reason: str) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        entry = dict(zip(_FIELDS, (now, request, printable(reason)), strict=True))
        with suppress(OSError):  # The refusal stands all the same.
            if not self.is_full:
                with self._path.open("a", encoding="ascii") as file:
                    # The line break comes first, so that a torn line spoils no later one.
                    file.write(f"\n{json.dumps(entry)}")

    def all(self) -> list[dict[str, str]]:
        lines = read_file(self._path).splitlines() if self._path.exists() else []
        return [_entry(line) for line in lines if line]


def _entry(line: bytes) -> dict[str, str]:
    try:
        stored = json.loads(line)
        return {name: str(stored[name]) for name in _FIELDS}
    except (ValueError, TypeError, KeyError):
        return {"time": "", "request": "", "reason": "(this entry is damaged)"}
