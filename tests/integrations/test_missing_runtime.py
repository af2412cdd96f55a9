import importlib
import sys

import pytest

from secagg import UsageError


@pytest.mark.parametrize(("extra", "library"), [("flower", "flwr"), ("nvflare", "nvflare")])
def test_a_missing_runtime_names_its_extra(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"secagg.integrations.{extra}", raising=False)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"secagg.integrations.{extra}")
