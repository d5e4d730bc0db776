"""Benchmark results with chosen figures."""

from fastrec.benchmarks.results import COMPILED, Limits, Measurement, Report, Result, Timing

ENVIRONMENT = {
    "date": "2026-01-01",
    "device": "cpu",
    "hardware": "Some processor",
    "instructions": "AVX2",
    "vector_bits": 256,
    "threads": 2,
    "dtype": "float32",
    "autocast": False,
    "backend": "numba",
    "allocator_tuned": True,
    "versions": {"torch": "2.11"},
}


def measured(name, seconds, **others):
    timing = seconds and Timing(seconds, 0.9 * seconds, 1.1 * seconds, 0.8 * seconds, 5)
    return Measurement(name, name.removesuffix(COMPILED), timing, **others)


def result(*measurements, name="pooling-train-real", **others):
    return Result(name, f"The case {name}", {"batch": 4}, measurements=list(measurements), items=4, **others)


def report(*results, **environment):
    return Report(ENVIRONMENT | environment, Limits(4e11, 5e10), list(results))
