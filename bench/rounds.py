"""Real parties and real updates for the benchmarks."""

import itertools

import numpy as np

from secagg import Aggregator, Identity, Node, Session, drive

NARROW = {"clip": 8, "max_weight": 1000}  # gives large float tensors 32-bit words
WEIGHT = 500


def update(values, seed=0):
    return np.random.default_rng(seed).standard_normal(values, np.float32) * np.float32(0.1)


def moved(model):
    return {
        name: it + update(it.size).reshape(it.shape) / 100
        if it.dtype.kind == "f"
        else np.array(it + 1)
        for name, it in model.items()
    }


class Parties:
    """A session and its aggregator. A node's file is made when the node is first used."""

    def __init__(self, folder, nodes, **session_options):
        self._identities = {f"n{i}": Identity.generate(f"n{i}") for i in range(nodes)}
        hub = Identity.generate("hub")
        roster = [identity.public for identity in self._identities.values()]
        self.session = Session(roster, hub.public, **session_options)
        self.hub = Aggregator(self.session, hub)
        self.names = list(self._identities)
        self._folder, self._nodes, self._rounds = folder, {}, itertools.count(1)

    def node(self, name):
        if name not in self._nodes:
            path = self._folder / f"{self.session.fingerprint[:8]}-{name}.db"
            self._nodes[name] = Node.create(path, self.session, self._identities[name])
        return self._nodes[name]

    def shake_hands(self):
        def exchange(asks):
            return ((name, self.node(name).answer(ask)) for name, ask in asks.items())

        drive(self.hub.handshake(), exchange)
        return self

    def open_round(self, like, **options):
        return self.hub.open_round(next(self._rounds), like=like, format_version=3, **options)

    def protecting(self, values, **options):
        """A (setup, call) pair for `race`, which times one node's `protect` in a new round."""
        node = self.node(self.names[0])
        return (
            lambda: node.join(self.open_round(values, **options).request, base=options.get("base")),
            lambda joined: joined.protect(values, weight=WEIGHT),
        )

    def precomputed(self, values, **options):
        """As `protecting`, with `precompute` in the untimed setup."""
        join, protect = self.protecting(values, **options)

        def setup():
            joined = join()
            joined.precompute()
            return joined

        return setup, protect

    def sized(self, values, bits=16):
        """Options for a round after the first, in which `values` are a small change from a base."""
        scales = {"values": len(self.names) * WEIGHT * 0.01}
        return {"bits": bits, "base": values + update(values.size, 1) / 100, "scales": scales}

    def whole_round(self, values, dropping=0, **options):
        """Every node but the last `dropping` sends `values`."""
        collector = self.open_round(values, **options)
        return self.complete(collector, values, options.get("base"), dropping)

    def complete(self, collector, values, base, dropping=0):
        gone = self.names[len(self.names) - dropping :]

        def exchange(messages):
            for name, message in messages.items():
                if message != collector.request:
                    yield name, self.node(name).answer(message, values=values, base=base)
                elif name not in gone:
                    joined = self.node(name).join(message, base=base)
                    yield name, joined.protect(values, weight=WEIGHT)

        return drive(collector, exchange)
