"""Work that other threads do a little before it is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_ahead(work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int, threads: int = 1) -> Iterator[Result]:
    """`map`, with at most `ahead` results waiting. `Executor.map` would draw every job at once."""
    with ThreadPoolExecutor(threads, thread_name_prefix="fastrec-ahead") as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
