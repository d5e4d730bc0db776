"""Runs jobs in other processes, so that a crash, a hang or a broken GPU context costs only one of them."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any, NamedTuple

from fastrec.benchmarks.runner import one_line

OUT_OF_TIME = "out of time"
EXIT_SECONDS = 3


class Outcome(NamedTuple):
    job: Any
    value: Any = None
    error: str | None = None
    seconds: float = 0.0


def kill_group(leader: int) -> None:
    """End a process that was started as the leader of a group, and the compilers that it has started."""
    for kill in os.killpg, os.kill:  # it may not have made its group yet
        with suppress(ProcessLookupError, PermissionError):
            kill(leader, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    os.setpgrp()
    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv()
            try:
                connection.send((job(), None))
            except Exception as error:
                connection.send((None, one_line(error)))


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # a forked process could not use the GPU
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def begin(self, job: Callable[[], Any]) -> None:
        self.job, self.started = job, monotonic()
        self.connection.send(job)

    def outcome(self) -> Outcome:
        try:
            value, error = self.connection.recv() if self.connection.poll() else (None, OUT_OF_TIME)
        except (EOFError, OSError):
            value, error = None, "its process died"
        return Outcome(self.job, value, error, monotonic() - self.started)

    def stop(self, patience: float = 0) -> None:
        self.connection.close()  # an idle process ends by itself then
        wait([self.process.sentinel], patience)
        kill_group(self.process.pid)
        self.process.join()


def run_jobs(
    jobs: Iterable[Callable[[], Any]],
    processes: int,
    seconds: float,
    job_seconds: float = float("inf"),
    attempts: int = 1,
    spoils: Callable[[Any], bool] = lambda value: False,
) -> Iterator[Outcome]:
    """Yield one outcome for each job, as they end, within `seconds` in all.

    A process takes one job after another, until one fails or returns a value that `spoils` it.
    """
    waiting, deadline = deque((job, attempts) for job in jobs), monotonic() + seconds
    idle: list[_Worker] = []
    busy: dict[_Worker, int] = {}
    try:
        while busy or (waiting and monotonic() < deadline):
            while waiting and len(busy) < processes and monotonic() < deadline:
                worker = idle.pop() if idle else _Worker()
                job, busy[worker] = waiting.popleft()
                worker.begin(job)
            ends = {worker: min(deadline, worker.started + job_seconds) for worker in busy}
            wait([worker.connection for worker in busy], max(min(ends.values(), default=0) - monotonic(), 0))
            for worker in [worker for worker in busy if worker.connection.poll() or monotonic() >= ends[worker]]:
                outcome, attempts_left = worker.outcome(), busy.pop(worker) - 1
                if outcome.error or spoils(outcome.value) or not waiting:
                    worker.stop(0 if outcome.error else EXIT_SECONDS)
                else:
                    idle.append(worker)
                if outcome.error and attempts_left and monotonic() < ends[worker]:
                    waiting.append((outcome.job, attempts_left))
                else:
                    yield outcome
        yield from (Outcome(job, error=OUT_OF_TIME) for job, _ in waiting)
    finally:
        for worker in (*idle, *busy):
            worker.stop()
