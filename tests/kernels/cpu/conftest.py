import pytest
import torch


@pytest.fixture
def three_threads(monkeypatch):
    """Even the smallest job is divided into three tasks."""
    monkeypatch.setattr("fastrec_kernels.cpu.threads.MIN_TASK_NANOSECONDS", 1e-3)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
