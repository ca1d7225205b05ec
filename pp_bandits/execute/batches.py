"""Advance a fixed number of runs in lockstep, on any of the local devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.core.runtime import Device, active_device, on_cpu
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.resources import free_bytes

CPU_BATCH_BYTES = 2**26
STEADY_LANES = 16
"""On a CPU, this many lanes are kept even for fewer seeds."""
WIDTHS_AN_OCTAVE = 8
"""A GPU's batches come in a few widths, so that similar studies share compiled code."""
WORKING_COPIES = 4
USABLE_SHARE = 0.8

OfEach = TypeVar("OfEach")
OfFirst = TypeVar("OfFirst")


def size_in_bytes(tree: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def choose_lanes(lanes: int, seeds_a_worker: int, bytes_a_run: int, batch_size: int | None) -> int:
    """How many runs advance in lockstep.

    On a CPU, a policy with `STEADY_LANES` or fewer gets the same width whatever seeds are asked
    for, and so the same machine code and the same rounding.
    """
    seeds = min(seeds_a_worker, batch_size or seeds_a_worker)
    if not on_cpu():
        # Only a start: the compiler's account of the memory has the last word.
        return _even_width(
            seeds, most=free_bytes(active_device()) // (WORKING_COPIES * bytes_a_run)
        )
    wanted = max(STEADY_LANES, _power_of_two_above(seeds))
    return _power_of_two_below(min(lanes, CPU_BATCH_BYTES // bytes_a_run, wanted))


def _even_width(seeds: int, most: int) -> int:
    """That of the fewest batches that hold the seeds. A step costs a GPU the same at any width."""
    most = max(1, most)
    n_batches = -(-seeds // most)
    width = -(-seeds // n_batches)
    step = max(1, _power_of_two_below(width) // WIDTHS_AN_OCTAVE)
    return min(most, -(-width // step) * step)


def _power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _power_of_two_below(number: int) -> int:
    return 1 << (max(1, number).bit_length() - 1)


def lanes_that_fit(bytes_needed: Callable[[int], int], lanes: int, device: Device) -> int:
    """Temporaries can outweigh a run's state many times, and only the compiler knows them."""
    room = USABLE_SHARE * free_bytes(device)
    wanted = lanes
    while (needed := _or_too_many(bytes_needed, lanes, room)) > room:
        if lanes == 1:
            raise ValueError(
                f"one run needs {needed / 1e9:,.2f} GB on the device, which is not free; use fewer "
                "steps, a larger record_every or the CPU"
            )
        lanes = _even_width(wanted, most=int(lanes * room / needed))
    return lanes


def _or_too_many(bytes_needed: Callable[[int], int], lanes: int, room: float) -> float:
    """The compiler tunes kernels on the device, and so may itself run out of memory."""
    try:
        return bytes_needed(lanes)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 4 * room


class Batches(Generic[OfEach, OfFirst]):
    """`function(seeds)` gives arrays over seeds, and something about the first of them alone."""

    def __init__(
        self,
        function: Callable[[Array], tuple[OfEach, OfFirst]],
        lanes: int,
        devices: Sequence[Device],
    ) -> None:
        def bytes_needed(width: int) -> int:
            return executable(
                function, np.zeros(width, np.uint32), device=devices[0]
            ).bytes_needed()

        self.lanes = lanes if on_cpu() else lanes_that_fit(bytes_needed, lanes, devices[0])
        seeds = np.zeros(self.lanes, np.uint32)
        self._on = {each: executable(function, seeds, device=each) for each in set(devices)}
        self.results: OfEach = self._on[devices[0]].results[0]
        """With a shape and a type in place of each array."""

    def __call__(self, seeds: NDArray[np.uint32], device: Device) -> tuple[OfEach, OfFirst]:
        starts = range(0, len(seeds), self.lanes)
        padded = (np.resize(seeds[start : start + self.lanes], self.lanes) for start in starts)
        parts, firsts = zip(*map(self._on[device], padded), strict=True)
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(seeds)], *parts), firsts[0]


def spans(wanted: NDArray[np.bool_], size: int) -> Iterator[tuple[int, int]]:
    """Cut each stretch of true entries into pieces of at most `size`."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    for first, end in zip(edges[::2], edges[1::2], strict=True):
        yield from ((start, min(start + size, end)) for start in range(first, end, size))
