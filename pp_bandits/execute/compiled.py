"""Compile a function that is data, once for each structure, for any thread to call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.stages import Compiled, Traced

from pp_bandits.core.runtime import Device, active_device, full_precision
from pp_bandits.core.trees import Packed
from pp_bandits.execute.resources import cores
from pp_bandits.internals.compiling import batches_lapack, key_of, machine_code, may_fuse

Result = TypeVar("Result")
_ALL_CORES_BUT_ONE = threading.Semaphore(max(1, cores() - 1))


@jax.jit
def call(function: Packed, *arguments: object) -> Any:
    """JAX knows `function`, a pytree, by its structure; its numbers are arguments."""
    with full_precision():
        return function.value(*arguments)


class Machine:
    """The machine code of one trace on one device, compiled by the first thread to need it."""

    def __init__(self, trace: Traced, device: Device, fuse: bool) -> None:
        lowered = trace.lower()
        compile_it = functools.partial(machine_code, lowered, device, fuse=fuse)
        self._code: Compiled | Callable[[], Compiled] = compile_it
        self._lock = threading.Lock()
        # jaxlib shares a batched LAPACK call out to XLA's threads and blocks one of them until it
        # ends, so as many such programs as cores can wait for ever. Only users' code makes them.
        self._turn = _ALL_CORES_BUT_ONE if batches_lapack(lowered) else contextlib.nullcontext()

    def compiled(self) -> Compiled:
        with self._lock:
            if not isinstance(self._code, Compiled):
                self._code = self._code()
            return self._code

    def run(self, *arguments: object) -> Any:
        """The results, as NumPy arrays."""
        compiled = self.compiled()
        with self._turn:
            return jax.tree.map(np.asarray, compiled(*arguments))


@functools.lru_cache(maxsize=64)
def _machines(trace: Hashable, fuse: bool) -> dict[Device, Machine]:
    """Where one trace's machines are kept, until others crowd them out."""
    return {}


def machine_for(trace: Traced, device: Device) -> Machine:
    fuse = may_fuse()
    machines = _machines(key_of(trace), fuse)
    if device not in machines:
        machines[device] = Machine(trace, device, fuse)
    return machines[device]


class Executable(Generic[Result]):
    """Takes arguments like those that it was made with, and returns NumPy arrays."""

    def __init__(
        self, function: Callable[..., Result], arguments: tuple[object, ...], device: Device
    ) -> None:
        self._function = jax.device_put(Packed.of(function), device)
        self._x64 = jax.enable_x64.value
        trace = call.trace(self._function, *jax.device_put(arguments, device))
        self._machine = machine_for(trace, device)
        self.results: Result = trace.out_info
        """With a shape and a type in place of each array."""

    def compile(self) -> Compiled:
        with jax.enable_x64(self._x64):
            return self._machine.compiled()

    def bytes_needed(self) -> int:
        """By the compiler's own account, which includes its temporaries."""
        memory: Any = self.compile().memory_analysis()
        kept = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return int(kept + memory.temp_size_in_bytes)

    def __call__(self, *arguments: object) -> Result:
        with jax.enable_x64(self._x64):
            return self._machine.run(self._function, *arguments)


def executable(
    function: Callable[..., Result], *arguments: object, device: Device | None = None
) -> Executable[Result]:
    """Traced here and now, on the caller's thread; compiled when it is first needed."""
    return Executable(function, arguments, device or active_device())
