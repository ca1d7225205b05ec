"""Where and in what precision JAX computes, and the attributes that record it."""

import functools
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from typing import Any, TypeAlias

import jax

Device: TypeAlias = Any
"""A `jax.Device`, of which type checkers know nothing."""


def precision() -> str:
    return "float64" if jax.enable_x64.value else "float32"


def active_device() -> Device:
    """The device on which JAX places new work."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def active_platform() -> str:
    return str(active_device().platform)


def on_cpu() -> bool:
    """Loops take one form for a CPU, and another for an accelerator."""
    return active_platform() == "cpu"


@functools.cache
def host() -> Device:
    """The CPU; or the default device, if JAX was told to use no other."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def on_the_host() -> AbstractContextManager[object]:
    return nullcontext() if on_cpu() else jax.default_device(host())


def small_work() -> AbstractContextManager[object]:
    """Where work runs that cannot fill a GPU: on the CPU, unless the user has chosen a device."""
    return on_the_host() if jax.default_device.value is None else nullcontext()


def full_precision() -> AbstractContextManager[object]:
    """Trace under this. By default a GPU keeps ten bits in a product, too few for a Hessian."""
    return jax.default_matmul_precision("highest")


@functools.cache
def _versions() -> str:
    packages = ("pp-bandits", "jax", "numpyro")
    return ", ".join(f"{name} {metadata.version(name)}" for name in packages)


def provenance() -> dict[str, str]:
    """The attributes that every result carries."""
    return {"versions": _versions(), "device": active_device().device_kind, "dtype": precision()}
