import pytest

from tests.support.sites import INTERPRETED, KERNEL_SITES, SITES


@pytest.fixture(params=SITES)
def site(request):
    return request.param


@pytest.fixture(params=KERNEL_SITES)
def kernel_site(request):
    return request.param


@pytest.fixture(autouse=INTERPRETED)
def guarded(monkeypatch):
    from tests.support.guards import guard_memory

    guard_memory(monkeypatch)
