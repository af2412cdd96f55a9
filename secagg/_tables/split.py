"""Which rows are trained on, and which are held out to score the model."""

from fractions import Fraction

import numpy as np

from .._base.errors import UsageError
from .cells import quoted
from .columns import Booleans
from .records import Records


def training_rows(records: Records, share: float | Fraction, seed: int) -> Booleans:
    """A site of two rows or groups has one of each kind, unless it shares them with other sites.

    A group is on one side at every site, since it may be one patient seen in two places.
    Raises UsageError if a site would have nothing to train on, or no row can be held out.
    """
    sites = records.sites
    groups = np.arange(len(sites)) if records.groups is None else records.groups
    is_held = np.zeros(groups.max() + 1, bool)  # by group
    is_settled = np.zeros_like(is_held)
    smallest_first = np.argsort(np.bincount(sites), kind="stable")  # they have the least choice
    for site in smallest_first.tolist():
        own, sizes = np.unique(groups[sites == site], return_counts=True)
        rows_wanted = max(round(share * int(sizes.sum())), 1) - sizes[is_held[own]].sum()
        order = np.random.default_rng([seed, site]).permutation(np.flatnonzero(~is_settled[own]))
        trains_already = (is_settled[own] & ~is_held[own]).any()
        if not trains_already:
            order = order[:-1]  # keep one group to train on
        rows_before = sizes[order].cumsum() - sizes[order]
        is_held[own[order[rows_before < rows_wanted]]] = True
        is_settled[own] = True
        if is_held[own].all():
            raise UsageError(
                f"every group of site {quoted(records.site_names[site])} is held out at another "
                "site, so it has none to train on; is --group right? If so, try another --seed"
            )
    if not is_held.any():
        unit, option = ("row", "--site") if records.groups is None else ("group", "--group")
        raise UsageError(
            f"each site has one {unit} only, so none can be held out; is {option} right?"
        )
    return np.asarray(~is_held[groups])
