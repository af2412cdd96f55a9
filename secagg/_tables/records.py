"""From one or more tables to rows of features, each with its site and its label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from . import redcap, screening
from .cells import missing_code_option, quoted
from .columns import (
    Booleans,
    Codes,
    Floats,
    TableColumn,
    as_categories,
    as_numbers,
    coded,
    counted,
    texts_of,
)
from .formats import COMPRESSED_SUFFIXES
from .labels import FEWEST_HOLDERS, pool_rare_classes, read_labels
from .limits import MAX_CATEGORIES, MAX_CELLS, MAX_COLUMNS, MAX_SITES, check_limit
from .missing_codes import note_missing_codes
from .preprocessing import Input, feature_matrix, feature_names
from .roles import Roles, resolve_roles
from .site_differences import site_differences
from .table import CellError, NotANumberError, Table
from .totals import is_total

# Missing elsewhere, but also Namibia, North America and a province of Thailand.
_ALSO_PLACES = ("NA", "Na", "Nan")


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    features: Floats  # NaN where a value is to be imputed
    inputs: Sequence[Input]
    labels: NDArray[Any]  # class numbers or, without classes, the numbers to predict
    classes: Sequence[str]
    sites: Codes
    site_names: Sequence[str]
    groups: Codes | None
    dropped_rows: int
    dropped_by_site: dict[str, int]
    notes: Sequence[str]

    @property
    def feature_names(self) -> list[tuple[str, str | None]]:
        return feature_names(self.inputs)


def gather_records(tables: Sequence[Table], roles: Roles) -> Records:
    """Every column without a role is a feature, unless a note says why not.

    Raises UsageError if the roles do not fit the tables, or nothing is left to learn from.
    """
    roles, names = resolve_roles(tables, roles)
    notes = [note for table in tables for note in table.notes_for([*roles.special, *names])]
    redcap.note_several_rows(tables, roles.group, notes)
    try:
        sites, labels, group, columns = _read_columns(tables, roles, names, notes)
    except CellError as error:
        raise UsageError(_with_site_and_way_out(error, roles)) from None
    notes.extend(site_differences(sites, labels, columns))
    needed = [sites, labels, *group]
    kept = _rows_to_keep(needed if roles.impute else [*needed, *columns], notes)
    lost = _lost_by_site(sites, kept, notes)

    sites, labels = sites.only(kept), labels.only(kept)
    groups = group[0].only(kept).values.astype(np.int64) if group else None
    if labels.values.min() == labels.values.max():
        problem = f"every complete row has the same {quoted(roles.label)}; is it the label?"
        raise UsageError("; ".join([problem, *notes]))
    fewest = 1 if roles.as_first_release else FEWEST_HOLDERS
    if screening.has_near_twins(labels):
        notes.append(f"the label {quoted(roles.label)} has classes {screening.NEAR_TWINS}")
    if labels.categories:
        labels = pool_rare_classes(labels, groups, fewest, notes)
    inputs, used = [], []
    for whole_column in columns:
        column = whole_column.only(kept)
        if found := _input(column, groups, fewest, notes):
            inputs.append(replace(found, missing_codes=roles.codes_of(column.name)))
            used.append(column)
    if not used:
        raise UsageError("; ".join(["no column is left to learn from", *notes]))
    columns = used
    _check_size(inputs, len(labels.values))
    texts = [
        f"{quoted(each.column)} ({len(each.categories)})" for each in inputs if each.categories
    ]
    if texts:
        notes.append(f"read as categories: {', '.join(texts)}")
    if filled := counted((column.name, int(column.gaps.sum())) for column in columns):
        notes.append(f"filled missing values with their column's mean: {filled}")
    return Records(
        features=feature_matrix(inputs, columns),
        inputs=inputs,
        labels=labels.values.astype(np.int64 if labels.categories else np.float64),
        classes=labels.categories or (),
        sites=sites.values.astype(np.int64),
        site_names=sites.categories or (),
        groups=groups,
        dropped_rows=int((~kept).sum()),
        dropped_by_site=lost,
        notes=notes,
    )


def _read_columns(
    tables: Sequence[Table], roles: Roles, names: Sequence[str], notes: list[str]
) -> tuple[TableColumn, TableColumn, list[TableColumn], list[TableColumn]]:
    """Return the sites, the labels, the group if there is one, and the features' columns."""
    declared = {*roles.categorical, *roles.numeric}
    wanted = []
    for name in names:
        if name in declared or roles.as_earlier_release or not redcap.is_bookkeeping(tables, name):
            wanted.append(name)
        else:
            notes.append(
                f"left out column {quoted(name)}: it is REDCap's record of a form (--numeric or "
                "--categorical keeps it)"
            )
    codes = {name: roles.codes_of(name) for name in (*roles.special, *wanted)}
    tables = [table.with_missing(codes) for table in tables]
    sites = _sites(tables, roles, notes)
    labels = read_labels(tables, roles, notes)
    group = [as_categories(tables, roles.group)] if roles.group is not None else []
    if group and screening.has_near_twins(group[0]):
        notes.append(f"column {quoted(group[0].name)} has groups {screening.NEAR_TWINS}")
    usable = _complete([sites, labels, *group])
    return sites, labels, group, _feature_columns(tables, wanted, roles, sites, usable, notes)


