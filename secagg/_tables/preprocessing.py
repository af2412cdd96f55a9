"""How columns become a model's inputs, and the JSON that keeps this beside a trained model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .columns import Floats, TableColumn, category_key

LATEST_VERSION = 3
# The fields that are stored as they are, with their types. The first release stored none of them.
_SETTINGS: dict[str, Any] = {
    "label_mean": int | float,
    "label_scale": int | float,
    "impute": bool,
    "limit": int | float | None,
    "private": bool,
    "plan": str | None,
    "model_args": dict | None,
}


@dataclass(frozen=True)
class Input:
    """A column that the model uses: its numbers, or a 0 or 1 for each of `features`.

    Its `categories` are all that may be named. With `has_rare` there were others too, which
    are 0 in every feature. The first release kept no list of them, so it may be unknown.
    `as_written` and `missing_codes` say how its cells are read, in new rows as in training.
    `range` is the one that a study has declared.
    """

    column: str
    features: Sequence[str | None] = (None,)
    categories: Sequence[str] | None = None
    has_rare: bool = False
    as_written: bool = False
    missing_codes: Sequence[str] = ()
    range: tuple[float, float] | None = None

    @property
    def is_numeric(self) -> bool:
        return self.features[0] is None

    def key(self, category: str | None) -> str:
        return category_key(category or "", self.as_written)

    def fill(self, column: TableColumn, out: Floats) -> None:
        """Write the column's features into the zeros of `out`, with NaN in the gaps."""
        if self.is_numeric:
            out[:, 0] = column.values
            return
        feature_of = {self.key(name): index for index, name in enumerate(self.features)}
        for_category = [feature_of.get(self.key(name), -1) for name in column.categories or ()]
        rows = np.flatnonzero(~column.gaps)
        features = np.array(for_category, int)[column.values[rows].astype(int)]
        has_feature = features >= 0
        out[rows[has_feature], features[has_feature]] = 1
        out[column.gaps] = np.nan


def feature_names(inputs: Sequence[Input]) -> list[tuple[str, str | None]]:
    return [(each.column, category) for each in inputs for category in each.features]


def feature_matrix(inputs: Sequence[Input], columns: Sequence[TableColumn]) -> Floats:
    matrix = np.zeros((len(columns[0].values), sum(len(each.features) for each in inputs)))
    start = 0
    for each, column in zip(inputs, columns, strict=True):
        each.fill(column, matrix[:, start : start + len(each.features)])
        start += len(each.features)
    return matrix


@dataclass(frozen=True, kw_only=True, eq=False)
class Preprocessing:
    """Without `classes` the label is a number, which the model gives standardised."""

    inputs: Sequence[Input]
    mean: Floats
    scale: Floats
    classes: Sequence[str]
    label_mean: float = 0.0
    label_scale: float = 1.0
    impute: bool = False
    limit: float | None = None  # of a standardised feature's size
    private: bool = False
    plan: str | None = None  # the name of the user's own
    model_args: dict[str, Any] | None = None  # a study's own for that plan

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def standardised(self, features: Floats) -> Floats:
        """A gap gets the mean."""
        with np.errstate(over="ignore"):
            scaled: Floats = (features - self.mean) / self.scale
        scaled[np.isnan(scaled)] = 0
        return scaled if self.limit is None else scaled.clip(-self.limit, self.limit)

    def described(self) -> list[dict[str, Any]]:
        return [
            {"column": column, "category": category, "mean": float(mean), "scale": float(scale)}
            for (column, category), mean, scale in zip(
                feature_names(self.inputs), self.mean, self.scale, strict=True
            )
        ]

    def as_json(self) -> dict[str, Any]:
        as_written = [each.column for each in self.inputs if each.as_written]
        codes = {each.column: each.missing_codes for each in self.inputs if each.missing_codes}
        # A reader of an earlier version would get other numbers from these models, and not notice.
        version = 1
        if as_written or codes or self.model_args:
            version = 3
        elif self.private or not self.classes:
            version = 2
        return {
            "version": version,
            "features": self.described(),
            "classes": self.classes,
            "categories": {each.column: each.categories for each in self.inputs if each.categories},
            "has_rare": [each.column for each in self.inputs if each.has_rare],
            "as_written": as_written,
            "missing_codes": codes,
            "ranges": {each.column: each.range for each in self.inputs if each.range},
            **{name: getattr(self, name) for name in _SETTINGS},
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Preprocessing":
        """Raises ValueError, TypeError or the like for anything that `as_json` cannot have made."""
        settings = {name: content[name] for name in _SETTINGS if name in content}
        if not all(isinstance(value, _SETTINGS[name]) for name, value in settings.items()):
            raise TypeError("a setting has the wrong type")
        _check_texts(content["classes"])
        mean = np.array([float(feature["mean"]) for feature in content["features"]])
        scale = np.array([float(feature["scale"]) for feature in content["features"]])
        inputs = _inputs_from_json(content)
        found = cls(inputs=inputs, mean=mean, scale=scale, classes=content["classes"], **settings)
        if not math.isfinite(found.label_mean + found.label_scale + mean.sum() + scale.sum()):
            raise ValueError("a mean or a scale is not finite")
        if not inputs or scale.min() <= 0:
            raise ValueError("there is no feature, or a scale is not positive")
        return found


def _inputs_from_json(content: dict[str, Any]) -> list[Input]:
    names = [(feature["column"], feature["category"]) for feature in content["features"]]
    by_column: dict[str, list[str | None]] = {}
    for column, category in names:
        by_column.setdefault(column, []).append(category)
    inputs = []
    for column, features in by_column.items():
        # The first release listed no categories. Its features are all of them, unless it is one.
        implied = features if len(features) > 1 else None
        categories = content.get("categories", {}).get(column, implied)
        codes = content.get("missing_codes", {}).get(column, ())
        _check_texts([column, *(categories or ()), *codes])
        if features != [None]:
            _check_texts(features)
        has_rare = column in content.get("has_rare", ())
        as_written = column in content.get("as_written", ())
        range_ = None
        if column in content.get("ranges", {}):
            low, high = map(float, content["ranges"][column])
            range_ = low, high
        inputs.append(Input(column, features, categories, has_rare, as_written, codes, range_))
    if feature_names(inputs) != names:
        raise ValueError("a column's features do not stand together")
    return inputs


def _check_texts(texts: Sequence[object]) -> None:
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a name is not a text")
