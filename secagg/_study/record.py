"""What a site keeps of one study, across sessions: its consent, its states and its tries.

The folder is named after the fingerprint of the terms. Accepting them again replaces the consent,
and leaves the rest as it is.
"""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from .._base.errors import PeerError, RuleError, StorageError
from .._base.files import locked, make_folder, read_file, write_file
from .._codec.container import decoding
from .._parties.array_file import read_arrays, write_arrays
from .._tables.reader import FileOptions
from .data_digest import DataDigest, digest_data
from .state import StudyState

_ACCEPT_AGAIN = "its operator must run `secagg accept` again"


@dataclass(frozen=True, kw_only=True)
class Consent:
    """What the operator has accepted a study with.

    Attributes:
        data: the absolute path of the site's data. A rehearsal on objects in memory has none.
        roles: which of the model's tensors are frozen, tied, buffers or trained, by its own plan.
    """

    data: str | None
    digest: DataDigest | None
    file_options: FileOptions
    roles: dict[str, Any]


class TooManyTriesError(PeerError):
    """The site has answered that request of that round as often as the study allows."""


class StudyRecord:
    def __init__(self, state_folder: Path, fingerprint: str) -> None:
        self._folder = state_folder / f"study-{fingerprint[:32]}"
        self._consent, self._plan = self._folder / "consent.json", self._folder / "plan.py"
        self._tries = self._folder / "tries.json"

    def locked(self) -> AbstractContextManager[None]:
        """Hold this for a whole message, so that two sessions cannot both move the state."""
        make_folder(self._folder)
        return locked(self._folder / "lock")

    def keep_consent(self, consent: Consent, plan: bytes | None = None) -> None:
        """`plan` is the content of the plan's file. The site runs this copy, and no other."""
        if plan is not None:
            write_file(self._plan, plan, private=True, overwrite=True)
        _write_json(self._consent, asdict(consent))

    def consent(self) -> Consent | None:
        if not self._consent.exists():
            return None
        with decoding(str(self._consent), StorageError):
            fields = json.loads(read_file(self._consent))
            return Consent(
                **fields | {"digest": fields["digest"] and DataDigest(*fields["digest"])}
            )

    def checked_consent(self) -> Consent:
        """Refuse if the data have changed: two sums that differ by one patient give that away."""
        if (consent := self.consent()) is None:
            raise RuleError(f"this site has no data for the study; {_ACCEPT_AGAIN}")
        if consent.data is None or consent.digest is None:
            return consent
        now = digest_data(Path(consent.data), consent.digest)
        if now.sha256 != consent.digest.sha256:
            raise RuleError(f"this site's data have changed since it accepted; {_ACCEPT_AGAIN}")
        if now != consent.digest:  # The files were copied or touched.
            consent = replace(consent, digest=now)
            self.keep_consent(consent)
        return consent

    def plan(self) -> bytes | None:
        return read_file(self._plan) if self._plan.exists() else None

    def state(self, stage: str) -> StudyState | None:
        """None also if a crash has torn its file. `count` still keeps the site from going back."""
        try:
            arrays, fields = read_arrays(self._folder / f"{stage}.bin")
        except StorageError:
            return None
        return StudyState(fields["step"], fields["facts"], arrays)

    def keep_state(self, stage: str, state: StudyState) -> None:
        fields = {"step": state.step, "facts": state.facts}
        write_arrays(self._folder / f"{stage}.bin", state.arrays, fields)

    def hold_to_data(self, stage: str, consent: Consent) -> None:
        """Note durably which data a stage's first sum reads, and refuse any others from then on.

        Its counts were checked on those rows, and its results must all be of the same ones.
        """
        path = self._folder / f"{stage}-data.json"
        now = {"sha256": consent.digest and consent.digest.sha256, **consent.file_options}
        if not path.exists():
            _write_json(path, now)
        with decoding(str(path), StorageError):
            is_the_same = json.loads(read_file(path)) == now
        if not is_the_same:
            raise RuleError(
                f"this site began the {stage} with other data; its operator must accept those "
                "again, or all sites must accept new terms, with another title"
            )

    def count(self, round: int, tag: str, request_id: str, retries: int) -> None:
        """Note a request durably, before it reads a row. One that is noted already is free.

        Raises:
            PeerError: the site has gone on to a later round, or has no try left in this one.
        """
        latest, tries = 0, {}
        if self._tries.exists():
            with decoding(str(self._tries), StorageError):
                stored = json.loads(read_file(self._tries))
                latest, tries = int(stored["round"]), dict(stored["tries"])
        if round < latest:
            raise PeerError(f"the site has gone on to round {latest}, and never goes back")
        if round > latest:
            tries = {}
        made = tries.setdefault(tag, [])
        if request_id in made:
            return
        if len(made) > retries:
            raise TooManyTriesError(
                f"the site has answered {len(made)} requests to {tag} in round {round}, and the "
                f"study allows {retries} retries"
            )
        made.append(request_id)
        _write_json(self._tries, {"round": round, "tries": tries})


def own_states(state_folder: Path) -> Path:
    """Where a site's training keeps its own layers and moments, and its update for a round."""
    return state_folder / "training"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, json.dumps(content).encode(), private=True, overwrite=True)
