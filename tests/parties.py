"""The parties of one session, for tests that drive the protocol message by message."""

from secagg import Aggregator, Identity, Node, Session, drive


class Parties:
    def __init__(self, folder, names="abc", **options):
        self.identities = {name: Identity.generate(name) for name in (*names, "hub")}
        roster = [self.identities[name].public for name in names]
        self.session = Session(roster, self.identities["hub"].public, **options)
        self.hub = Aggregator(self.session, self.identities["hub"])
        self.paths = {name: folder / f"{self.session.fingerprint[:8]}-{name}.db" for name in names}
        for name, path in self.paths.items():
            Node.create(path, self.session, self.identities[name])
        self.messages = []  # all that `answers` has carried, both ways

    def answers(self, asks, silent=()):
        """For `drive`, with a handshake."""
        for name, ask in asks.items():
            if name not in silent:
                self.messages += [ask, self.node(name).answer(ask)]
                yield name, self.messages[-1]

    def shake_hands(self, **options):
        drive(self.hub.handshake(**options), self.answers)
        return self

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

    def exchange(self, collector, updates, *, weights=None, aux=None, base=None, silent=()):
        """For `drive`. A node in `silent` uploads, but answers no second sum."""

        def carry(messages):
            for name, message in messages.items():
                if name not in updates or (name in silent and collector.needs_values):
                    continue
                node, own = self.node(name), {"aux": aux and aux[name]}
                if message == collector.request:
                    weight = weights[name] if weights else 1
                    yield (
                        name,
                        node.join(message, base=base).protect(updates[name], weight=weight, **own),
                    )
                else:
                    yield name, node.answer(message, values=updates[name], base=base, **own)

        return carry

    def run(self, number, updates, *, weights=None, aux=None, base=None, **options):
        """One whole round. The nodes without an update drop out."""
        first = next(iter(updates))
        options.setdefault("like", updates[first])
        collector = self.hub.open_round(number, aux_like=aux and aux[first], base=base, **options)
        exchange = self.exchange(collector, updates, weights=weights, aux=aux, base=base)
        return drive(collector, exchange)
