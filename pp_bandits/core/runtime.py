"""Where and in what precision JAX computes, and the attributes that record it."""

import functools
from importlib import metadata
from typing import Any

import jax

_IS_OLDER = jax.__version_info__ < (0, 11)
OLDER_GENERATOR: Any = {"xla_cpu_use_fusion_emitters": False} if _IS_OLDER else {}
"""JAX 0.10 still has XLA's older CPU code generator, which takes half the time to compile."""


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda: None).lower().compile({option: value})
        except (RuntimeError, ValueError):
            return False
    return True


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """XLA may rename its internal options in any release, which must cost only speed."""
    return {option: value for option, value in options.items() if _is_known(option, value)}


def precision() -> str:
    return "float64" if jax.enable_x64.value else "float32"


def active_device() -> Any:
    """The device on which JAX places new work."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    """Loops take one form for a CPU, and another for an accelerator."""
    return active_device().platform == "cpu"


def full_precision() -> Any:
    """Trace under this. By default a GPU keeps ten bits in a product, too few for a Hessian."""
    return jax.default_matmul_precision("highest")


@functools.cache
def _versions() -> str:
    packages = ("pp-bandits", "jax", "numpyro")
    return ", ".join(f"{name} {metadata.version(name)}" for name in packages)


def provenance() -> dict[str, str]:
    """The attributes that every result carries."""
    return {"versions": _versions(), "device": active_device().device_kind, "dtype": precision()}
