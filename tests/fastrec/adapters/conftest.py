import socket

import pytest
import torch


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Libraries that swallow their own network errors are caught too: every attempt is recorded."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("tests use no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not attempts
    assert not torch.is_anomaly_enabled(), "a library left it on"
