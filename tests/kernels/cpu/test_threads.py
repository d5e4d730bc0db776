import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec_kernels.cpu.jit import jit, parallel, share, share_segments, task_count
from fastrec_kernels.cpu.threads import team_entry
from tests.support.processes import run_python


@jit
def add_task_number(task, tasks, out):
    if len(out) == 1 and task == tasks - 1:
        raise ValueError("the last task failed")
    start, stop = share(len(out), task, tasks)
    for i in range(start, stop):
        out[i] += task + 1


@jit
def segments_of(offsets, task, tasks):
    return share_segments(offsets, task, tasks)


def task_numbers(tasks, dtype=np.int64):
    out = np.zeros(2 * tasks, dtype)
    parallel(add_task_number, tasks, out)
    return out.tolist()


@pytest.fixture(params=["torch's team", "own pool"])
def pool(request, monkeypatch, three_threads):
    if request.param == "own pool":
        monkeypatch.setattr("fastrec_kernels.cpu.jit.team_entry", lambda: 0)


@pytest.mark.parametrize("tasks", [1, 2, 3, 50])
def test_every_task_runs_once(pool, tasks):
    assert task_numbers(tasks) == np.repeat(np.arange(tasks) + 1, 2).tolist()
    assert torch.get_num_threads() == 3


def test_a_failing_task_raises(pool):
    with pytest.raises(ValueError, match="the last task failed"):
        parallel(add_task_number, 3, np.zeros(1, np.int64))


def test_python_threads_call_at_once_with_different_types(pool):
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(task_numbers, [2] * 60, [np.int64, np.float32] * 30))
    assert results == [[1, 1, 2, 2]] * 60


def test_tasks_follow_torch_and_the_size_of_the_job(monkeypatch):
    for threads in 1, 5:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert [task_count(nanoseconds) for nanoseconds in (0, 5e3, 1e9)] == [1, 1, threads]


@pytest.mark.skipif(not hasattr(os, "uname") or os.uname().sysname != "Linux", reason="torch's Linux wheels use OpenMP")
def test_the_team_is_found():
    assert team_entry()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_runs_after_its_parent_used_threads(pool):
    expected = task_numbers(3)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=lambda: results.put((task_numbers(3), task_count(1e9))), daemon=True)
    worker.start()
    assert results.get(timeout=300) == (expected, 1)
    worker.join()


def test_array_users_need_no_torch():
    script = """
        import sys
        import numpy as np
        from fastrec_kernels.cpu.jit import jit, parallel, task_count

        @jit
        def fill(task, tasks, out):
            out[task] = task

        out = np.empty(task_count(1e9), np.int64)
        parallel(fill, len(out), out)
        print(out.tolist(), "torch" in sys.modules)
    """
    assert run_python(script, NUMBA_NUM_THREADS=3).stdout == "[0, 1, 2] False\n"


@settings(derandomize=True, deadline=None)
@given(lengths=st.lists(st.integers(0, 50), max_size=30), tasks=st.integers(1, 9))
def test_segments_are_shared_whole_and_evenly(lengths, tasks):
    offsets = np.cumsum([0, *lengths])
    shares = [range(*segments_of(offsets, task, tasks)) for task in range(tasks)]
    assert [segment for own in shares for segment in own] == list(range(len(lengths)))
    fair = (sum(lengths) + len(lengths)) / tasks
    assert all(sum(lengths[b] + 1 for b in own) <= fair + max(lengths, default=0) + 1 for own in shares)
