"""The options that XLA compiles with. It may rename any of them, which must cost only speed."""

import functools
from typing import Any

import jax

Options = dict[str, Any]

_NEWER_GENERATOR = "xla_cpu_use_fusion_emitters"
_HAS_TWO_GENERATORS = jax.__version_info__ < (0, 11)
OLDER_GENERATOR: Options = {_NEWER_GENERATOR: False} if _HAS_TWO_GENERATORS else {}
"""JAX 0.10 still has XLA's older CPU code generator, which takes half the time to compile."""

FOR_A_CPU: Options = {
    # Each core has a batch of its own, so XLA's attempts to share one out only cost time.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # At level 3, LLVM unrolls short loops over exp and log before it can vectorise them.
    "xla_backend_optimization_level": 2,
    # This library's kernels cannot be called from within a fused loop.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# Where a CPU has these vectors, Beta draws and SMC take a third less time; under JAX 0.10, more.
if jax.__version_info__ >= (0, 12):
    FOR_A_CPU["xla_cpu_prefer_vector_width"] = 512


def cpu_options(*, older_generator: bool = False) -> Options:
    """For a program that will run for long."""
    generator = dict.fromkeys(OLDER_GENERATOR, not older_generator)
    return known_options(FOR_A_CPU) | generator


def quick_options() -> Options:
    """For a program that takes longer to compile than to run."""
    return OLDER_GENERATOR | known_options({"xla_backend_optimization_level": 0})


def known_options(options: Options) -> Options:
    """Those that this XLA accepts. To ask is to compile, so all are first tried at once."""
    if _are_known(*options.items()):
        return options
    return {option: value for option, value in options.items() if _are_known((option, value))}


@functools.cache
def _are_known(*options: tuple[str, Any]) -> bool:
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda: None).lower().compile(dict(options))
        except (RuntimeError, ValueError):
            return False
    return True
