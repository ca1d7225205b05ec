"""Advance a fixed number of runs in lockstep, on any of the local devices."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from pp_bandits.core.runtime import active_device, on_cpu
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.resources import free_bytes

CPU_BATCH_BYTES = 2**26
GPU_LANES = 16384
WORKING_COPIES = 4
USABLE_SHARE = 0.8


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def choose_lanes(lanes: int, seeds_a_worker: int, bytes_a_run: int, batch_size: int | None) -> int:
    """How many runs advance in lockstep.

    On a CPU, a policy with 16 lanes or fewer gets the same width whatever seeds are asked for, and
    so the same machine code and the same rounding.
    """
    wanted = 1 << (min(seeds_a_worker, batch_size or seeds_a_worker) - 1).bit_length()
    if on_cpu():
        most = min(lanes, CPU_BATCH_BYTES // bytes_a_run, max(16, wanted))
    else:
        room = free_bytes(active_device()) // (2 * WORKING_COPIES * bytes_a_run)
        most = min(wanted, batch_size or GPU_LANES, room)
    return 1 << max(1, most).bit_length() - 1


def _lanes_that_fit(function: Any, lanes: int, device: Any) -> int:
    """Temporaries can outweigh a run's state many times, and only the compiler knows them."""
    room = USABLE_SHARE * free_bytes(device)
    while True:
        needed = executable(function, np.zeros(lanes, np.uint32), device=device).bytes_needed()
        if needed <= room:
            return lanes
        if lanes == 1:
            raise ValueError(
                f"one run needs {needed / 1e9:,.2f} GB on the device, which is not free; use fewer "
                "steps, a larger record_every or the CPU"
            )
        lanes = 1 << max(1, int(lanes * room / needed)).bit_length() - 1


class Batches:
    """`function(seeds)` gives arrays over seeds, and something about the first of them alone."""

    def __init__(self, function: Any, lanes: int, devices: Sequence[Any]) -> None:
        if not on_cpu():
            lanes = _lanes_that_fit(function, lanes, devices[0])
        seeds = np.zeros(lanes, np.uint32)
        self._on = {each: executable(function, seeds, device=each) for each in set(devices)}
        self.lanes, self.results = lanes, self._on[devices[0]].results[0]

    def __call__(self, seeds: NDArray[np.uint32], device: Any) -> tuple[Any, Any]:
        starts = range(0, len(seeds), self.lanes)
        padded = (np.resize(seeds[start : start + self.lanes], self.lanes) for start in starts)
        parts, firsts = zip(*map(self._on[device], padded), strict=True)
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(seeds)], *parts), firsts[0]


def spans(wanted: NDArray[np.bool_], size: int) -> Iterator[tuple[int, int]]:
    """Cut each stretch of true entries into pieces of at most `size`."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    for first, end in zip(edges[::2], edges[1::2], strict=True):
        yield from ((start, min(start + size, end)) for start in range(first, end, size))
