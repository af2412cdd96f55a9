import pytest


@pytest.fixture(params=["lom", "jl"])
def scheme(request):
    return request.param
