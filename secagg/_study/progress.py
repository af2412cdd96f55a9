"""What a study's server keeps in its folder, so that it can go on after a crash.

A new state is saved before its patch is sent, since a site that has taken the patch never goes
back. It is *pending* until some site has signed it. The state before it is kept until then: after a
restart nobody can check the patch, so if no site took it, its sum is made again.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .._base.errors import StorageError
from .._base.files import locked, make_folder, read_file, remove_file, write_file
from .._codec.container import decoding, pack_file, unpack_file
from .._codec.kinds import Kind
from .._protocol.session import Terms
from .state import StudyState

FOLDER = "states"


class Progress:
    """Of one `stage`. States have roles, such as "signed". `notes` are the caller's JSON values."""

    def __init__(self, run: Path, terms: Terms, stage: str) -> None:
        self._run, self._folder, self._fingerprint = run, run / FOLDER / stage, terms.fingerprint
        self._path = self._folder / "progress.bin"
        self._digests: dict[str, str] = {}
        self.notes: dict[str, Any] = {}

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def locked(self) -> AbstractContextManager[None]:
        """Hold this while the study runs. A second server then waits."""
        make_folder(self._folder, private=False)
        return locked(self._folder / "lock")

    def load(self) -> None:
        if not self.exists:
            return
        with decoding(str(self._path), StorageError):
            fields, _ = unpack_file(Kind.STUDY_PROGRESS, read_file(self._path))
            terms, self._digests, self.notes = fields["terms"], fields["states"], fields["notes"]
        if terms != self._fingerprint:
            raise StorageError(f"{self._run} holds a run under other terms; choose another folder")

    def state(self, role: str) -> StudyState | None:
        if role not in self._digests:
            return None
        path = self._state_path(self._digests[role])
        with decoding(str(path), StorageError):
            state = StudyState.from_bytes(read_file(path))
            if state.digest.hex() != self._digests[role]:
                raise StorageError("it is damaged")
        return state

    def save(self, states: Mapping[str, StudyState | None], **notes: Any) -> None:
        """Change some roles and notes in one step. None takes a role away."""
        digests = dict(self._digests)
        for role, state in states.items():
            if state is None:
                digests.pop(role, None)
                continue
            digests[role] = state.digest.hex()
            if digests[role] not in self._digests.values():
                write_file(self._state_path(digests[role]), state.to_bytes(), overwrite=True)
        fields = {"terms": self._fingerprint, "states": digests, "notes": self.notes | notes}
        write_file(self._path, *pack_file(Kind.STUDY_PROGRESS, fields), overwrite=True)
        self._digests, self.notes = digests, self.notes | notes
        for path in list(self._folder.glob("*.state")):
            if path.stem not in digests.values():
                remove_file(path)

    def _state_path(self, digest: str) -> Path:
        # A run's folder may come from anyone, so only hex digits become a path.
        return self._folder / f"{bytes.fromhex(digest).hex()}.state"
