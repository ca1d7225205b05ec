"""What a fit holds for each draw and each row: the groups that ArviZ's model checks read."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core.arrays import Floats, Numbers
from pp_bandits.core.errors import explained
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.threads import interruptibly
from pp_bandits.internals.programs import traced
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model import sites
from pp_bandits.model.target import Target

DRAWS_AT_ONCE = 50
PREDICTIVE_STREAM = int(np.iinfo(np.int32).max)
"""The fit numbers the streams under its seed from 0, so predictions take the last."""


def pointwise(
    target: Target,
    thetas: Floats,
    rows: Sequence[Numbers | Array],
    seed: int,
    *,
    log_likelihood: bool,
    predictive: bool,
) -> dict[str, dict[str, Array]]:
    """By group and name, arrays `[draws, ...]` for `thetas: [draws, size]`."""

    def one(
        data: list[Array], key: Array, draw: tuple[Array, Array]
    ) -> dict[str, dict[str, Array]]:
        theta, number = draw
        groups = {}
        if log_likelihood:
            groups["log_likelihood"] = {"reward": target.log_likelihood(theta, *data)}
        if predictive:
            outline = target.density.outline
            _, arm, _ = data
            with explained("drawing rewards from the model"), sites.as_numpyro_expects():
                trace, _ = sites.run_at(target.model, outline.split(theta), data)
                family = trace["reward"]["fn"].expand((len(arm),))
                predicted = {"reward": jnp.asarray(family.sample(fork(key, number)), float)}
            for name in outline.per_row:
                if trace[name]["type"] == "deterministic":
                    predicted[name] = trace[name]["value"]
            groups["posterior_predictive"] = predicted
        return groups

    def every(points: Array, data: list[Array], start: Array) -> dict[str, dict[str, Array]]:
        of_draw = functools.partial(one, data, fork(seed_key(start), PREDICTIVE_STREAM))
        return lax.map(of_draw, (points, jnp.arange(len(points))), batch_size=DRAWS_AT_ONCE)

    arguments = thetas, rows, np.uint32(seed)
    run = executable(traced(every, *arguments), *arguments)
    return interruptibly(lambda: run(*arguments))
