"""What a server could get from the adapters' sites by mixing up its own requests."""

import numpy as np
import pytest
from integrations.sites import NAMES, make_ruled_sites

from secagg import DropoutError, PeerError
from secagg._parties.coordinator import Coordinator, RoundOptions
from secagg._parties.metrics import PlainMetrics
from secagg._parties.site_steps import Arrival, reply_to
from secagg._parties.steps import Shown

MODEL = {"w": np.zeros(300, np.float32)}
SHOWN = Shown(in_order=b"task", unordered=b"task")


def join(site, opened):
    return Arrival(site, opened.request).join(SHOWN, MODEL)


def start(folder, **options):
    sites = {site.name: site for site in make_ruled_sites(folder, min_nodes=4)}
    rounds = RoundOptions(**options)
    server = Coordinator(folder / "server.key", rounds, terms=folder / "terms")

    def exchange(messages):
        for name, message in messages.items():
            try:
                yield name, reply_to(sites[name], message)
            except PeerError:
                continue

    server.greet(1, NAMES, exchange)
    return sites, server, exchange


def test_a_second_sum_is_never_answered_from_another_requests_update(tmp_path):
    def upload(opened, name, place):
        change = {"w": np.eye(300, dtype=np.float32)[place]}
        return join(sites[name], opened).protect(change, 1, {})

    sites, server, exchange = start(tmp_path, bits=16)
    first, other = (
        server.open_round(n, NAMES, exchange, tag="t", model=MODEL, shown=SHOWN) for n in (1, 2)
    )
    uploads = [(name, upload(first, name, 0)) for name in NAMES]
    upload(other, "site-1", 1)  # Its size is that of the first.
    with pytest.raises(DropoutError, match="site-1"):
        first.finish(uploads, exchange, pytest.fail)


def test_a_request_that_trains_twice_at_once_keeps_the_update_that_was_sent(tmp_path):
    sites, server, exchange = start(tmp_path, bits=16)
    opened = server.open_round(1, NAMES, exchange, tag="t", model=MODEL, shown=SHOWN)
    twin, *joined = (join(sites[n], opened) for n in ["site-1", *NAMES])
    sent, other = np.eye(300, dtype=np.float32)[:2]
    uploads = [each.protect({"w": sent}, 1, {}) for each in joined]
    assert twin.protect({"w": other}, 1, {}) == uploads[0]
    mean = opened.finish(zip(NAMES, uploads, strict=True), exchange, pytest.fail).result.mean
    np.testing.assert_allclose(mean["w"], sent, atol=1e-3)


def test_a_plain_mean_of_a_weighted_metric_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("secagg._parties.coordinator.metrics_of", lambda _: Unweighted(["loss"]))
    monkeypatch.setattr("secagg._parties.coordinator.NEWEST", 1)
    sites, server, exchange = start(tmp_path)
    opened = server.open_round(
        1, NAMES, exchange, tag="t", model=MODEL, shown=SHOWN, metrics=["loss"]
    )
    with pytest.raises(PeerError, match="in another way"):
        join(sites["site-1"], opened)


class Unweighted(PlainMetrics):
    def weighted(self):
        return []
