"""Keep machine code from one run of a script to the next.

JAX's own cache is a setting of the whole process, and so is the user's to make. Where they have not
made it, our programs alone are kept here. The code is traced every time, and an entry is named by
all that the compiler is given, so none can be stale.
"""

import logging
import os
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.stages import Compiled, Lowered

from pp_bandits.core import cache_folder
from pp_bandits.internals.lowering import backend_of, with_backend
from pp_bandits.internals.options import Options

_LOG = logging.getLogger("pp_bandits")


def compile_or_load(lowered: Lowered, options: Options) -> Compiled:
    if _is_wanted():
        try:
            return with_backend(lowered, _Keeper(backend_of(lowered))).compile(options)
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            _LOG.debug("this JAX's compiled code cannot be kept: %r", error)
    return lowered.compile(options)


def _is_wanted() -> bool:
    settings = jax.config.values
    has_own_folder = settings.get("jax_compilation_cache_dir")
    is_allowed = settings.get("jax_enable_compilation_cache")
    is_switched_off = os.environ.get("PP_BANDITS_CACHE") == "0"
    return bool(is_allowed and not has_own_folder and not is_switched_off)


class _Keeper:
    """Stands in for one of XLA's backends, and looks in the folder before it compiles."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile_and_load(
        self, module: ir.Module, executable_devices: Any, compile_options: Any, **callbacks: Any
    ) -> Any:
        from jax._src import cache_key  # Here, so that a JAX without it loses only the cache.

        backend = self._backend
        if callbacks:  # They belong to this process.
            return backend.compile_and_load(
                module, executable_devices, compile_options, **callbacks
            )

        # JAX's key covers the program, the options, its own version and the processor's features.
        devices: Any = np.array(list(executable_devices))
        key = cache_key.get(module, devices, compile_options, backend)
        name = key.rpartition("-")[2]  # The hash, without the function's name before it.
        if content := cache_folder.read(name):
            try:
                return backend.deserialize_executable(content, executable_devices, compile_options)
            except jax.errors.JaxRuntimeError as error:
                _LOG.debug("compiled code could not be loaded: %r", error)

        executable = backend.compile_and_load(module, executable_devices, compile_options)
        try:
            cache_folder.write(name, executable.serialize())
        except jax.errors.JaxRuntimeError as error:
            _LOG.debug("compiled code could not be kept: %r", error)
        return executable
