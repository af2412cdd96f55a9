"""A study's preprocessing, found from secure sums over the sites' training rows."""

from collections.abc import Callable, Sequence

import numpy as np

from .._base.errors import RangeError, UsageError
from .cells import quoted
from .columns import Booleans, Floats
from .moments import noisy_moments, secure_moments
from .preprocessing import Preprocessing
from .records import Records
from .roles import Roles
from .sums import ExactSums, NoisySums

_NOISY_LIMIT = 4.0  # a noisy scale may be far too small, and one feature must not drown the rest

_FeatureNames = Sequence[tuple[str, str | None]]  # each one's column, and its category if any


def fit_preprocessing(
    records: Records,
    roles: Roles,
    sites: Sequence[Booleans],
    sums: ExactSums | NoisySums,
    note: Callable[[str], None],
) -> Preprocessing:
    """`sites` picks each site's training rows. Raises UsageError for numbers too large to sum."""
    values, names = records.features, records.feature_names
    if not records.classes:  # a label that is a number is standardised too, as one more column
        values = np.column_stack([values, records.labels])
        names = [*names, (roles.label, None)]
    if isinstance(sums, NoisySums):
        mean, scale = _noisy_scaling(values, names, sites, sums, note)
    else:
        mean, scale = _exact_scaling(values, names, sites, sums)
    count = records.features.shape[1]
    is_private = isinstance(sums, NoisySums)
    return Preprocessing(
        inputs=records.inputs,
        mean=mean[:count],
        scale=scale[:count],
        classes=records.classes,
        label_mean=0.0 if records.classes else float(mean[-1]),
        label_scale=1.0 if records.classes else float(scale[-1]),
        impute=roles.impute,
        limit=_NOISY_LIMIT if is_private else None,
        private=is_private,
    )


def _exact_scaling(
    values: Floats, names: _FeatureNames, sites: Sequence[Booleans], sums: ExactSums
) -> tuple[Floats, Floats]:
    try:
        with np.errstate(over="ignore"):
            return secure_moments([values[own] for own in sites], sums)
    except RangeError as error:
        largest_values = np.nan_to_num(np.abs(values)).max(0)
        column, _ = names[largest_values.argmax()]
        raise UsageError(
            f"the numbers in column {column!r} are too large to sum; rescale or --ignore it"
        ) from error


def _noisy_scaling(
    values: Floats,
    names: _FeatureNames,
    sites: Sequence[Booleans],
    sums: NoisySums,
    note: Callable[[str], None],
) -> tuple[Floats, Floats]:
    # Categories are 0 or 1, so they are centred as if all were as common, and cost no privacy.
    columns = np.array([column for column, _ in names])
    _, column_of_feature, features_of_column = np.unique(
        columns, return_inverse=True, return_counts=True
    )
    mean = 1 / np.maximum(features_of_column[column_of_feature], 2)
    scale = np.full(len(names), 0.5)

    is_numeric = np.array([category is None for _, category in names])
    if is_numeric.any():
        rows = [values[np.ix_(own, is_numeric)] for own in sites]
        mean[is_numeric], scale[is_numeric], is_hidden = noisy_moments(rows, sums)
        if is_hidden.any():
            unknown = ", ".join(map(quoted, columns[is_numeric][is_hidden].tolist()))
            note(
                f"the noise hides the size of {unknown}, so it was guessed; more rows, fewer "
                "columns or a larger --epsilon would show it"
            )
    return mean, scale
