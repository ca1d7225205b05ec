"""The regression that a model asks for, and the model of size 1 that is fitted in its place."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core.trees import pytree
from pp_bandits.internals.programs import run_now
from pp_bandits.model.builtin import Linear
from pp_bandits.model.density import Density
from pp_bandits.model.reading import target_for
from pp_bandits.model.request import NOISE, WEIGHTS
from pp_bandits.model.sites import Site
from pp_bandits.model.target import Target


@pytree("model", "standard", "prior_sd", "noise")
@dataclass(frozen=True, eq=False)
class Regression:
    """Weights are `[n_blocks, width]`: a block for each arm, or one that all arms share."""

    model: Density
    standard: Target
    """The same regression, with a prior sd of 1 and a noise of 1."""
    prior_sd: Array | None
    noise: Array | None
    """These two are None unless the user gave them."""
    n_shared: int
    """How many of the first inputs are the same for all arms, as an intercept must be."""

    @classmethod
    def of(cls, target: Target, n_arm_features: int) -> "Regression":
        standard = standard_target(target)
        given = _given(target.density)
        width = standard.n_features
        reads_x = target.density.entry(("request", "inputs")).reads[1]
        has_arm_features = reads_x and width == target.n_features
        return cls(
            model=target.density,
            standard=standard,
            prior_sd=given["prior_sd"].reshape(-1, width) if "prior_sd" in given else None,
            noise=given.get("noise"),
            n_shared=width - n_arm_features if has_arm_features else width,
        )

    @property
    def n_arms(self) -> int:
        return self.standard.n_arms

    @property
    def width(self) -> int:
        return self.standard.n_features

    @property
    def n_blocks(self) -> int:
        return self.standard.size // self.width

    @property
    def is_pooled(self) -> bool:
        return self.n_blocks < self.n_arms

    def inputs(self, x: Array, arm: Array) -> Array:
        """What the weights multiply in one row, `[width]`."""
        theta, _, _, rewards = self.model.probe
        return self.model.read(("request", "inputs"), theta, x, arm, rewards[0])

    def inputs_of_each_arm(self, x: Array) -> Array:
        """`[n_arms, width]`, in one context."""
        rows = jnp.broadcast_to(x, (self.n_arms, self.model.n_features))
        return jax.vmap(self.inputs)(rows, jnp.arange(self.n_arms, dtype=jnp.int32))

    def by_arm(self, of_blocks: Array) -> Array:
        """An array whose last axis is the blocks', with an entry for each arm instead."""
        return jnp.broadcast_to(of_blocks, (*of_blocks.shape[:-1], self.n_arms))

    def theta(self, weights: Array, log_noise: Array) -> Array:
        """The model's own parameters."""
        parts = {WEIGHTS: weights.ravel(), NOISE: log_noise}
        return jnp.concatenate([parts[site.role] for site in self.model.outline.sites])


def asks_for_units(target: Target) -> bool:
    return target.density.has("request")


def standard_target(target: Target) -> Target:
    """What the method is really given: the target itself, unless that asks for units."""
    if not asks_for_units(target):
        return target
    (width,) = target.density.entry(("request", "inputs")).results.shape
    is_pooled = np.prod(_weights_site(target).free_shape) < target.n_arms * width
    model = Linear(target.n_arms, width, prior_scale=1.0, noise=1.0, pooled=bool(is_pooled))
    return replace(
        target_for(model, target.n_arms, width),
        discount=target.discount,
        window=target.window,
        refit_every=target.refit_every,
        draws_asked=target.draws_asked,
        draws_needed=target.draws_needed,
    )


def _weights_site(target: Target) -> Site:
    return next(site for site in target.sites if site.role == WEIGHTS)


@run_now
def _given(density: Density) -> dict[str, Array]:
    return dict(density.read("request", density.probe[0]))
