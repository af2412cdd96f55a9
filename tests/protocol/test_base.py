"""The model from which changes are measured: its digest, and its tied tensors."""

import numpy as np
import pytest
import torch

from secagg import UsageError
from secagg._values import base as base_module
from secagg._values.base import Base


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_tied_tensor_is_read_once_and_has_the_digest_of_a_copy(arange, monkeypatch):
    shared, other = arange(6).reshape(2, 3), arange(4)
    untied = Base({"in": shared, "out": shared + 0, "turned": shared.T + 0, "other": other})

    bytes_of, read = base_module._bytes_of, []
    monkeypatch.setattr(base_module, "_bytes_of", lambda a: read.append(a.shape) or bytes_of(a))
    tied = Base({"in": shared, "out": shared[:], "turned": shared.T, "other": other})
    assert read == [(2, 3), (3, 2), (4,)] * 2  # for the digest, and for the checksum
    assert tied.digest == untied.digest
    assert tied.same("in", "out")
    assert np.array_equal(tied.get("out"), shared)

    shared[0, 0] = 9
    with pytest.raises(UsageError, match="'in', 'out', 'turned'"):
        tied.check_unchanged("it was given")
