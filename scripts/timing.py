"""What the benchmark's rows share."""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

Row = dict[str, Any]
REPEATS, ENOUGH_SECONDS = 3, 20
_machine: Any = None


def share_machine(lock: Any) -> None:
    """Start a process that works only while it holds the lock."""
    global _machine
    _machine = lock
    warnings.simplefilter("ignore")


def in_turns(function: Callable[..., Any], *arguments: Any) -> Any:
    with _machine:
        return function(*arguments)


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    """Another process may have a turn first, so that both meet the machine at the same pace."""
    if _machine:
        _machine.release()
        time.sleep(0.05)
        _machine.acquire()
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def best_times(*jobs: Callable[[], Any]) -> list[float]:
    """The best of three turns each, or of fewer if those take long."""
    turns: list[list[float]] = []
    while len(turns) < REPEATS and np.sum(turns) < ENOUGH_SECONDS:
        turns.append([timed(job)[0] for job in jobs])
    return np.min(turns, axis=0).tolist()


def peak_gb(who: int = resource.RUSAGE_SELF) -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(who).ru_maxrss * unit / 1e9:.2f}"


def mean_and_se(values: Any) -> str:
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.1f}"


def limit(what: str, found: float, most: float, detail: str, cost: float | None = None) -> Row:
    """`cost` is the time to set beside another commit's."""
    verdict = f"{most:.3g}" + ("" if found <= most else " MISSED")
    row = {"work": what, "measured": f"{found:.3g}", "at most": verdict, "detail": detail}
    return row | {"cost": cost}
