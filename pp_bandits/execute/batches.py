"""Compile a loop for a fixed number of runs in lockstep, and spread batches over cores and GPUs."""

import contextlib
import math
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pp_bandits.core.settings import active_device, remembered
from pp_bandits.run.loop import Loop, Streams

T = TypeVar("T")
CPU_BATCH_BYTES = 2**26
GPU_LANES = 16384
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_ALL_CORES_BUT_ONE = threading.Semaphore(max(1, CORES - 1))
WORKING_COPIES = 4
# Each core has a batch of its own, so XLA's attempts to share one out only cost time.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}


def local_workers() -> list[Any]:
    """A device for each thread: one a GPU, or one a core, since XLA keeps a loop on one core."""
    chosen = active_device()
    pinned = jax.default_device.value is chosen
    if chosen.platform != "cpu":
        return [chosen] if pinned else jax.local_devices(backend=chosen.platform)
    devices = [chosen] if pinned else jax.local_devices(backend="cpu")
    return [devices[index % len(devices)] for index in range(max(CORES, len(devices)))]


def compile_options() -> dict[str, Any] | None:
    return _CPU_OPTIONS if active_device().platform == "cpu" else None


def batches_lapack(lowered: Any) -> bool:
    text = lowered.compiler_ir().operation.get_asm(large_elements_limit=0)
    return bool(re.search(r'@lapack_.*num_batch_dims = "[1-9]', text))


def executable(lowered: Any, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Compile a function that several threads may call at once, and that returns NumPy arrays.

    jaxlib shares a batched LAPACK call out to XLA's threads and blocks one of them until it ends,
    so as many such programs as cores can wait for ever. Only a user's own code makes those calls.
    """
    compiled = lowered.compile(options)
    turn = _ALL_CORES_BUT_ONE if batches_lapack(lowered) else contextlib.nullcontext()

    def run(*arguments: Any) -> Any:
        with turn:
            return jax.device_get(compiled(*arguments))

    return run


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@remembered
def state_bytes(loop: Loop) -> int:
    def states() -> Any:
        key = Streams.of(0).policy_init
        return loop.env.init(key), loop.policy.init(loop.problem, key)

    return max(1, size_in_bytes(jax.eval_shape(states)))


def free_bytes(device: Any = None) -> int:
    if device is None or device.platform == "cpu":
        return int(psutil.virtual_memory().available)
    stats = device.memory_stats()
    return int(stats["bytes_limit"] - stats["bytes_in_use"])


def choose_lanes(loop: Loop, seeds_a_worker: int, bytes_a_run: int, batch_size: int | None) -> int:
    """How many runs advance in lockstep.

    On a CPU, a policy with 16 lanes or fewer gets the same width whatever is asked for, and so the
    same machine code and the same rounding.
    """
    device = active_device()
    wanted = 1 << (min(seeds_a_worker, batch_size or seeds_a_worker) - 1).bit_length()
    if device.platform == "cpu":
        most = min(loop.policy.lanes(loop.problem), CPU_BATCH_BYTES // state_bytes(loop))
        most = min(most, max(16, min(wanted, CPU_BATCH_BYTES // bytes_a_run)))
    else:
        room = device.memory_stats()["bytes_limit"] // (2 * WORKING_COPIES * bytes_a_run)
        most = min(wanted, batch_size or GPU_LANES, room)
    return 1 << max(1, most).bit_length() - 1


class Program:
    """A loop over `lanes` seeds, compiled for each device on first use."""

    def __init__(self, loop: Loop, n_knobs: int, lanes: int, devices: Sequence[Any]) -> None:
        def run(seed: Any, knobs: Any) -> Any:
            return replace(loop, policy=loop.policy._with_knobs(knobs))(seed)

        # Tracing happens here, on the caller's thread, because NumPyro's handlers are global.
        batched = jax.jit(jax.vmap(run, (0, None)))
        arguments = np.zeros(lanes, np.uint32), np.zeros(n_knobs)
        self.lowered = {
            device: batched.lower(*jax.device_put(arguments, device)) for device in devices
        }
        self.lanes, self._options, self._x64 = lanes, compile_options(), jax.enable_x64.value
        self._compiled: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def compile(self, device: Any) -> Any:
        with self._lock:
            if device not in self._compiled:
                self._compiled[device] = executable(self.lowered[device], self._options)
            return self._compiled[device]

    def __call__(self, seeds: NDArray[np.uint32], knobs: Sequence[float], device: Any) -> Any:
        parts = []
        with jax.enable_x64(self._x64):
            for start in range(0, len(seeds), self.lanes):
                padded = np.resize(seeds[start : start + self.lanes], self.lanes)
                arguments = jax.device_put((padded, np.array(knobs, float)), device)
                parts.append(self.compile(device)(*arguments))
        return jax.tree.map(lambda *series: np.concatenate(series)[: len(seeds)], *parts)


_remembered_program = remembered(Program)


def program_for(loop: Loop, lanes: int, devices: Sequence[Any]) -> Program:
    blank = (0.0,) * len(loop.policy._knobs())
    shared = replace(loop, policy=loop.policy._with_knobs(blank))
    return _remembered_program(shared, len(blank), lanes, devices)


def in_parallel(jobs: Sequence[Callable[[Any], T]]) -> Iterator[T]:
    """Give each job a free worker's device, and yield results as they finish."""
    workers = local_workers()
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in workers:
        idle.put(device)

    def run(job: Callable[[Any], T]) -> T:
        device = idle.get()
        try:
            return job(device)
        finally:
            idle.put(device)

    pool = ThreadPoolExecutor(len(workers))
    # Every core is busy, so BLAS's own threads would only spin while they wait for one.
    with threadpool_limits(1, "blas"):
        try:
            for future in as_completed(pool.submit(run, job) for job in jobs):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)
