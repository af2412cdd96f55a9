"""A site's own settings: its key, its files, its policy and the roster that it trusts."""

import json
import re
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from .. import SecaggRound, Session, SparseGraph
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike, as_path, read_file
from .._schemes.jl.modulus import RSA_2048


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    identity: Path
    state: Path
    roster: str | None = None
    scheme: str = "lom"
    min_nodes: int = 3
    threshold: Fraction | None = None
    sparse: SparseGraph | None = None
    clip: float | None = None
    max_weight: int | None = None
    allow_plain: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: PathLike) -> "SiteConfig":
        """Read a JSON file. Relative paths in it start at its own folder."""
        try:
            settings = json.loads(read_file(path))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(settings, dict) or not {"identity", "state"} <= settings.keys():
            raise UsageError(f'{path} must be a JSON object with "identity" and "state"')
        if settings.pop("version", 1) != 1:
            raise UsageError(f"{path} is not of version 1; upgrade secagg to read it")
        known = [field.name for field in fields(cls)]
        if unknown := sorted(settings.keys() - known):
            raise UsageError(f"{path} has unknown settings {unknown}; the known ones are {known}")
        folder = as_path(path).absolute().parent
        values = {}
        for name, value in settings.items():
            try:
                values[name] = _parse(name, value, folder)
            except (TypeError, ValueError, ArithmeticError, RuntimeError, UsageError) as error:
                raise UsageError(f'{path}: "{name}" must be {_EXPECTED[name]}') from error
        if ("clip" in values) != ("max_weight" in values):
            raise UsageError(f'{path} must set both "clip" and "max_weight", or neither')
        return cls(**values)

    def check_session(self, session: Session) -> None:
        """Refuse a session that protects this site less than its policy asks."""
        if session.scheme != self.scheme:
            raise _against_policy("scheme", session.scheme, self.scheme)
        if session.min_nodes < self.min_nodes:
            raise _against_policy("min_nodes", session.min_nodes, self.min_nodes)
        if session.threshold is not None and (
            self.threshold is None or float(session.threshold) < float(self.threshold)
        ):
            raise _against_policy("threshold", session.threshold, self.threshold)
        if session.sparse is not None and (
            self.sparse is None
            or session.sparse.corrupt < self.sparse.corrupt
            or session.sparse.dropping != self.sparse.dropping
        ):
            raise _against_policy("sparse", session.sparse, self.sparse)
        if session.modulus not in (None, RSA_2048):  # whoever chose another may know its factors
            raise PeerError("the server chose a modulus of its own; sites accept only the default")

    def check_round(self, secagg_round: SecaggRound) -> None:
        """Refuse ranges of the server's choosing: who exceeds them would tell it about values."""
        if secagg_round.max_weight not in (None, self.max_weight):
            raise _against_policy("max_weight", secagg_round.max_weight, self.max_weight)
        for encoding in secagg_round.encoding.values():
            if encoding.clip not in (None, self.clip):
                raise _against_policy("clip", encoding.clip, self.clip)


_EXPECTED = {
    "identity": "the path of the site's private key file",
    "state": "the path of a folder",
    "roster": "a roster's fingerprint, 64 hex digits",
    "scheme": '"lom" or "jl"',
    "min_nodes": "a whole number, 2 or more",
    "threshold": 'a fraction from 1/2 to below 1, such as "2/3"',
    "sparse": 'an object such as {"corrupt": 0.05, "dropping": 0.33}',
    "clip": "a number above 0",
    "max_weight": "a whole number above 0",
    "allow_plain": "a list of message types or task names, none of them for training",
}


def _parse(name: str, value: Any, folder: Path) -> Any:
    match name, value:
        case _, bool():
            pass
        case "identity" | "state", str() if value:
            return folder / as_path(value).expanduser()
        case "roster", str() if re.fullmatch("[0-9a-f]{64}", value.lower()):
            return value.lower()
        case "scheme", "lom" | "jl":
            return value
        case "min_nodes", int() if value >= 2:
            return value
        case "threshold", str() | float() if 0.5 <= Fraction(str(value)) < 1:
            return Fraction(str(value))
        case "sparse", dict():
            return SparseGraph(**value)
        case ("clip", int() | float()) | ("max_weight", int()) if value > 0:
            return value
        case "allow_plain", list() if all(str.partition(v, ".")[0] != "train" for v in value):
            return tuple(value)
    raise ValueError(name)


def _against_policy(setting: str, offered: object, own: object) -> PeerError:
    return PeerError(
        f"the server asks for {setting}={offered}, but this site's policy has {setting}={own}; "
        "change the server's option, or agree on a new policy with the site's operator"
    )
