"""Which rows are trained on, and which are held out to score the model."""

import numpy as np

from .._base.errors import UsageError
from .cells import quoted
from .columns import Mask
from .records import Records


def training_rows(records: Records, share: float, seed: int) -> Mask:
    """A site of two rows or groups has one of each kind, unless it shares them with other sites.

    A group is on one side at every site, since it may be one patient seen in two places.
    """
    sites = records.sites
    groups = np.arange(len(sites)) if records.groups is None else records.groups
    held, settled = (np.zeros(groups.max() + 1, bool) for _ in range(2))
    for site in np.argsort(np.bincount(sites), kind="stable").tolist():  # the small have least room
        own, sizes = np.unique(groups[sites == site], return_counts=True)
        wanted = max(round(share * int(sizes.sum())), 1) - sizes[held[own]].sum()
        order = np.random.default_rng([seed, site]).permutation(np.flatnonzero(~settled[own]))
        if not (settled[own] & ~held[own]).any():
            order = order[:-1]  # one to train on
        before = sizes[order].cumsum() - sizes[order]
        held[own[order[before < wanted]]] = True
        settled[own] = True
        if held[own].all():
            raise UsageError(
                f"every group of site {quoted(records.site_names[site])} is held out at another "
                "site, so it has none to train on; is --group right? If so, try another --seed"
            )
    if not held.any():
        unit, option = ("row", "--site") if records.groups is None else ("group", "--group")
        raise UsageError(
            f"each site has one {unit} only, so none can be held out; is {option} right?"
        )
    return np.asarray(~held[groups])
