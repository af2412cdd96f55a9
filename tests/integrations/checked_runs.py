"""For both adapters' runs under a handshake: a real model, a server that lies, and the log."""

import logging
import re
import runpy

import pytest
from blake3 import blake3
from integrations.processes import EXAMPLES

from secagg import apply_patch
from secagg._parties import model_feed
from secagg._values.patch import Patch


def torch_task():
    """Return `make_model` and `train`, of a model with BatchNorm and so an integer buffer."""
    pytest.importorskip("torch")
    task = runpy.run_path(str(EXAMPLES / "flower/secure_app/task.py"))
    return task["make_model"], task["train"]


def altered_mean(coordinator, base, monkeypatch):
    """Flip a bit of the last sum. The server then sends it as that sum, with a valid checksum."""
    patch = model_feed.patch_without_aux(coordinator._feed._last_sum)
    body = bytearray(patch[:-32])
    body[Patch(patch).listed["w"].start + 3] ^= 1
    altered = bytes(body) + blake3(bytes(body)).digest()
    monkeypatch.setattr(model_feed, "patch_without_aux", lambda collector: altered)
    return apply_patch(altered, base=base)


def checked_rounds(caplog, site):
    pattern = f"'{site}' has checked that the model is the mean of round (\\d+)"
    return [int(number) for number in re.findall(pattern, caplog.text)]


def warnings_in(caplog):
    """Only secagg's, as Flower warns of its own settings."""
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    return [each for each in warnings if "secagg" in each]
