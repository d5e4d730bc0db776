import math
import platform

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.benchmarks import timing
from fastrec.benchmarks.case import Case, Contender, Setup, Workload
from fastrec.benchmarks.compare import compare, tolerance
from fastrec.benchmarks.inputs import draw_mask, draw_tokens
from fastrec.benchmarks.memory import peak_bytes
from fastrec.benchmarks.results import COMPILED, Limits, Target
from fastrec.benchmarks.runner import Effort, run_case
from tests.support.processes import run_python

CPU, MEGABYTE = torch.device("cpu"), 2**20
QUICK = Effort(seconds=0, rounds=2, memory=False)


def test_contenders_take_turns_and_short_calls_are_repeated(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def call():
            order.append(name)
            now[0] += seconds

        return call

    found = timing.time_interleaved({"a": taking("a", 1), "b": taking("b", 2**-10)}, CPU, seconds=2.5, rounds=2)
    assert "".join(order) == "ab" + "bbba" + "abbb"
    assert [(each.median, each.samples) for each in found.values()] == [(1, 3), (2**-10, 3)]


def test_an_outlier_moves_neither_the_median_nor_the_spread():
    found = timing.summarise([4, 5, 500, 6, 3])
    assert (found.median, found.spread, found.best) == (5, 0.4, 3)


@pytest.mark.parametrize("allocate", [lambda n: torch.empty(n, dtype=torch.uint8), lambda n: np.empty(n, np.uint8)])
def test_peak_memory_is_what_a_call_holds_at_once(allocate):
    held_before = allocate(16 * MEGABYTE)

    def call():
        allocate(6 * MEGABYTE)
        return held_before, allocate(4 * MEGABYTE), allocate(4 * MEGABYTE)

    assert peak_bytes(call, CPU) == pytest.approx(8 * MEGABYTE, rel=0.02)


@pytest.mark.gpu
def test_peak_memory_on_a_gpu():
    held_before = torch.empty(16 * MEGABYTE, dtype=torch.uint8, device="cuda")
    assert peak_bytes(lambda: held_before.new_empty(4 * MEGABYTE), held_before.device) == pytest.approx(
        4 * MEGABYTE, rel=0.3
    )


@pytest.mark.skipif((platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="another allocator")
def test_only_asking_for_it_stops_the_page_faults():
    script = """
import resource, torch
from fastrec.benchmarks.memory import keep_freed_memory
def faults():
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), keep_freed_memory(), faults())
"""
    printed = run_python(script, OMP_NUM_THREADS=1, MALLOC_MMAP_MAX_=None, MALLOC_TRIM_THRESHOLD_=None).stdout
    by_default, tuned, afterwards = printed.split()
    assert tuned == "True" and int(afterwards) < int(by_default) / 4


def test_the_comparison_names_what_is_wrong():
    expected = {"output": torch.ones(4), "d_x": torch.ones(4), "d_zero": torch.full((1,), 1e-9), "ids": torch.arange(3)}

    def problem(**changes):
        return compare(expected | changes, expected, tolerance(Setup()))[1]

    assert problem() is None
    assert problem(d_zero=torch.full((1,), -1e-7)) is None
    assert problem(d_zero=torch.full((1,), 0.01)) == "d_zero differs by 0.1"
    assert problem(output=torch.full((4,), 1.001)) == "output differs by 0.001"
    assert problem(d_x=torch.full((4,), math.nan)) == "d_x differs by nan"
    assert problem(ids=torch.tensor([0, 2, 1])) == "ids differs"
    assert problem(output=torch.ones(4, 1)) == "output has shape [4, 1], not [4]"
    assert problem(d_more=torch.ones(1)) == "only one side has d_more"


def case_of(*contenders):
    workload = Workload(list(contenders), 1, "rows", operations=8e9, bytes_moved=1e9)
    return Case("toy", "Toy", lambda setup: workload, {}, {}, (Target("speed", 2),))


def giving(name, value):
    def run():
        if isinstance(value, Exception):
            raise value
        return {"output": torch.tensor([value])}

    return Contender(name, name.removesuffix(COMPILED), run, run)


def test_a_baseline_out_of_memory_loses_only_its_own_figures():
    case = case_of(giving("fastrec", 1.0), giving("standard", torch.OutOfMemoryError()), giving("tuned", 1.0))
    found = run_case(case, Setup(), QUICK, Limits(matrix_rate=4e9, bandwidth=1e9))
    assert [(m.error, m.timing is not None) for m in found.measurements] == [
        (None, True),
        ("out of memory", False),
        (None, True),
    ]
    assert (found.failure, found.compared_with, found.least_seconds) == (None, "tuned", 2)


@pytest.mark.parametrize(
    ("value", "failure"), [(2.0, "fastrec: output differs by 1"), (KeyError("gone"), "fastrec: KeyError: 'gone'")]
)
def test_a_wrong_or_broken_fastrec_fails_the_case(value, failure):
    assert run_case(case_of(giving("fastrec", value), giving("standard", 1.0)), Setup(), QUICK).failure == failure


@pytest.mark.parametrize(
    ("effort", "timed"),
    [
        (Effort(seconds=0), ["fastrec", "standard", "tuned"]),
        (Effort({"tuned"}, seconds=0), ["fastrec", "standard", "tuned", "tuned compiled"]),
        (Effort(True, {"standard"}, seconds=0), ["fastrec", "standard", "standard compiled"]),
    ],
)
def test_only_the_chosen_contenders_run(effort, timed):
    names = "fastrec", "standard", "standard compiled", "tuned", "tuned compiled"
    found = run_case(case_of(*(giving(name, 1.0) for name in names)), Setup(), effort)
    assert [m.name for m in found.measurements if m.timing] == timed


def test_targets_hold_only_in_their_own_precision():
    case = case_of(giving("fastrec", 1.0))
    assert run_case(case, Setup(), QUICK).targets == [Target("speed", 2)]
    assert run_case(case, Setup(dtype=torch.bfloat16), QUICK).targets == []


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1), st.floats(0.1, 4))
def test_masks_reach_the_fill_and_leave_no_sequence_empty(batch, length, fill, skew):
    mask = draw_mask(Setup(), batch, length, fill, skew)
    assert mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all()
    assert mask.sum().item() == pytest.approx(batch * max(fill * length, 1), abs=1.001)


def test_tokens_follow_zipfs_law():
    mask = draw_mask(Setup(), 4000, 50, 0.5, 0.8)
    tokens = draw_tokens(mask, 1001)
    assert torch.equal(tokens != 0, mask) and tokens.max() <= 1000
    shares = tokens[mask].bincount().sort(descending=True).values[:4] / mask.sum()
    harmonic = sum(1 / rank for rank in range(1, 1001))
    assert shares.tolist() == pytest.approx([1 / (rank * harmonic) for rank in (1, 2, 3, 4)], rel=0.06)
