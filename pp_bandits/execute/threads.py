"""Run compiled programs on threads, which leaves the caller free to take a Ctrl-C."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from pp_bandits.core.runtime import Device
from pp_bandits.execute.resources import local_workers

T = TypeVar("T")
Item = TypeVar("Item")


def in_parallel(jobs: Sequence[Callable[[Device], T]]) -> Iterator[T]:
    """Give each job a free worker's device, and yield results as they finish."""
    # Every core is busy, so BLAS's own threads would only spin while they wait for one.
    with threadpool_limits(1, "blas"):
        yield from _on_threads(jobs, local_workers())


def map_in_parallel(function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """The results in the items' order, for a function that knows its own device."""

    def job(at: int, item: Item, device: Device) -> tuple[int, T]:
        return at, function(item)

    results = dict(in_parallel([functools.partial(job, *each) for each in enumerate(items)]))
    return [results[at] for at in range(len(results))]


def interruptibly(job: Callable[[], T]) -> T:
    return next(_on_threads([lambda _: job()], [None]))


def _on_threads(jobs: Sequence[Callable[[Device], T]], workers: Sequence[Device]) -> Iterator[T]:
    """A compiled program cannot be stopped, so on any exit those running are left to end."""
    free = list(workers)
    this_thread = threading.local()
    finished = queue.SimpleQueue[Future[T]]()

    def take_a_device() -> None:
        this_thread.device = free.pop(0)

    def run(job: Callable[[Device], T]) -> T:
        return job(this_thread.device)

    pool = ThreadPoolExecutor(len(free), initializer=take_a_device)
    try:
        for job in jobs:
            pool.submit(run, job).add_done_callback(finished.put)
        for _ in jobs:
            yield _next(finished).result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _next(finished: queue.SimpleQueue[T]) -> T:
    """Wakes now and then, since a signal that reaches another thread does not end a wait."""
    while True:
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=0.2)
