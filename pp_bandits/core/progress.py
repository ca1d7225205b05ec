"""Show a study's progress: as a bar, or as a few lines where standard error is a file."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

LINES = 4


@contextmanager
def progress_of(total: int, done: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of runs that have finished."""
    if not is_shown or sys.stderr.isatty() or "ipykernel" in sys.modules:
        with tqdm(total=total, initial=done, unit="run", disable=not is_shown, leave=False) as bar:
            yield bar.update
        return

    def advance(count: int) -> None:
        nonlocal done
        before = done
        done += count
        if LINES * done // total > LINES * before // total:
            print(f"{done:,} of {total:,} runs", file=sys.stderr, flush=True)

    yield advance


def say_progress(done: int, total: int, next_piece: str) -> None:
    """For work in a few long pieces."""
    print(f"{done + 1:,} of {total:,}: {next_piece}", file=sys.stderr, flush=True)
