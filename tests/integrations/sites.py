"""Key and configuration files for a test's sites, and the mean that they should reach."""

import json

import numpy as np

from secagg import Identity, Session, Terms
from secagg._node.node_file import NodeFile
from secagg._node.site_folder import SiteFolder

NAMES = ["site-1", "site-2", "site-3", "site-4"]


def make_sites(folder, **settings):
    """Write NAME.key, NAME.pub and NAME.json for each site, and server.key. Return the roster."""
    folder.mkdir(parents=True, exist_ok=True)
    identities = [Identity.generate(name) for name in [*NAMES, "server"]]
    for identity in identities:
        identity.save(folder / f"{identity.name}.key")
        identity.public.save(folder / f"{identity.name}.pub")
    *publics, server = (identity.public for identity in identities)
    roster = Session(publics, server).roster_fingerprint
    for name in NAMES:
        configure(folder, name, **{"roster": roster, **settings})
    return roster


def make_ruled_sites(folder, settings=None, **options):
    """As `make_sites`, but the sites have rules, and have accepted the terms in `terms`."""
    folder.mkdir(parents=True, exist_ok=True)
    server = Identity.generate("server")
    server.save(folder / "server.key")
    sites = [
        SiteFolder.create(folder / f"{name}.json", name, state=f"{name}-state", **settings or {})
        for name in NAMES
    ]
    terms = Terms([site.public for site in sites], server.public, **options)
    terms.save(folder / "terms")
    return [site.accept(terms) for site in sites]


def configure(folder, name, **settings):
    config = {"identity": f"{name}.key", "state": f"{name}-state", **settings}
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / f"{name}.json").write_text(json.dumps(kept))


def key_holders(folder):
    """The sites, anywhere under `folder`, whose node files hold a handshake's keys."""
    files = [NodeFile.open(path) for path in folder.glob("**/*-state/*.db")]
    assert files
    return sorted({file.public.name for file in files if file._read(file._read_keys)})


def assert_is_weighted_mean(model, updates, weights, error=1e-11):
    """Floats must be within a float32 rounding plus `error` of the mean, integers the nearest."""
    assert model.keys() == updates[0].keys()
    for name in model:
        actual = np.asarray(model[name])
        stack = np.stack([np.asarray(update[name]) for update in updates])
        exact = np.average(stack.astype(np.float64), axis=0, weights=weights)
        assert (actual.dtype, actual.shape) == (stack.dtype, exact.shape), name
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, exact, rtol=2**-23, atol=error, err_msg=name)
        else:
            assert np.all(np.abs(actual - exact) <= 0.5), name
