import pytest


@pytest.fixture(params=["", "portable"], ids=["fastest", "portable"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("SECAGG_KERNEL", request.param)
