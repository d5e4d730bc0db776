import threading

import pytest

from fastrec.data.ahead import map_ahead


def test_jobs_are_done_in_order_on_another_thread_and_not_far_ahead():
    jobs = iter(range(20))
    results = map_ahead(lambda job: (job, threading.get_ident()), jobs, ahead=3)
    first, thread = next(results)
    assert (first, next(jobs)) == (0, 4)
    assert thread != threading.get_ident()
    assert [job for job, _ in results] == [job for job in range(1, 20) if job != 4]


def test_an_error_in_a_job_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda job: 1 / job, [2, 1, 0], ahead=3))
