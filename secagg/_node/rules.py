"""One site's own rules, as a value. `guard.py` and `permit.py` enforce them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._base.checks import instance, name_list, real, text, whole
from .._base.errors import UsageError
from .ledger import Budget, budget_fields, budget_from_fields


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a site allows, whatever the server asks. Every field is optional, and none is lax.

    Args:
        terms: the `terms_fingerprint` of the only sessions that the node takes part in.
        clip: the one range that a round may declare for values. It needs `max_weight`.
        max_weight: the one limit that a round may declare for weights.
        validation_ratio: the share of its rows that the site holds out, in every request.
        sums: the names of the sums that it joins beyond the mean and the metrics, such as
            "scaffold". Each is one more equation about the same updates. Without a budget, rounds
            with `Noise` need the name "noise".
        max_failures: after this many failed steps it stops, until `Node.reset_failures`.
        budget: the most privacy that it spends. It then releases nothing without noise.
        max_key_days: it erases a handshake's keys once they are so many days old, if their run
            has not ended by then.

    Raises:
        UsageError: a value is out of its range, `clip` lacks `max_weight`, or `budget` lacks
            `terms`.
    """

    terms: str | None = None
    clip: float | None = None
    max_weight: int | None = None
    validation_ratio: float = 0.0
    sums: Iterable[str] = ()
    max_failures: int = 3
    budget: Budget | None = None
    max_key_days: float = 7.0

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "validation_ratio": real("validation_ratio", self.validation_ratio, 0, 1),
            "sums": tuple(
                sorted({text("a name in sums", n) for n in name_list("sums", self.sums)})
            ),
            "max_failures": whole("max_failures", self.max_failures, 1),
            "max_key_days": real("max_key_days", self.max_key_days, above=True),
        }
        if self.terms is not None:
            checked["terms"] = fingerprint("terms", self.terms)
        if self.max_weight is not None:
            checked["max_weight"] = whole("max_weight", self.max_weight, 1)
        if self.clip is not None:
            checked["clip"] = real("clip", self.clip, most=2.0**128, above=True)
            if self.max_weight is None:
                raise UsageError("clip needs max_weight, the greatest weight that a node may have")
        if self.budget is not None:
            instance("budget", self.budget, Budget)
            if self.terms is None:
                raise UsageError(
                    "a budget needs terms=, since a node's share of the noise counts on the other "
                    "nodes adding theirs; pass the terms' fingerprint"
                )
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def fingerprint(what: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("[0-9a-f]{64}", value.lower()):
        raise UsageError(f"{what} must be a fingerprint: text of 64 hex digits")
    return value.lower()


def rules_fields(rules: Rules) -> dict[str, Any]:
    """The rules as JSON values."""
    values = {each.name: getattr(rules, each.name) for each in fields(rules)}
    if rules.max_key_days == Rules.max_key_days:  # so that release 0.2 can still read them
        del values["max_key_days"]
    return values | {"budget": rules.budget and budget_fields(rules.budget)}


def rules_from_fields(values: Mapping[str, Any]) -> Rules:
    if {*values, "max_key_days"} != {each.name for each in fields(Rules)}:
        raise UsageError("these are not the fields of a node's rules")
    return Rules(**{**values, "budget": values["budget"] and budget_from_fields(values["budget"])})
