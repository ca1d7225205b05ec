"""A NumPyro model as a log density over one flat vector `theta` of unconstrained parameters."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.typing import NDArray
from numpyro import handlers

from pp_bandits.core.contracts import Model, Observation
from pp_bandits.core.errors import explained
from pp_bandits.core.settings import remembered
from pp_bandits.model import sites
from pp_bandits.model.analysis import run_now
from pp_bandits.model.audit import vet
from pp_bandits.model.glm import GLM, find_glm
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, capacity_for, sum_chunks

PROBE_ROWS = 12


@jax.tree_util.register_static
class Target:
    """What an inference method knows of a model. `size` is the length of `theta`."""

    def __init__(self, model: Model, n_arms: int, n_features: int) -> None:
        self.model, self.n_arms, self.n_features = model, n_arms, n_features
        self.sites, self.support = sites.read_sites(model, n_arms, n_features)
        self.size = self.sites[-1].span.stop
        if type(model).__module__ != "pp_bandits.model.builtin":
            vet(self)

    def log_prior(self, theta: Array) -> Array:
        """The log prior density of `theta`, with the Jacobian of its constraints."""
        trace, log_jacobian = self.trace(theta, *self._filler(1))
        return log_jacobian + sum(sites.log_prob(trace[site.name]).sum() for site in self.sites)

    def log_likelihood(self, theta: Array, x: Array, arm: Array, reward: Array) -> Array:
        """Each row's log likelihood."""
        return sites.log_prob(self.trace(theta, x, arm, reward)[0]["reward"])

    def log_density(self, theta: Array, rows: Rows) -> Array:
        """The log posterior density, up to a constant. It can be differentiated once."""

        def chunk_density(point: Array, chunk: Rows, is_data: Array) -> Array:
            if self.glm:
                each_row = self.glm.log_likelihood(point, chunk)
            else:
                each_row = self.log_likelihood(point, chunk.x, chunk.arm, chunk.reward)
            return jnp.where(is_data, each_row, 0).sum()

        def total(function: Any, point: Array, data: Rows) -> Any:
            return sum_chunks(functools.partial(function, point), data, 0, LARGEST_CHUNK)

        # A loop of varying length has no reverse derivative, so gradients are summed in it.
        @jax.custom_jvp
        def likelihood(point: Array, data: Rows) -> Array:
            return total(chunk_density, point, data)

        @likelihood.defjvp
        def _(primals: tuple[Array, Rows], tangents: Any) -> tuple[Array, Array]:
            value, gradient = total(jax.value_and_grad(chunk_density), *primals)
            return value, (gradient * tangents[0]).sum()

        return self.log_prior(theta) + likelihood(theta, rows)

    def values(self, theta: Array, x: Array) -> Array:
        """Every arm's value in the context `x`."""
        trace = self.trace_arms(theta, x)
        value = trace["value"]["value"] if "value" in trace else sites.mean(trace["reward"]["fn"])
        return jnp.broadcast_to(value, (self.n_arms,))

    def constrain(self, theta: Array) -> dict[str, Array]:
        """The model's latent sites, by name."""
        trace = self.trace(theta, *self._filler(1))[0]
        return {site.name: trace[site.name]["value"] for site in self.sites}

    def draw_prior(self, key: Array) -> Array:
        """One `theta` from the prior."""
        trace = sites.run(handlers.seed(self.model, key), *self._filler(1))
        latents = [trace[site.name] for site in self.sites]
        free = [dist.biject_to(site["fn"].support).inv(site["value"]) for site in latents]
        return jnp.concatenate([jnp.ravel(part) for part in free])

    def trace(self, theta: Array, x: Array, arm: Array, reward: Array) -> tuple[sites.Trace, Any]:
        """The model's trace at `theta`, and the log Jacobian of its constraints."""
        by_name = {site.name: site for site in self.sites}
        log_jacobians = []

        def constrained(message: dict[str, Any]) -> Array | None:
            site = by_name.get(message["name"])
            if site is None or message["type"] != "sample":
                return None
            transform = dist.biject_to(message["fn"].support)
            free = jnp.asarray(theta)[site.span].reshape(site.free_shape)
            value = transform(free)
            log_jacobians.append(jnp.sum(transform.log_abs_det_jacobian(free, value)))
            return jnp.asarray(value)

        model = handlers.substitute(self.model, substitute_fn=constrained)
        return sites.run(model, x, arm, reward), sum(log_jacobians)

    def trace_arms(self, theta: Array, x: Array) -> sites.Trace:
        """The trace with one row for each arm, all in the context `x`."""
        contexts = jnp.broadcast_to(x, (self.n_arms, self.n_features))
        return self.trace(theta, contexts, jnp.arange(self.n_arms), self._filler(self.n_arms)[2])[0]

    def accepts(self, reward: Any) -> Any:
        """Which rewards lie in the model's support."""
        return (abs(reward) < np.inf) & self.support(reward)

    def empty_rows(self, capacity: int | None) -> Rows:
        """Room for `capacity` rows; with None, rows are only counted."""
        x, arm, reward = self._filler(0 if capacity is None else capacity_for(capacity))
        design = self.glm.empty_design(len(arm)) if len(arm) and self.glm else None
        return Rows(x=x, arm=arm, reward=reward, count=jnp.zeros((), jnp.int32), design=design)

    def rows_from(self, x: Array, arm: Array, reward: Array, count: Array) -> Rows:
        """The first `count` of these rows."""
        is_data = jnp.arange(capacity_for(len(arm))) < count

        def padded(column: Array, filler: Array) -> Array:
            return jnp.where(is_data, filler.at[: len(column)].set(column).T, filler.T).T

        x, arm, reward = map(padded, (x, arm, reward), self._filler(len(is_data)))
        glm = self.glm
        design = glm and jax.lax.map(
            lambda row: glm.design_row(*row), (x, arm, reward), batch_size=LARGEST_CHUNK
        )
        return Rows(x=x, arm=arm, reward=reward, count=count, design=design)

    def append(self, rows: Rows, observation: Observation) -> Rows:
        if not len(rows.arm):
            return replace(rows, count=rows.count + 1)
        x, arm, reward = observation.x, observation.arm, observation.reward
        design = self.glm and self.glm.design_row(x, arm, reward)

        def put(column: Array, value: Array) -> Array:
            row = jnp.asarray(value, column.dtype)
            return jax.lax.dynamic_update_index_in_dim(column, row, rows.count, 0)

        x, arm, reward, design = jax.tree.map(
            put, (rows.x, rows.arm, rows.reward, rows.design), (x, arm, reward, design)
        )
        return Rows(x=x, arm=arm, reward=reward, count=rows.count + 1, design=design)

    @functools.cached_property
    def glm(self) -> GLM | None:
        return find_glm(self)

    @functools.cached_property
    def prior_draws(self) -> NDArray[Any]:
        """A fixed bank of prior draws, from which searches for a mode start."""

        def draw() -> Array:
            return jax.vmap(self.draw_prior)(jax.random.split(jax.random.key(0), 256))

        with explained("drawing from the model's prior"):
            return np.nan_to_num(run_now(draw), posinf=30, neginf=-30)

    @functools.cached_property
    def probe(self) -> tuple[NDArray[Any], ...]:
        """Fixed `theta, x, arm, reward` at which to compare computations."""
        # RandomState's stream is frozen, which stored signatures rely on.
        generator = np.random.RandomState(0)
        n_rows = max(PROBE_ROWS, self.n_arms)
        theta = generator.uniform(-1, 1, self.size) / np.sqrt(max(1, self.n_features))
        x = generator.uniform(0.1, 1, (n_rows, self.n_features))
        rewards = [value for value in (1.0, 0.0, 0.5, 2.0) if self.support(np.float32(value))]
        reward = np.resize(rewards or [float(self.support.feasible_like(np.ones(())))], n_rows)
        dtype = jax.dtypes.canonicalize_dtype(float)
        arm = np.arange(n_rows, dtype=np.int32) % self.n_arms
        return theta.astype(dtype), x.astype(dtype), arm, reward.astype(dtype)

    @functools.cached_property
    def signature(self) -> NDArray[np.float64]:
        """Densities at fixed points. They tell models and priors apart, whatever their names."""

        def densities(theta: Array, *data: Array) -> Array:
            priors = jax.vmap(self.log_prior)(jnp.outer(jnp.array([0.3, 1, -3]), theta))
            return jnp.concatenate([priors, self.log_likelihood(theta, *data)])

        return run_now(densities, *self.probe).astype(np.float64)

    def _filler(self, n_rows: int) -> tuple[Array, Array, Array]:
        """Rows on which any model is finite. Zeros would not do under `log(x)`."""
        x, _, reward = (column[0] for column in self.probe[1:])
        contexts = jnp.broadcast_to(x, (n_rows, self.n_features))
        return contexts, jnp.zeros(n_rows, jnp.int32), jnp.full(n_rows, reward)


target_for = remembered(Target)


def same_signature(one: Any, other: Any) -> bool:
    return np.shape(one) == np.shape(other) and np.allclose(one, other, 1e-4, 1e-4, equal_nan=True)