def _with_site_and_way_out(error: CellError, roles: Roles) -> str:
    """Often it is one site that writes words where the others write numbers."""
    message = str(error)
    if isinstance(error, NotANumberError):
        message += "; if the column holds codes, pass --categorical"
    if roles.site is not None and (site := error.table.cells(roles.site)[error.row]):
        message += f" (the row is from site {quoted(site)})"
    return message


def _sites(tables: Sequence[Table], roles: Roles, notes: list[str]) -> TableColumn:
    if roles.site is None:
        return _site_per_file(tables)
    name = roles.site
    texts = texts_of(tables, name)
    if not (roles.as_first_release or any(table.is_numeric(name) for table in tables)):
        cells = [cell for table in tables for cell in table.cells(name)]
        rows = Counter(cells)
        for place in (each for each in _ALSO_PLACES if rows[each] >= FEWEST_HOLDERS):
            texts = [c if c == place else text for c, text in zip(cells, texts, strict=True)]
            notes.append(
                f"took {place!r} in column {quoted(name)} as a site's name; "
                "if it means missing, empty those cells"
            )
    sites = coded(name, texts)
    count = len(sites.categories or ())
    check_limit(f"column {quoted(name)}", count, MAX_SITES, "sites", "is --site right?")
    if screening.has_near_twins(sites):
        notes.append(f"column {quoted(name)} has sites {screening.NEAR_TWINS}")
    note_missing_codes(sites, notes, is_feature=False)
    for total in filter(is_total, sites.categories or ()):
        notes.append(
            f"took {quoted(total)} in column {quoted(name)} as a site's name; if those rows are "
            f"totals, pass {missing_code_option(name, [total])}"
        )
    return sites


def _site_per_file(tables: Sequence[Table]) -> TableColumn:
    check_limit("the command", len(tables), MAX_SITES, "files", "each is a site, so join some")
    names = [_file_stem(Path(table.source)) for table in tables]
    if len({name.casefold() for name in names}) < len(names):
        names = [table.source for table in tables]
    order = sorted(names, key=str.casefold)
    codes = [float(order.index(name)) for name in names]
    return TableColumn("site", np.repeat(codes, [len(table) for table in tables]), order)


def _file_stem(path: Path) -> str:
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return Path(path.stem).stem if is_compressed else path.stem


def _feature_columns(
    tables: Sequence[Table],
    names: Sequence[str],
    roles: Roles,
    sites: TableColumn,
    usable: Booleans,
    notes: list[str],
) -> list[TableColumn]:
    columns = []
    for name in names:
        asked = name in roles.categorical or name in roles.numeric
        is_code = screening.is_code(name)
        if asked:
            is_numeric = name in roles.numeric
        else:
            is_numeric = not is_code and any(table.is_numeric(name) for table in tables)
        if is_numeric:
            column = as_numbers(tables, name)
        elif roles.as_earlier_release:
            column = coded(name, texts_of(tables, name))
        else:
            column = as_categories(tables, name)
        reason = screening.why_useless(column, usable, any_count=is_numeric or asked)
        if not (asked or roles.as_first_release):
            reason = _why_identifier(column, sites, roles, reason, is_alone=len(names) == 1)
        if reason:
            notes.append(f"left out column {quoted(name)}: {reason}")
            continue
        columns.append(column)
        doubts = list(screening.doubts(column, tables, is_declared=asked))
        if not (is_numeric or asked or is_code) and any(t.has_numbers(name) for t in tables):
            doubts.append(
                "mixes numbers with texts, as a detection limit does, so each value counts as a "
                "category; write numbers throughout, declare texts that mean missing with "
                "--missing-code, or --ignore it"
            )
        notes.extend(f"column {quoted(name)} {doubt}" for doubt in doubts)
        note_missing_codes(column, notes)
    return columns


