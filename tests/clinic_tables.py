"""A small clean table of three sites, and what `secagg train` makes of changed copies of it."""

import numpy as np
import pandas as pd

from secagg._tables import read_table
from secagg._tables.records import gather_records
from secagg._tables.roles import MissingCode, Roles

ROWS = 300


def clinic(**columns):
    draw = np.random.default_rng(0)
    age, smoker = draw.integers(30, 80, ROWS), draw.integers(0, 2, ROWS)
    creatinine = draw.normal(1, 0.25, ROWS).round(2)
    risk = (age - 55) / 15 + 4 * (creatinine - 1) + 2 * smoker - 1 + draw.normal(0, 0.5, ROWS)
    table = pd.DataFrame({"site": ["north", "south", "west"] * (ROWS // 3), "age": age})
    table = table.assign(smoker=smoker, creatinine=creatinine, y=(risk > 0).astype(int))
    return table.assign(**columns)


def drawn(values, **options):
    """One of the values for each row."""
    return np.random.default_rng(1).choice(values, ROWS, **options)


def gather_files(*paths, site="site", codes=(), **roles):
    codes = [MissingCode(*each) for each in codes]
    roles = Roles(**{"label": "y", **roles}, site=site, missing_codes=codes)
    return gather_records([read_table(path, expect=roles.special) for path in paths], roles)


def gather(table, **roles):
    table.to_csv("t.csv", index=False)
    return gather_files("t.csv", **roles)


def gather_by_site(table, **roles):
    """With one file for each site, which lacks the columns that are empty there."""
    for site, rows in table.groupby("site"):
        rows.drop(columns="site").dropna(axis=1, how="all").to_csv(f"{site}.csv", index=False)
    return gather_files(*(f"{site}.csv" for site in table.site.unique()), site=None, **roles)


def assert_same(found, expected):
    assert (found.feature_names, found.classes) == (expected.feature_names, expected.classes)
    assert found.site_names == expected.site_names
    for part in ("features", "labels", "sites"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))


def said(records):
    return " | ".join(records.notes)
