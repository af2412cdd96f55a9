"""How columns become a model's inputs, and the file that keeps this beside a trained model."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.errors import StorageError
from .._base.files import PathLike, read_file
from .columns import Column, Floats, category_key

FEATURES_FILE = "features.json"
_VERSION = 2


@dataclass(frozen=True)
class Input:
    """A column that the model uses: its numbers, or a 0 or 1 for each of `features`.

    Its `categories` are all that may be named. With `has_rare` there were others too, which
    are 0 in every feature. The first release kept no list of them, so it may be unknown.
    """

    column: str
    features: Sequence[str | None] = (None,)
    categories: Sequence[str] | None = None
    has_rare: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.features[0] is None

    def fill(self, column: Column, out: Floats) -> None:
        """Write the column's features into the zeros of `out`, with NaN in the gaps."""
        if self.is_numeric:
            out[:, 0] = column.values
            return
        place = {category_key(name or ""): index for index, name in enumerate(self.features)}
        places = np.array([place.get(category_key(c), -1) for c in column.categories or ()], int)
        rows = np.flatnonzero(~column.gaps)
        hot = places[column.values[rows].astype(int)]
        out[rows[hot >= 0], hot[hot >= 0]] = 1
        out[column.gaps] = np.nan


def feature_names(inputs: Sequence[Input]) -> list[tuple[str, str | None]]:
    return [(each.column, category) for each in inputs for category in each.features]


def feature_matrix(inputs: Sequence[Input], columns: Sequence[Column]) -> Floats:
    matrix = np.zeros((len(columns[0].values), sum(len(each.features) for each in inputs)))
    start = 0
    for each, column in zip(inputs, columns, strict=True):
        each.fill(column, matrix[:, start : start + len(each.features)])
        start += len(each.features)
    return matrix


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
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

    def to_json(self) -> bytes:
        # A reader of version 1 would get other numbers from these models, and not notice.
        is_later = self.private or not self.classes
        content = {
            "version": _VERSION if is_later else 1,
            "features": self.described(),
            "classes": self.classes,
            "categories": {each.column: each.categories for each in self.inputs if each.categories},
            "has_rare": [each.column for each in self.inputs if each.has_rare],
            **{name: getattr(self, name) for name in _SETTINGS},
        }
        return json.dumps(content, indent=1).encode()


_SETTINGS: dict[str, Any] = {
    "label_mean": int | float,
    "label_scale": int | float,
    "impute": bool,
    "limit": int | float | None,
    "private": bool,
    "plan": str | None,
}


def read_recipe(path: PathLike) -> Recipe:
    data = read_file(path)
    try:
        content = json.loads(data)
        if content["version"] > _VERSION:
            raise StorageError(f"{path} comes from a later release of secagg; upgrade to use it")
        return _decoded(content)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise StorageError(f"{path} is damaged; `secagg train --resume` writes it again") from None


def _decoded(content: dict[str, Any]) -> Recipe:
    by_column: dict[str, list[str | None]] = {}
    for feature in content["features"]:
        by_column.setdefault(feature["column"], []).append(feature["category"])
    known, has_rare = content.get("categories", {}), set(content.get("has_rare", ()))
    inputs = [
        Input(column, own, known.get(column, own if len(own) > 1 else None), column in has_rare)
        for column, own in by_column.items()
    ]
    settings = {name: content[name] for name in _SETTINGS if name in content}
    mean, scale = (np.array([float(f[k]) for f in content["features"]]) for k in ("mean", "scale"))
    recipe = Recipe(inputs=inputs, mean=mean, scale=scale, classes=content["classes"], **settings)
    texts: list[object] = [
        *by_column,
        *recipe.classes,
        *(c for each in inputs for c in each.categories or ()),
    ]
    texts += [c for each in inputs if list(each.features) != [None] for c in each.features]
    if not (
        inputs
        and feature_names(inputs) == [(f["column"], f["category"]) for f in content["features"]]
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(value, _SETTINGS[name]) for name, value in settings.items())
        and math.isfinite(recipe.label_mean + recipe.label_scale + mean.sum() + scale.sum())
        and scale.min() > 0
    ):
        raise ValueError
    return recipe
