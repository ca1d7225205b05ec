"""Run compiled programs on threads, which leaves the caller free to take a Ctrl-C."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from pp_bandits.execute.resources import local_workers

T = TypeVar("T")


def in_parallel(jobs: Sequence[Callable[[Any], T]]) -> Iterator[T]:
    """Give each job a free worker's device, and yield results as they finish."""
    # Every core is busy, so BLAS's own threads would only spin while they wait for one.
    with threadpool_limits(1, "blas"):
        yield from _on_threads(jobs, local_workers())


def map_in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """The results in the items' order, for a function that knows its own device."""

    def job(at: int, item: Any, device: Any) -> tuple[int, T]:
        return at, function(item)

    found = dict(in_parallel([functools.partial(job, *each) for each in enumerate(items)]))
    return [found[at] for at in range(len(found))]


def interruptibly(job: Callable[[], T]) -> T:
    return next(_on_threads([lambda _: job()], [None]))


def _on_threads(jobs: Sequence[Callable[[Any], T]], workers: Sequence[Any]) -> Iterator[T]:
    """A compiled program cannot be stopped, so on any exit those running are left to end."""
    free, own, finished = list(workers), threading.local(), queue.SimpleQueue[Future[T]]()
    pool = ThreadPoolExecutor(len(free), initializer=lambda: setattr(own, "device", free.pop(0)))
    try:
        for job in jobs:
            pool.submit(lambda each: each(own.device), job).add_done_callback(finished.put)
        for _ in jobs:
            yield _next(finished).result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _next(finished: queue.SimpleQueue[T]) -> T:
    """Wakes now and then, since a signal that reaches another thread does not end a wait."""
    while True:
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=0.2)
