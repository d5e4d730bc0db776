from dataclasses import replace

import pytest

from fastrec.benchmarks import machine
from fastrec.profiling import meter, stages


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    """Few requests, no verdict that depends on the clock, and the test process keeps its allocator."""
    monkeypatch.setattr(meter, "REQUESTS", 4)
    monkeypatch.setattr(meter, "LEAST_FOR_P99", 4)
    monkeypatch.setattr(meter, "PATIENCE", 1e9)
    monkeypatch.setattr(meter, "DEFAULT_SETTINGS", replace(meter.DEFAULT_SETTINGS, batch_size=32))
    monkeypatch.setattr(stages, "LEAST_STEPS", 1)
    monkeypatch.setattr(machine, "prepare_process", lambda: False)
