"""The parties of one session, for tests that drive the protocol message by message."""

from secagg import Aggregator, Identity, Node, Session


class Parties:
    def __init__(self, folder, names="abc", **options):
        self.identities = {name: Identity.generate(name) for name in (*names, "hub")}
        roster = [self.identities[name].public for name in names]
        self.session = Session(roster, self.identities["hub"].public, **options)
        self.hub = Aggregator(self.session, self.identities["hub"])
        self.paths = {name: folder / f"{self.session.fingerprint[:8]}-{name}.db" for name in names}
        for name, path in self.paths.items():
            Node.create(path, self.session, self.identities[name])

    def node(self, name):
        """Opened afresh each time, as after a restart."""
        return Node.open(self.paths[name])

    def upload(self, name, collector, values, **options):
        return self.node(name).join(collector.request).protect(values, **options)

    def answer(self, collector, asks, silent=()):
        for name, ask in asks.items():
            if name not in silent:
                collector.add(self.node(name).answer(ask))

    def finish(self, collector):
        while asks := collector.follow_ups():
            self.answer(collector, asks)
        return collector.finish()
