import os
import signal
from functools import partial

from bench.workers import OUT_OF_TIME, run_jobs


def test_a_crash_or_an_error_costs_one_job_and_replaces_the_process():
    jobs = [os.getpid, os.getpid, partial(os._exit, 3), os.getpid, partial(int, "x"), os.getpid]
    first, second, crashed, third, failed, fourth = run_jobs(jobs, 1, seconds=600)
    assert (crashed.error, failed.error.partition(":")[0]) == ("its process died", "ValueError")
    assert first.value == second.value
    assert len({os.getpid(), second.value, third.value, fourth.value}) == 4


def test_a_value_can_spoil_its_process():
    first, second = run_jobs([os.getpid, os.getpid], 1, seconds=600, spoils=lambda value: True)
    assert first.value != second.value


def test_a_failed_job_is_tried_again_after_the_others(tmp_path):
    jobs = [partial(os.listdir, tmp_path / "later"), partial(os.mkdir, tmp_path / "later")]
    outcomes = list(run_jobs(jobs, 1, seconds=600, attempts=2))
    assert [(each.job, each.error) for each in outcomes] == [(jobs[1], None), (jobs[0], None)]


def test_jobs_that_hang_or_never_start_are_out_of_time():
    assert [each.error for each in run_jobs([signal.pause] * 3, 2, seconds=0.5)] == [OUT_OF_TIME] * 3
    assert [each.error for each in run_jobs([signal.pause] * 2, 1, seconds=600, job_seconds=0.2)] == [OUT_OF_TIME] * 2
