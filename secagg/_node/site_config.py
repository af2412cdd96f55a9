"""A site's JSON file: its key, its folder, and its rules or, in version 1, its policy."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

from .._base.checks import real
from .._base.errors import RuleError, UsageError
from .._base.files import PathLike, as_path, read_file
from .._protocol.session import Session
from .._protocol.sparse import SparseGraph
from .._schemes.jl.modulus import RSA_2048
from .._schemes.registry import SCHEMES
from .accounting import Unit, checked_delta
from .disclosure import Disclosure, row_for
from .rules import Rules, fingerprint

# Version 2 leaves these to the terms, which all sites pin alike.
POLICY = ("roster", "scheme", "min_nodes", "threshold", "sparse")
_RULES = (
    *("terms", "validation_ratio", "sums", "max_failures", "max_key_days"),
    *("budget", "ledger_id"),
)
_SHARED = ("identity", "state", "clip", "max_weight", "allow_plain")
_EXPECTED = {
    "identity": "the path of the site's private key file",
    "state": "the path of a folder",
    "roster": "a roster's fingerprint, 64 hex digits",
    "scheme": " or ".join(f'"{name}"' for name in SCHEMES),
    "min_nodes": "a whole number, 2 or more",
    "threshold": 'a fraction from 1/2 to below 1, such as "2/3"',
    "sparse": 'an object such as {"corrupt": 0.05, "dropping": 0.33}',
    "clip": "a number above 0",
    "max_weight": "a whole number above 0",
    "allow_plain": "a list of message types or task names, none of them for training",
    "terms": "the fingerprint of the terms, 64 hex digits",
    "validation_ratio": "a number from 0 to 1",
    "sums": 'a list of names, such as ["scaffold"]',
    "max_failures": "a whole number above 0",
    "max_key_days": "a number above 0",
    "budget": 'an object such as {"epsilon": 3, "delta": 1e-5}; it may add "unit" and "ledger"',
    "ledger_id": "the id of the site's ledger, as the site itself wrote it there",
}


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    """The file's checked values, with absolute paths. Reading it changes nothing on disk."""

    version: int = 1
    identity: Path
    state: Path
    clip: float | None = None
    max_weight: int | None = None
    allow_plain: tuple[str, ...] = ()

    roster: str | None = None
    scheme: str = "lom"
    min_nodes: int = 3
    threshold: Fraction | None = None
    sparse: SparseGraph | None = None

    terms: str | None = None
    validation_ratio: float = Rules.validation_ratio
    sums: tuple[str, ...] = ()
    max_failures: int = Rules.max_failures
    max_key_days: float = Rules.max_key_days
    budget: Mapping[str, Any] | None = field(default=None, hash=False)
    ledger_id: str | None = None

    @property
    def disclosure(self) -> Disclosure:
        """What may leave the site once it has accepted terms."""
        return row_for(has_rules=True, has_budget=self.budget is not None)

    @classmethod
    def load(cls, path: PathLike) -> "SiteConfig":
        """Read a JSON file. Relative paths in it start at its own folder."""
        return cls.parse(read_settings(path), path)

    @classmethod
    def parse(cls, settings: Mapping[str, Any], path: PathLike) -> "SiteConfig":
        if not {"identity", "state"} <= settings.keys():
            raise _no_object(path)
        version = _version(settings, path)
        folder = as_path(path).absolute().parent
        values = {}
        for name in (name for name in settings if name != "version"):
            try:
                values[name] = _parse(name, settings[name], folder)
            except (TypeError, ValueError, ArithmeticError, RuntimeError, UsageError) as error:
                raise UsageError(f'{path}: "{name}" must be {_EXPECTED[name]}') from error
        if ("clip" in values) != ("max_weight" in values):
            raise UsageError(f'{path} must set both "clip" and "max_weight", or neither')
        if "budget" in values:
            if values.get("allow_plain"):
                raise UsageError(
                    f'{path}: a "budget" releases nothing without noise, so "allow_plain" must go'
                )
            values["budget"].setdefault("ledger", values["state"] / "privacy.ledger")
        return cls(version=version, **values)

    def check_policy(self, session: Session) -> None:
        """Refuse a session that protects this site less than its version 1 file asks."""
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
            raise RuleError("the server chose a modulus of its own; sites accept only the default")


def read_settings(path: PathLike) -> dict[str, Any]:
    try:
        settings = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise _no_object(path)
    return settings


def as_json(settings: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()


def _version(settings: Mapping[str, Any], path: PathLike) -> int:
    has_rules = not settings.keys().isdisjoint(_RULES)
    version = settings.get("version", 2 if has_rules else 1)
    if version not in (1, 2):
        raise UsageError(f"{path} is not of version 1 or 2; upgrade secagg to read it")
    known = ["version", *_SHARED, *(POLICY if version == 1 else _RULES)]
    unknown = sorted(settings.keys() - known)
    if version == 1 and (newer := [name for name in unknown if name in _RULES]):
        raise UsageError(f"{path} is of version 1, which has no {newer}; accept terms first")
    if version == 2 and (older := [name for name in unknown if name in POLICY]):
        raise UsageError(f"{path} is of version 2, where the terms set {older}; take them out")
    if unknown:
        raise UsageError(f"{path} has unknown settings {unknown}; the known ones are {known}")
    return int(version)


def _parse(name: str, value: Any, folder: Path) -> Any:
    """Return one setting's checked value. A bad one raises whatever its check raises."""
    if isinstance(value, bool):  # which would pass for a number below
        raise TypeError(name)
    match name, value:
        case "identity" | "state", str() if value:
            return folder / as_path(value).expanduser()
        case "roster" | "terms", _:
            return fingerprint(name, value)
        case "scheme", str() if value in SCHEMES:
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
        case ("validation_ratio" | "max_failures" | "max_key_days", _) | ("sums", list()):
            return getattr(Rules(**{name: value}), name)
        case "ledger_id", str() if value:
            return value
        case "budget", dict():
            return _parse_budget(folder, **value)
    raise ValueError(name)


def _parse_budget(
    folder: Path, /, *, epsilon: Any, delta: Any, unit: Any = "row", ledger: Any = None
) -> dict[str, Any]:
    if unit not in get_args(Unit):
        raise ValueError("unit")
    budget = {"epsilon": real("epsilon", epsilon, above=True), "delta": checked_delta(delta)}
    path = {} if ledger is None else {"ledger": _parse("state", ledger, folder)}
    return {**budget, "unit": unit, **path}


def _no_object(path: PathLike) -> UsageError:
    return UsageError(f'{path} must be a JSON object with "identity" and "state"')


def _against_policy(setting: str, offered: object, own: object) -> RuleError:
    return RuleError(
        f"the server asks for {setting}={offered}, but this site's policy has {setting}={own}; "
        "change the server's option, or agree on a new policy with the site's operator"
    )
