"""A lattice round as format 2 first wrote it. Never make its files again: they pin the format."""

from pathlib import Path

import numpy as np
from stored_rounds import identity

from secagg import Aggregator, Collector, Session

FOLDER = Path(__file__).parents[1] / "fixtures" / "v2" / "lattice"


def update(level):
    """Two blocks, with a tensor that starts within one, after a padding word."""
    ramp = np.linspace(-1, 1, 8501, dtype=np.float32) * level
    return {"first": ramp[:301], "second": ramp[301:], "small": np.float32([level, -2])}


def test_a_stored_round_gives_its_mean():
    """Nodes a, b and c had the levels and weights 1, 2 and 3. The collector holds the last two."""
    hub = Aggregator(Session.load(FOLDER / "session"), identity("hub"))
    collector = Collector.load(FOLDER / "collector", hub)
    collector.add((FOLDER / "a.upload").read_bytes())
    result = collector.finish()
    for name, expected in update(14 / 6).items():
        assert np.abs(result.mean[name] - expected).max() < 1e-3
