"""Real `Site`s and a `Server`, with their files, around a made-up training step."""

import numpy as np

from secagg import Identity, Server, Site, Terms
from secagg._node.site_folder import SiteFolder

WEIGHTS = {"a": 1, "b": 2, "c": 3, "d": 4}


def shift(name, model, config):
    """Each site adds its weight to every value."""
    return {"w": model["w"] + np.float32(WEIGHTS[name])}, WEIGHTS[name]


def shifted(names):
    return np.average([WEIGHTS[name] for name in names], weights=[WEIGHTS[name] for name in names])


class Federation:
    """`train(name, model, config)` is every site's step. `lost(name)` drops a site's messages."""

    def __init__(self, folder, names="abc", rules=None, **terms):
        folder.mkdir(exist_ok=True)
        self.folder, self.names, self.key = folder, names, Identity.generate("server")
        sites = [SiteFolder.create(folder / f"{n}.json", n, **rules or {}) for n in names]
        self.terms = Terms([site.public for site in sites], self.key.public, **terms)
        for site in sites:
            site.accept(self.terms)
        self.train, self.lost = lambda name, model, config: (model, 1), lambda name: False
        self.sent, self.trained = [], []

    def site(self, name):
        return Site(self.folder / f"{name}.json")

    def own(self, name):
        """The operator's view."""
        return SiteFolder.load(self.folder / f"{name}.json")

    def handle(self, name, message):
        def train(model, config):
            self.trained.append(name)
            return self.train(name, model, config)

        return self.site(name).handle(message, train)

    def exchange(self, messages):
        for name, message in messages.items():
            self.sent.append((name, message))
            if not self.lost(name):
                yield name, self.handle(name, message)

    def server(self, exchange=None, **options):
        return Server(self.terms, self.key, exchange or self.exchange, **options)
