"""What a round costs a `Site`, beside a `Server`: 10 sites, 4M float32 values, real files."""

import time

import numpy as np
import pytest
from own_loop import Federation
from rounds import WEIGHT, Parties, update

from secagg import apply_patch, make_patch

SITES, TENSORS, VALUES = "abcdefghij", 16, 4_000_000
LATER_ROUNDS = 5


def first_model():
    return {f"layer{i}": update(VALUES // TENSORS, i) for i in range(TENSORS)}


class Measured(Federation):
    """It counts each site's bytes and CPU time, less the time inside `train`."""

    def __init__(self, folder, **terms):
        super().__init__(folder, SITES, **terms)
        self.changes = {name: update(VALUES // TENSORS, ord(name)) / 100 for name in SITES}
        self.sites = {name: self.site(name) for name in SITES}
        self.begin()

    def begin(self):
        self.bytes, self.seconds = 0, dict.fromkeys(SITES, 0.0)

    def exchange(self, messages):
        for name, message in messages.items():

            def train(model, config, name=name):
                start = time.process_time()
                for values in model.values():
                    values += self.changes[name]
                self.seconds[name] -= time.process_time() - start
                return model, WEIGHT, {"loss": 0.5}

            start = time.process_time()
            reply = self.sites[name].handle(message, train)
            self.seconds[name] += time.process_time() - start
            self.bytes += len(message) + len(reply)
            yield name, reply


class FedAdam:
    def __init__(self, model, bits):
        self.unrounded, self.bits = dict(model), bits
        self.first, self.second = dict.fromkeys(model, 0.0), dict.fromkeys(model, 1e-6)

    def __call__(self, model, result):
        for name, change in result.change.items():
            self.first[name] = 0.9 * self.first[name] + 0.1 * change
            self.second[name] = 0.99 * self.second[name] + 0.01 * change**2
            step = 0.01 * self.first[name] / (np.sqrt(self.second[name]) + 1e-3)
            self.unrounded[name] = self.unrounded[name] + step
        return apply_patch(make_patch(self.unrounded, base=model, bits=self.bits), base=model)


@pytest.mark.parametrize(("bits", "target"), [(16, 4.1), (8, 2.1)])
@pytest.mark.parametrize(
    ("strategy", "handshake"), [("FedAvg", False), ("FedAdam", False), ("FedAvg", True)]
)
def test_bytes_in_both_directions(report, tmp_path, strategy, handshake, bits, target):
    federation, model = Measured(tmp_path, handshake=handshake), first_model()
    server, adam, sizes = federation.server(bits=bits, metrics=["loss"]), FedAdam(model, bits), []
    for _ in range(1 + LATER_ROUNDS):
        federation.begin()
        result = server.round(model)
        model = result.mean if strategy == "FedAvg" else adam(model, result)
        sizes.append(federation.bytes / len(SITES) / VALUES)
    server_label = "Server under a handshake" if handshake else "Server"
    label = f"{server_label}, {strategy}, bits={bits}: down plus up"
    report(f"{label}, first round", sizes[0], "B")
    report(f"{label}, later rounds", max(sizes[1:]), "B", at_most=target)


@pytest.mark.parametrize("handshake", [False, True])
def test_a_sites_time_over_protects(report, threads, tmp_path, handshake):
    """They take turns. Each counts with its best round, and a round with the median of ten."""
    threads(1)
    federation = Measured(tmp_path / "sites", handshake=handshake)
    parties = Parties(tmp_path, len(SITES), handshake=handshake)
    if handshake:
        parties.shake_hands()
    server, values = federation.server(bits=16, metrics=["loss"]), update(VALUES)
    join, protect = parties.protecting(values, **parties.sized(values))

    def protecting():
        joined, start = join(), time.process_time()
        protect(joined)
        return time.process_time() - start

    model, site_times, protect_times = server.round(first_model()).mean, [], []
    for _ in range(LATER_ROUNDS):
        federation.begin()
        model = server.round(model).mean
        site_times.append(np.median(list(federation.seconds.values())))
        protect_times.append(np.median([protecting() for _ in SITES]))
    label = "Site under a handshake" if handshake else "Site"
    report(f"{label}, bits=16: a round, training aside", min(site_times) / VALUES * 1e9, "CPU ns")
    report(f"{label}, bits=16: protect alone", min(protect_times) / VALUES * 1e9, "CPU ns")
    report(f"{label} / protect", min(site_times) / min(protect_times), at_most=3)