def _why_identifier(
    column: TableColumn, sites: TableColumn, roles: Roles, reason: str | None, *, is_alone: bool
) -> str | None:
    """Returns the `reason` that there is already, with any advice that it lacks."""
    keep = "--numeric" if column.categories is None else "--categorical"
    if screening.names_people(column):
        if reason is None or (screening.is_code(column.name) and keep in reason):
            reason = f"it looks like an identifier ({keep} keeps it)"
        if roles.group is None and screening.repeats(column, sites):
            reason += (
                "; if it names patients, pass it as --group, or one patient's rows will be both "
                "trained on and scored"
            )
    elif not (reason or is_alone) and screening.counts_rows(column, sites):
        reason = f"it numbers the rows, as an identifier does ({keep} keeps it)"
    return reason


def _complete(columns: Sequence[TableColumn]) -> Booleans:
    return np.asarray(~np.any([column.gaps for column in columns], axis=0))


def _rows_to_keep(columns: Sequence[TableColumn], notes: list[str]) -> Booleans:
    kept = _complete(columns)
    causes = counted((column.name, int(column.gaps.sum())) for column in columns)
    if not kept.any():
        problem = (
            f"every row has a missing value ({causes}); fill them in, --ignore such a feature, "
            "or pass --missing impute"
        )
        raise UsageError("; ".join([problem, *notes]))
    if not kept.all():
        notes.append(f"dropped {(~kept).sum()} of {len(kept)} rows for missing values: {causes}")
    return kept


def _lost_by_site(sites: TableColumn, kept: Booleans, notes: list[str]) -> dict[str, int]:
    names = sites.categories or ()
    lost = np.bincount(sites.values[~(kept | sites.gaps)].astype(int), minlength=len(names))
    counts = list(zip(names, lost.tolist(), sites.holders().tolist(), strict=True))
    if lost.any():
        shares = (f"{gone} of {had} at {quoted(name)}" for name, gone, had in counts if gone)
        notes.append(f"rows lost: {', '.join(shares)} (--missing impute fills gaps in features)")
    notes.extend(
        f"left out site {quoted(name)}: it has no complete row"
        for name, gone, had in counts
        if gone == had
    )
    return {name: gone for name, gone, _ in counts}


def _input(
    column: TableColumn, groups: Codes | None, fewest: int, notes: list[str]
) -> Input | None:
    """A category that few have could point at them, so it gets no feature and is never named."""
    if column.categories is None:
        return Input(column.name)
    name, unit = quoted(column.name), "rows" if groups is None else "groups"
    holders = zip(column.categories, column.holders(groups), strict=True)
    common = [category for category, count in holders if count >= fewest]
    check_limit(f"column {name}", len(common), MAX_CATEGORIES, "categories", "merge or --ignore it")
    rare = len(column.categories) - len(common)
    if len(common) < 2 and fewest > 1:
        notes.append(f"left out column {name}: it has no two categories of {fewest} {unit} or more")
        return None
    if rare:
        notes.append(
            f"column {name}: {rare} of its {rare + len(common)} categories have under {fewest} "
            f"{unit}; those count as one, and are not named"
        )
    features = common
    is_yes_or_no = len(common) == 2 and not rare
    if is_yes_or_no:  # one feature is enough, as it is 0 just where the other would be 1
        features = [common[1]]
    return Input(column.name, features, common, has_rare=rare > 0, as_written=column.as_written)


def _check_size(inputs: Sequence[Input], rows: int) -> None:
    count = sum(len(each.features) for each in inputs)
    widest = max(inputs, key=lambda each: len(each.features))
    way_out = "--ignore some columns"
    if len(widest.features) > 1:
        way_out += f", such as {quoted(widest.column)}"
    check_limit("the table", count, MAX_COLUMNS, "features", way_out)
    check_limit("the table", count * rows, MAX_CELLS, "values (rows times features)", way_out)
