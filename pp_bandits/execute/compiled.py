"""Compile a function that is data, once for each structure, for any thread to call."""

import contextlib
import functools
import re
import threading
from typing import Any

import jax
import numpy as np

from pp_bandits.core.runtime import OLDER_GENERATOR, active_device, full_precision, known_options
from pp_bandits.core.trees import Packed
from pp_bandits.execute.fusing import all_loops_fit, fuse_loops
from pp_bandits.execute.resources import cores

_ALL_CORES_BUT_ONE = threading.Semaphore(max(1, cores() - 1))
_ONE_REWRITE = threading.Lock()
# Each core has a batch of its own, so XLA's attempts to share one out only cost time.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # At level 3, LLVM unrolls short loops over exp and log before it can vectorise them.
    "xla_backend_optimization_level": 2,
    # This library's kernels cannot be called from within a fused loop.
    "xla_cpu_experimental_ynn_fusion_type": "",
}


@jax.jit
def call(function: Packed, *arguments: Any) -> Any:
    """JAX knows `function`, a pytree, by its structure; its numbers are arguments."""
    with full_precision():
        return function.value(*arguments)


def batches_lapack(lowered: Any) -> bool:
    text = lowered.compiler_ir().operation.get_asm(large_elements_limit=0)
    return bool(re.search(r'@lapack_.*num_batch_dims = "[1-9]', text))


def _tune(module: Any) -> dict[str, Any]:
    """Rewrite the module for a CPU, and choose the options to compile it with."""
    # The older generator's own kernels are not vectorised where they work in place.
    older = bool(OLDER_GENERATOR) and all_loops_fit(module)
    fuse_loops(module, scatters=older)
    return known_options(_CPU_OPTIONS) | dict.fromkeys(OLDER_GENERATOR, not older)


class _Machine:
    """The machine code of one trace on one device."""

    def __init__(self, lowered: Any, device: Any) -> None:
        self._lowered, self._lock = lowered, threading.Lock()
        # Devices may share a module, so it is rewritten before any thread can be compiling it.
        with _ONE_REWRITE:
            self._options = _tune(lowered.compiler_ir()) if device.platform == "cpu" else None
        self._ready: tuple[Any, Any] | None = None

    def ready(self) -> tuple[Any, Any]:
        """The compiled code, and the turn to take before running it.

        jaxlib shares a batched LAPACK call out to XLA's threads and blocks one of them until it
        ends, so as many such programs as cores can wait for ever. Only users' code makes them.
        """
        with self._lock:
            if self._ready is None:
                risky = batches_lapack(self._lowered)
                turn = _ALL_CORES_BUT_ONE if risky else contextlib.nullcontext()
                self._ready, self._lowered = (self._lowered.compile(self._options), turn), None
            return self._ready


@functools.lru_cache(maxsize=64)
def _machines(jaxpr: Any) -> dict[Any, _Machine]:
    """Keyed on the trace itself, which JAX makes anew when anything that shapes it changes."""
    return {}


def machine_for(trace: Any, device: Any) -> _Machine:
    machines = _machines(trace.jaxpr)
    if device not in machines:
        machines[device] = _Machine(trace.lower(), device)
    return machines[device]


class Executable:
    """Takes arguments like those that it was made with, and returns NumPy arrays."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], device: Any) -> None:
        self._function, *placed = jax.device_put((Packed.of(function), *arguments), device)
        self._x64 = jax.enable_x64.value
        trace = call.trace(self._function, *placed)
        self.results = trace.out_info
        self._machine = machine_for(trace, device)

    def compile(self) -> None:
        with jax.enable_x64(self._x64):
            self._machine.ready()

    def bytes_needed(self) -> int:
        """By the compiler's own account, which includes its temporaries."""
        self.compile()
        about = self._machine.ready()[0].memory_analysis()
        parts = about.argument_size_in_bytes, about.output_size_in_bytes, about.temp_size_in_bytes
        return int(sum(parts))

    def __call__(self, *arguments: Any) -> Any:
        with jax.enable_x64(self._x64):
            compiled, turn = self._machine.ready()
            with turn:
                return jax.tree.map(np.asarray, compiled(self._function, *arguments))


def executable(function: Any, *arguments: Any, device: Any = None) -> Executable:
    """Traced here and now, on the caller's thread; compiled when it is first needed."""
    return Executable(function, arguments, device or active_device())
