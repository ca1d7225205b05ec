"""From a trace to machine code: fused on a CPU where that is safe, and otherwise plain."""

import logging
import os
import re
from collections.abc import Hashable

import jax
from jax.stages import Compiled, Lowered, Traced

from pp_bandits.core.runtime import Device
from pp_bandits.core.trees import numbers_digest
from pp_bandits.internals.cache import compile_or_load
from pp_bandits.internals.fingerprint import fingerprint
from pp_bandits.internals.fusing import all_loops_fit, fuse_loops
from pp_bandits.internals.lowering import copy_of, module_of, with_module
from pp_bandits.internals.options import OLDER_GENERATOR, cpu_options

TESTED_WITH = ((0, 10), (0, 11), (0, 12))
"""XLA can abort the process on a fused program, so a JAX must first pass test_fusing.py."""
_LOG = logging.getLogger("pp_bandits")


def may_fuse() -> bool:
    is_wanted = os.environ.get("PP_BANDITS_FUSE") != "0"
    return is_wanted and jax.__version_info__[:2] in TESTED_WITH


def machine_code(lowered: Lowered, device: Device, *, fuse: bool) -> Compiled:
    if device.platform != "cpu":
        return compile_or_load(lowered, {})
    if not fuse:
        return compile_or_load(lowered, cpu_options())
    try:
        return _compile_fused(lowered)
    except Exception as error:  # Whatever has changed in JAX, the plain program still stands.
        plain = compile_or_load(lowered, cpu_options())
        _LOG.warning("a program could not be fused, so it may run several times slower: %r", error)
        return plain


def _compile_fused(lowered: Lowered) -> Compiled:
    module = copy_of(module_of(lowered))  # The plain program may yet be needed.
    # The older generator's own kernels are not vectorised where they work in place.
    older_generator = bool(OLDER_GENERATOR) and all_loops_fit(module)
    links_kernels = jax.__version_info__ >= (0, 12)
    # The older generator turns a scatter into a loop, and JAX 0.12 links its kernel in.
    fuse_loops(module, scatters=older_generator or links_kernels, may_decline=links_kernels)
    options = cpu_options(older_generator=older_generator)
    return compile_or_load(with_module(lowered, module), options)


def batches_lapack(lowered: Lowered) -> bool:
    """Whether the program hands LAPACK a stack of matrices in one call."""
    text = str(module_of(lowered).operation.get_asm(large_elements_limit=0))
    return bool(re.search(r'@lapack_.*num_batch_dims = "[1-9]', text))


def key_of(trace: Traced) -> Hashable:
    """JAX makes this anew when anything that shapes the trace changes."""
    return trace.jaxpr


def digest_of(trace: Traced) -> str:
    """A hash of the code and its constants, the same in every process with the same libraries."""
    closed = trace.jaxpr
    return fingerprint(closed.jaxpr) + numbers_digest(list(closed.consts))
