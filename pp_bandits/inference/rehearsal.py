"""Try a user's kernel on densities whose answers are known, before it meets a posterior.

Chains start from exact draws. A right kernel keeps them exact however slowly it mixes, so a drift
is the kernel's fault. The same chains show how soon it forgets where it was.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.core.errors import explained
from pp_bandits.core.runtime import full_precision, on_the_host
from pp_bandits.core.trees import numbers_digest
from pp_bandits.inference.foreign import WHAT_KERNELS_ARE_LIKE, Kernel, run_chain
from pp_bandits.internals.epochs import trace_epoch
from pp_bandits.internals.programs import Program, traced
from pp_bandits.kernels.random import key_shape, seed_key

STEPS, CHAINS_A_BATCH, MOST_BATCHES = 96, 128, 32
WIDE, NARROW = 1.0, 0.6
"""A whitened posterior is near a standard normal, but may have a steep side."""
SHIFT, SKEW, COUPLING = 0.3, 0.2, 0.3
TOLERANCE, STANDARD_ERRORS, ENOUGH_PRECISION = 0.02, 5.0, 0.015
"""In sds of a statistic. The tolerance leaves room for what a warm-up's adaptation disturbs."""
STATISTICS = "mean", "width", "shape", "correlation"
_RELAXATION_TIMES: dict[tuple[str, str], float] = {}
"""Of the kernels that have passed, by their traces."""


class Known(NamedTuple):
    """A shifted, skewed and correlated density, which `to_normal` maps to a standard normal."""

    scale: Array

    def from_normal(self, normal: Array) -> Array:
        coupled = normal + COUPLING * _partners(normal)
        return SHIFT + self.scale * (coupled + SKEW * jnp.hypot(1, coupled))

    def to_normal(self, position: Array) -> Array:
        coupled = self._unskewed(position)
        return coupled - COUPLING * _partners(coupled)

    def log_density(self, position: Array) -> Array:
        coupled = self._unskewed(position)
        stretch = 1 + SKEW * coupled / jnp.sqrt(1 + coupled**2)
        return -(self.to_normal(position) ** 2 / 2 + jnp.log(stretch)).sum()

    def _unskewed(self, position: Array) -> Array:
        skewed = (position - SHIFT) / self.scale
        return (skewed - SKEW * jnp.sqrt(skewed**2 + 1 - SKEW**2)) / (1 - SKEW**2)


def _partners(values: Array) -> Array:
    """For each odd coordinate the one before it, and 0 for each even one."""
    return jnp.where(jnp.arange(len(values)) % 2 == 1, jnp.roll(values, 1), 0)


def _statistics(normal: Array) -> Array:
    """`[statistic, size]`. Of a standard normal, each has mean 0 and an sd of about 1."""
    width = (normal**2 - 1) / math.sqrt(2)
    shape = (jnp.cos(2 * normal) - math.exp(-2)) * math.sqrt(2)
    return jnp.stack([normal, width, shape, normal * _partners(normal)])


class _Batch(NamedTuple):
    drifts: Array
    """Each chain's statistics, averaged over its later steps: `[chains, statistic, size]`."""
    correlations: Array
    """Of the mean's and the width's statistics with their first values: `[lag, 2, size]`."""


def _batch(kernel: Kernel, size: int, scale: Array, key: Array) -> _Batch:
    known = Known(scale)

    def chain(key: Array) -> Array:
        for_start, for_steps = jax.random.split(key)
        start = known.from_normal(jax.random.normal(for_start, (size,)))
        found = run_chain(
            kernel, known.log_density, start, for_steps, warmup=0, draws=STEPS, thin=1
        )
        return jax.vmap(known.to_normal)(found.positions)

    normals = jax.vmap(chain)(jax.random.split(key, CHAINS_A_BATCH))
    series = jax.vmap(jax.vmap(_statistics))(normals)
    first, later = jnp.split(series[:, :, :2], [1], axis=1)
    # By the squared change, whose noise vanishes as a kernel slows, unlike that of a product.
    correlations = 1 - ((later - first) ** 2).sum(0) / (later**2 + first**2).sum(0)
    return _Batch(series[:, STEPS // 3 :].mean(1), correlations)


@jax.jit
def _run(program: Program, scale: Array, number: Array) -> _Batch:
    found: _Batch = program(scale, seed_key(number))
    return found


def rehearse(kernel: Kernel, size: int) -> float | None:
    """The steps in which the kernel's correlation falls by a factor of e, if that can be found.

    Raises:
        ValueError: If the kernel cannot run, or changes the distribution.
    """
    try:
        with explained("kernel"):
            program = traced(functools.partial(_batch, kernel, size), jnp.ones(()), key_shape())
    except ValueError as error:
        raise ValueError(f"MCMC's {error}. {WHAT_KERNELS_ARE_LIKE}") from error
    if any(isinstance(each, jax.core.Tracer) for each in program.arrays):
        return None  # Its settings are not known until the caller's own program runs.
    trace = program.code.digest, numbers_digest(program)
    if trace not in _RELAXATION_TIMES:
        correlations = _checked(program, WIDE)
        _checked(program, NARROW)
        _RELAXATION_TIMES[trace] = _relaxation_time(correlations)
    return _RELAXATION_TIMES[trace]


def _checked(program: Program, scale: float) -> NDArray[np.float64]:
    """The correlations. Chains are added until a drift that matters would have shown."""
    batches: list[_Batch] = []
    for number in range(MOST_BATCHES):
        with jax.core.eval_context(), trace_epoch(None), full_precision(), on_the_host():
            batches.append(jax.device_get(_run(program, jnp.full((), scale, float), number)))
        drifts = np.concatenate([each.drifts for each in batches], dtype=np.float64)
        pooled = drifts.mean(-1, keepdims=True)
        _refuse_drift(np.concatenate([pooled, drifts], -1))
        if pooled.std(0).max() < ENOUGH_PRECISION * math.sqrt(len(pooled)):
            break
    return np.asarray(np.mean([each.correlations for each in batches], 0, np.float64))


def _refuse_drift(drifts: NDArray[np.float64]) -> None:
    if np.isfinite(drifts).all():
        errors = drifts.std(0) / math.sqrt(len(drifts))
        excess = (abs(drifts.mean(0)) - STANDARD_ERRORS * errors).max(-1)
        if excess.max() <= TOLERANCE:
            return
        symptom = f"changed their {STATISTICS[excess.argmax()]}"
    else:
        symptom = "sent them to infinity or NaN"
    raise ValueError(
        "MCMC's kernel does not leave its density invariant: given exact draws of a known density, "
        f"it {symptom}. It gets the whole log posterior, so a sampler that wants a likelihood and "
        "adds a Gaussian prior, as an elliptical slice does, counts a prior twice; give that one "
        "lambda z: log_density(z) + z @ z / 2, and a standard normal prior. A sampler with no "
        "accept step needs a smaller step. Otherwise, check its accept step"
    )


def _relaxation_time(correlations: NDArray[np.float64]) -> float:
    worst = abs(correlations).max((1, 2))
    if worst[-1] >= 1:
        return math.inf
    if worst[-1] > 1 / math.e:
        return len(worst) / -math.log(worst[-1])
    # The last such lag, since a kernel with momentum swings through 0 and back.
    return float(np.flatnonzero(worst > 1 / math.e).max(initial=-1) + 2)
