"""What the user declares of the columns, and which columns of the tables that means."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._base.errors import UsageError
from .cells import quoted
from .names import ColumnNames, lookalike, sort_key
from .table import Table


class MissingCode(NamedTuple):
    """A value that stands for a gap: in one column, or else in the label and all features."""

    column: str | None
    code: str


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What the user says of the columns. Without `site`, each table is a site.

    The last two fields serve to resume the runs of earlier releases. `as_second_release` reads
    250.00 as 250, and REDCap's record of its forms as features, as 0.2 did. `as_first_release`
    does so too, and chooses the other columns and the categories as 0.1 did.
    """

    label: str
    site: str | None = None
    group: str | None = None
    task: str | None = None
    ignore: Collection[str] = ()
    categorical: Collection[str] = ()
    numeric: Collection[str] = ()
    missing_codes: Sequence[MissingCode] = ()
    impute: bool = False
    as_second_release: bool = False
    as_first_release: bool = False

    @property
    def as_earlier_release(self) -> bool:
        return self.as_first_release or self.as_second_release

    @property
    def special(self) -> list[str]:
        """The columns that every row needs, and that are no features."""
        return [name for name in (self.site, self.label, self.group) if name is not None]

    def codes_of(self, column: str) -> list[str]:
        """A code for all columns spares the site and the group, where 99 is a name like any."""
        is_spared = column in (self.site, self.group)
        return [
            each.code
            for each in self.missing_codes
            if each.column == column or (each.column is None and not is_spared)
        ]


def resolve_roles(tables: Sequence[Table], roles: Roles) -> tuple[Roles, list[str]]:
    """Return the roles with each column named as the tables write it, and the features' names.

    Raises UsageError if the roles contradict each other, or a table lacks a column.
    """
    names = _all_names(tables)
    columns = ColumnNames(tables[0].source, names)
    roles = replace(
        roles,
        label=columns.find(roles.label),
        site=None if roles.site is None else columns.find(roles.site),
        group=None if roles.group is None else columns.find(roles.group),
        ignore={columns.find(name) for name in roles.ignore},
        categorical={columns.find(name) for name in roles.categorical},
        numeric={columns.find(name) for name in roles.numeric},
        missing_codes=resolve_codes(columns, roles.missing_codes),
    )
    if len(set(roles.special)) < len(roles.special):
        raise UsageError("the site, the label and the group must be different columns")
    for name in roles.numeric:
        if name in roles.categorical:
            raise UsageError(f"{quoted(name)} cannot be both --numeric and --categorical")
    if roles.task == "regression" and roles.label in roles.categorical:
        raise UsageError("with --task regression, the label cannot be --categorical")
    # Sorted, so that the order of a file's columns changes nothing.
    features = sorted(set(names) - {*roles.special, *roles.ignore}, key=sort_key)
    for name in (*roles.special, *features):
        _check_all_have(tables, name, exactly=len(columns.alike(name)) > 1)
    return roles, features


def resolve_codes(columns: ColumnNames, codes: Iterable[MissingCode]) -> list[MissingCode]:
    return [
        each if each.column is None else each._replace(column=columns.find(each.column))
        for each in codes
    ]


def _all_names(tables: Sequence[Table]) -> list[str]:
    """Each column once, as its first table writes it.

    Age in one table is age in another, unless some table has both: then they are two columns.
    """
    names = []
    for name in dict.fromkeys(name for table in tables for name in table.names):
        spellings = [table.column_names.alike(name) for table in tables if name in table]
        if name == spellings[0][0] or any(len(alike) > 1 for alike in spellings):
            names.append(name)
    return names


def _check_all_have(tables: Sequence[Table], name: str, *, exactly: bool) -> None:
    for table in tables:
        alike = table.column_names.alike(name)
        if name in alike or (alike and not exactly):
            continue
        way_out = "add it"
        if near := lookalike(name, table.names):
            way_out = f"rename its {quoted(near)} if that is the same"
        raise UsageError(
            f"{table.source} lacks the column {quoted(name)} that another file has; {way_out}, "
            "or leave it out with --ignore"
        )
