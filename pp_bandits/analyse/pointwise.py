"""What a fit holds for each draw and each row: the groups that ArviZ's model checks read."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core.errors import explained
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.threads import interruptibly
from pp_bandits.internals.programs import traced
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model import sites
from pp_bandits.model.target import Target

DRAWS_AT_ONCE = 50


def pointwise(
    target: Target,
    thetas: NDArray[Any],
    rows: list[Any],
    seed: int,
    *,
    log_likelihood: bool,
    predictive: bool,
) -> dict[str, dict[str, Any]]:
    """By group and name, arrays `[draws, ...]` for `thetas: [draws, size]`."""

    def one(data: list[Array], key: Array, draw: tuple[Array, ...]) -> dict[str, dict[str, Any]]:
        theta, number = draw
        found = {}
        if log_likelihood:
            found["log_likelihood"] = {"reward": target.log_likelihood(theta, *data)}
        if predictive:
            with explained("drawing rewards from the model"), sites.as_numpyro_expects():
                trace = sites.run_at(target.model, target.density.outline.split(theta), data)[0]
                family = trace["reward"]["fn"].expand((len(data[1]),))
                own = {"reward": jnp.asarray(family.sample(fork(key, number)), float)}
            kind = "deterministic"
            derived = (n for n in target.density.outline.per_row if trace[n]["type"] == kind)
            found["posterior_predictive"] = own | {name: trace[name]["value"] for name in derived}
        return found

    def every(points: Array, data: list[Array], start: Array) -> Any:
        each = functools.partial(one, data, fork(seed_key(start), 2**31 - 1))
        return lax.map(each, (points, jnp.arange(len(points))), batch_size=DRAWS_AT_ONCE)

    arguments = thetas, rows, np.uint32(seed)
    run = executable(traced(every, *arguments), *arguments)
    return interruptibly(lambda: run(*arguments))
