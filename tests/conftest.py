import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    """Tests are small, so they would miss the kernels. Those of the other routes override this fixture."""
    monkeypatch.setattr("fastrec.nn.routes.is_automatic", lambda: False)
