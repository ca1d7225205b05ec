"""Time every kind of loop on the newest JAX and on the oldest, each under its own Python.

Each side has a process of its own, and they take turns. With --release, an earlier commit takes
turns too, on the newest JAX.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import benchmark
import numpy as np
from timing import REPEATS, timed

ROOT = Path(__file__).parents[1]
MOST_OVER_THE_OLDEST = 1.25
LOOPS = {
    "Beta Thompson": ("Beta Thompson", 8192, 2000),
    "UCB1": ("UCB1", 32768, 2000),
    "Laplace": ("Laplace Thompson", 512, 5000),
    "EP": ("EP Thompson", 256, 5000),
    "Auto": ("Auto Thompson", 128, 5000),
    "SMC": ("SMC Thompson", 32, 5000),
    "NUTS": ("NUTS Thompson", 8, 5000),
    "Ordinal": ("Ordinal Thompson", 128, 5000),
    "3 by 20": ("Laplace Thompson", 128, 5000, 3, 20),
    "3 by 60": ("Laplace Thompson", 16, 5000, 3, 60),
    "50 by 10": ("Laplace Thompson", 32, 5000, 50, 10),
}
"""The arguments of `benchmark.ours`."""


class Side(NamedTuple):
    python: str
    source: Path


def serve(loop: str) -> None:
    """Run the loop for each line that arrives, and answer with its time."""
    warnings.simplefilter("ignore")
    run = benchmark.ours(*LOOPS[loop])
    print("ready", flush=True)
    for _ in sys.stdin:
        print(timed(run)[0], flush=True)


@contextlib.contextmanager
def worker(side: Side, loop: str) -> Iterator[subprocess.Popen]:
    env = os.environ | benchmark.NO_CACHE | {"PYTHONPATH": str(side.source), "JAX_PLATFORMS": "cpu"}
    command = [side.python, __file__, "--serve", loop]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


def seconds_of_one_run(process: subprocess.Popen) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def row(loop: str, sides: list[Side]) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(worker(side, loop)) for side in sides]
        for process in workers:
            process.stdout.readline()
        first, *later = [list(map(seconds_of_one_run, workers)) for _ in range(1 + REPEATS)]
    warm = np.min(later, axis=0)
    _, seeds, steps, *_ = LOOPS[loop]
    ratio = warm[0] / warm[1]
    found = {
        "loop": loop,
        "runs": f"{seeds:,}",
        "steps/s, newest": f"{seeds * steps / warm[0]:,.0f}",
        "oldest": f"{seeds * steps / warm[1]:,.0f}",
        "warm time, newest over oldest": f"{ratio:.2f}"
        + " MISSED" * int(ratio > MOST_OVER_THE_OLDEST),
        "first run s": f"{first[0]:.1f} and {first[1]:.1f}",
    }
    if len(sides) > 2:
        found["warm speed over the release's"] = f"{warm[2] / warm[0]:.2f}"
        found["first run's time over the release's"] = f"{first[0] / first[2]:.2f}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--newest", metavar="PYTHON", default=ROOT / ".venv-3.13/bin/python")
    parser.add_argument("--oldest", metavar="PYTHON", default=ROOT / ".venv-3.11/bin/python")
    parser.add_argument("--only", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--release", metavar="COMMIT")
    parser.add_argument("--serve", choices=LOOPS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve)
        return

    sides = [Side(args.newest, ROOT), Side(args.oldest, ROOT)]
    for side in sides:
        subprocess.run([side.python, "-c", "import jax; print('JAX', jax.__version__)"], check=True)
    with tempfile.TemporaryDirectory() as release:
        if args.release:
            benchmark.check_out(args.release, release)
            sides.append(Side(args.newest, Path(release)))
        benchmark.print_table(row(loop, sides) for loop in args.only)


if __name__ == "__main__":
    main()
