"""How a study's declared columns become a model's inputs, the same at every site.

Each feature is centred and scaled by its mean and deviation over all sites' training rows, and a
gap gets the mean. That takes one sum. It reveals, for all sites together, each number's count, mean
and deviation, and each level's count. A study with noise reveals none of that: it scales by the
declared ranges.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import PeerError, UsageError
from ..._tables.columns import Floats
from ..._tables.preprocessing import Input, Preprocessing, feature_matrix
from ..description import Column
from .extract import Extract

Scaling = Mapping[str, list[float]]  # the "mean" and the "scale" of each value

# A range's half is this many units in a sum. Squares then stay under 2^34 for each row, and are
# rounded by about 2^-96 of their range.
_UNITS = 2.0**16
# A variance under this share of the mean square is rounding, so the value is a constant.
_LEAST_VARIANCE = 1e-14
# A site's own deviation must be this share of its range's half, and of its distance from the
# origin. The two roundings above are then far too small to matter.
_LEAST_OF_RANGE, _LEAST_OF_DISTANCE = 2.0**-46, 1e-6
_LOOSE_RANGE = 50  # deviations in a range's half


class Features:
    """Its *values* are the features and then, if that is a number, the label."""

    def __init__(self, columns: Sequence[Column], label: str) -> None:
        self.label = next(column for column in columns if column.name == label)
        others = [column for column in columns if column is not self.label]
        self._inputs = [_input(column) for column in others]
        self.count = sum(len(each.features) for each in self._inputs)
        bounds = []
        for column, each in zip(others, self._inputs, strict=True):
            bounds += [(0.0, 1.0) if column.levels else column.bounds] * len(each.features)
        if not self.label.levels:
            bounds.append(self.label.bounds)
        low, high = np.array(bounds).T
        self._centre, self._half = (low + high) / 2, (high - low) / 2
        # Sums are measured from here. Values tend to lie at the small end of a loose range.
        self._origin = np.clip(0, low, high)
        self._numbers = [column for column in columns if not column.levels]

    def matrix(self, extract: Extract) -> Floats:
        """The features of each row, with NaN in the gaps."""
        return feature_matrix(self._inputs, [extract.columns[each.column] for each in self._inputs])

    def sums_like(self) -> dict[str, Floats]:
        """Each value has a tensor of its own, which is small enough for exact words."""
        return {str(index): np.zeros(3) for index in range(len(self._centre))}

    def sums(self, features: Floats, labels: Floats) -> dict[str, Floats]:
        """One site's count, sum and sum of squares, for each value."""
        values = features if self.label.levels else np.column_stack([features, labels])
        units = (values - self._origin) / self._half * _UNITS
        totals = np.stack([(~np.isnan(units)).sum(0), np.nansum(units, 0), np.nansum(units**2, 0)])
        return {str(index): np.ascontiguousarray(each) for index, each in enumerate(totals.T)}

    def scaling_from_sums(self, totals: Mapping[str, Floats]) -> Scaling:
        """In single IEEE operations, so that every party gets the same bits."""
        count, first, second = np.array([totals[name] for name in self.sums_like()]).T
        rows = np.maximum(count, 1)
        mean, square = first / rows, second / rows
        variance = square - mean * mean
        unit = self._half / _UNITS
        varies = variance > _LEAST_VARIANCE * square
        scale = np.where(varies, np.sqrt(np.abs(variance)) * unit, 1.0)
        return {"mean": (self._origin + mean * unit).tolist(), "scale": scale.tolist()}

    def scaling_from_ranges(self) -> Scaling:
        """A number's range is taken as four deviations, and a level's as two."""
        is_level = [feature is not None for each in self._inputs for feature in each.features]
        scale = self._half / 2
        scale[np.flatnonzero(is_level)] = 0.5
        return {"mean": self._centre.tolist(), "scale": scale.tolist()}

    def check_spreads(self, extract: Extract, *, by_sums: bool) -> list[str]:
        """Refuse a column that sums cannot scale, or note one that its range scales badly."""
        notes = []
        for column in self._numbers:
            values, (low, high) = extract.columns[column.name].values, column.bounds
            values, half = values[~np.isnan(values)], (high - low) / 2
            if not values.size or values.min() == values.max():
                continue
            distance, spread = abs(values.mean() - np.clip(0, low, high)), values.std()
            fact = (
                f"{column.name!r} has a deviation of {spread:.3g} here, and may be "
                f"{column.in_words()}; have the study give it a range that is nearer to its values"
            )
            if by_sums and spread < max(_LEAST_OF_RANGE * half, _LEAST_OF_DISTANCE * distance):
                raise UsageError(f"a column is too narrow to be scaled: {fact}")
            if not by_sums and spread < half / _LOOSE_RANGE:
                notes.append(f"the model will learn little from a column: {fact}")
        return notes

    def check(self, scaling: Any) -> None:
        """For a scaling that rests on the server's word."""
        try:
            mean, scale = np.array([scaling["mean"], scaling["scale"]], np.float64)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise PeerError("the server's scaling of the columns is damaged") from None
        is_valid = np.isfinite(mean + scale).all() and (scale > 0).all()
        if mean.shape != self._centre.shape or not is_valid:
            raise PeerError("the server's scaling does not fit the study's columns")

    def preprocessing(self, scaling: Scaling, **settings: Any) -> Preprocessing:
        mean, scale = np.array(scaling["mean"], float), np.array(scaling["scale"], float)
        if not self.label.levels:
            settings |= {"label_mean": float(mean[-1]), "label_scale": float(scale[-1])}
        return Preprocessing(
            inputs=self._inputs,
            mean=mean[: self.count],
            scale=scale[: self.count],
            classes=self.label.levels,
            impute=True,
            **settings,
        )


def _input(column: Column) -> Input:
    if not column.levels:
        return Input(column.name, missing_codes=column.missing, range=column.range)
    # Of two levels, one feature says it all.
    features = column.levels[1:] if len(column.levels) == 2 else column.levels
    return Input(
        column.name,
        features,
        column.levels,
        as_written=column.as_written,
        missing_codes=column.missing,
    )
