"""Nodes with rules, and a server that can sign any request."""

from dataclasses import replace

import numpy as np

from secagg import Aggregator, Identity, Node, Rules, Session
from secagg._codec import wire
from secagg._codec.kinds import Kind
from secagg._protocol.header import Header
from secagg._protocol.keys import RoundKeys
from secagg._protocol.request import Request
from secagg._protocol.roster import AGGREGATOR
from secagg._protocol.session import digest_of

KEYS = {name: Identity.generate(name) for name in (*"abcdefghij", "hub")}


def session_of(names, **options):
    return Session([KEYS[name].public for name in names], KEYS["hub"].public, **options)


def update_of(name):
    return np.array([1.0, -0.5]) * 3 ** "abcdefghij".index(name)


class Federation:
    """`rules` are the fields of every node's rules, beside the terms; None for no rules."""

    def __init__(self, folder, names="abc", rules=None, **options):
        self.folder, self.session = folder, session_of(names, **options)
        self.hub = Aggregator(self.session, KEYS["hub"])
        self.rules = None if rules is None else Rules(terms=self.session.terms_fingerprint, **rules)
        self.nodes = {
            name: Node.create(self.path(name), self.session, KEYS[name], rules=self.rules)
            for name in names
        }

    def __getitem__(self, name):
        return self.nodes[name]

    def path(self, name):
        return self.folder / f"{self.session.fingerprint[:8]}-{name}.db"

    def open(self, number=1, **options):
        return self.hub.open_round(number, **{"like": np.zeros(2), **options})

    def upload(self, name, collector, weight=1):
        return self[name].join(collector.request).protect(update_of(name), weight=weight)

    def finish(self, collector, answering=None):
        """`answering` maps names to the nodes that answer for them."""
        nodes = self.nodes if answering is None else answering
        while asks := collector.follow_ups():
            for name in asks:
                if name in nodes:
                    collector.add(nodes[name].answer(asks[name]))
        return collector.finish()

    def run(self, number=1, cohort=None, uploading=None, **options):
        collector = self.open(number, cohort=cohort and list(cohort), **options)
        for name in uploading or collector.cohort:
            collector.add(self.upload(name, collector))
        return self.finish(collector)

    def forged(self, cohort):
        """A request for a cohort that an honest aggregator would refuse to open."""
        lax = session_of(self.nodes, min_nodes=2)
        opened = Aggregator(lax, KEYS["hub"]).open_round(1, like=np.zeros(2), cohort=list(cohort))
        request = Request.parse(opened.request, lax)
        return replace(request, session_digest=digest_of(self.session)).signed_by(KEYS["hub"])

    def signature_ask(self, collector, name, survivors):
        request, names = Request.parse(collector.request, self.session), list(self.nodes)
        keys = RoundKeys(self.session, KEYS["hub"], AGGREGATOR, request.digest)
        content = wire.bitmap(map(names.index, survivors))
        return Header.new(Kind.SIGNATURE_ASK, request, name).seal(keys, names.index(name), content)
