"""The model from which changes are measured: its digest, and its tied tensors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from parties import Parties

from secagg import PeerError, UsageError
from secagg._values import base as base_module
from secagg._values.base import Base
from secagg._values.layout import Layout


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_tied_tensor_is_read_once_and_has_the_digest_of_a_copy(arange, monkeypatch):
    shared, other = arange(6).reshape(2, 3), arange(4)
    untied = Base({"in": shared, "out": shared + 0, "turned": shared.T + 0, "other": other})

    bytes_of, read = base_module.bytes_of, []
    monkeypatch.setattr(base_module, "bytes_of", lambda a: read.append(a.shape) or bytes_of(a))
    tied = Base({"in": shared, "out": shared[:], "turned": shared.T, "other": other})
    digests = tied.digest_in(2), tied.digest_in(3)
    assert sorted(read) == sorted([(2, 3), (3, 2), (4,)] * 3)  # for each digest, and the checksum
    assert digests == (untied.digest_in(2), untied.digest_in(3))
    assert tied.same("in", "out")
    assert np.array_equal(tied.get("out"), shared)

    shared[0, 0] = 9
    with pytest.raises(UsageError, match="'in', 'out', 'turned'"):
        tied.check_unchanged("it was given")


@pytest.mark.parametrize(
    ("ties", "reason"),
    [
        ({"a": "b"}, "'a' is declared to share storage with a tensor that does not come before"),
        ({"b": "a", "c": "b"}, "with 'b', which is itself tied"),
        ({"long": "a"}, "'long' is declared to share storage with 'a', but their shapes"),
    ],
)
def test_a_request_with_an_impossible_tie_is_refused(tmp_path, ties, reason):
    parties = Parties(tmp_path)
    like = {"a": np.ones(2), "b": np.ones(2), "c": np.ones(2), "long": np.ones(3)}
    request = parties.hub.open_round(1, like=like, bits=16)._request
    declared = [
        each._replace(tied_to=ties.get(name)) for name, each in request.layout.declared.items()
    ]
    request = replace(request, layout=Layout(declared, None, 3, request.layout.changes))
    with pytest.raises(PeerError, match=reason):
        parties.node("a").join(request.signed_by(parties.identities["hub"]))
