import socket

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    """Libraries that swallow their own network errors are caught too: every attempt is recorded."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("tests use no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    torch.manual_seed(0)
    yield
    assert not attempts
