"""Run a NumPyro model, and refuse one that breaks the model contract, in its author's terms."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained

Trace = dict[str, dict[str, Any]]
_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)


@dataclass(frozen=True)
class Site:
    """A latent site: where its unconstrained values lie in the flat vector, and its axes."""

    name: str
    offset: int
    free_shape: tuple[int, ...]
    dims: tuple[str, ...]

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.free_shape))


def run(model: Model, x: Array, arm: Array, reward: Any) -> Trace:
    # Validation would turn a bad value into a silent -inf under jit; inputs are checked instead.
    with numpyro.validation_enabled(False):
        return handlers.trace(model).get_trace(x, arm, reward)


def base(distribution: Any) -> Any:
    """A distribution without the wrappers that only reshape it."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def log_prob(site: dict[str, Any]) -> Array:
    value = site["value"]
    if isinstance(base(site["fn"]), _CATEGORICAL):
        value = jnp.asarray(value, int)  # Rewards are stored as floats.
    with numpyro.validation_enabled(False):
        density = site["fn"].log_prob(value)
    return density if site["scale"] is None else site["scale"] * density


def mean(distribution: Any) -> Array:
    """NumPyro gives categories no mean, but as rewards they are the numbers 0, 1, and so on."""
    family = base(distribution)
    if isinstance(family, _CATEGORICAL):
        return (family.probs * jnp.arange(family.probs.shape[-1])).sum(-1)
    return jnp.asarray(distribution.mean)


def read_sites(model: Model, n_arms: int, n_features: int) -> tuple[tuple[Site, ...], Any]:
    """The latent sites and the reward's support."""
    try:
        inspect.signature(model).bind(1, 2, 3)
    except TypeError:
        found = "the class; call it with its sizes" if isinstance(model, type) else repr(model)
        raise ValueError(
            f"a model must be a function model(x, arm, reward=None), not {found}"
        ) from None
    for size, value in (("n_arms", n_arms), ("n_features", n_features)):
        if getattr(model, size, value) != value:
            raise ValueError(
                f"the model has {size}={getattr(model, size)}, but the data has {size}={value}"
            )
    # Two row counts unlike any other size show which shapes follow the rows.
    few, more = (_read(model, n_arms + n_features + extra, n_features) for extra in (101, 102))
    for site, other in zip(few[0], more[0], strict=False):
        if site != other:
            raise ValueError(
                f"the model's site {site.name!r} has a value for each row; latent sites must keep "
                "their shape as the data grows, so integrate it out"
            )
    return few


def _read(model: Model, n_rows: int, n_features: int) -> tuple[tuple[Site, ...], Any]:
    latents: list[Site] = []
    supports = []

    def placeholder(site: dict[str, Any]) -> Array | None:
        name = site["name"]
        if site["type"] == "param":
            raise ValueError(f"the model's site {name!r} is a numpyro.param; give it a prior")
        if site["type"] != "sample" or name == "reward":
            return None
        if site["is_observed"]:
            raise ValueError(
                f"the model observes {name!r}; its one observed site must be named 'reward'"
            )
        if site["fn"].support.is_discrete:
            raise ValueError(f"the model's site {name!r} is discrete; sum it out of the model")
        shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
        free_shape = dist.biject_to(site["fn"].support).inverse_shape(shape)
        plates = [frame.name for frame in sorted(site["cond_indep_stack"], key=lambda f: f.dim)]
        dims = [*plates, *site["infer"].get("event_dims", ())]
        if len(dims) != len(shape):
            dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        latents.append(Site(name, latents[-1].span.stop if latents else 0, free_shape, (*dims,)))
        return jnp.ones(shape)

    def probe() -> None:
        filled = handlers.seed(handlers.substitute(model, substitute_fn=placeholder), 0)
        x, arm = jnp.ones((n_rows, n_features)), jnp.zeros(n_rows, jnp.int32)
        trace = run(filled, x, arm, jnp.ones(n_rows))
        if not trace.get("reward", {}).get("is_observed"):
            raise ValueError("the model needs numpyro.sample('reward', ..., obs=reward)")
        shapes = {"reward": log_prob(trace["reward"]).shape}
        if "value" in trace:
            shapes["value"] = jnp.shape(trace["value"]["value"])
        for name, shape in shapes.items():
            if shape != (n_rows,):
                raise ValueError(
                    f"the model's site {name!r} must have one entry a row, but has shape {shape} "
                    f"for {n_rows} rows"
                )
        try:
            supports.append(_static_support(trace["reward"]["fn"].support))
            _ = "value" in trace or trace["reward"]["fn"].mean
        except NotImplementedError:
            raise ValueError(
                "the model's reward has no mean; add numpyro.deterministic('value', ...)"
            ) from None

    with explained(f"the model, given x with {n_features} features,"):
        jax.eval_shape(probe)
    if not latents or not latents[-1].span.stop:
        raise ValueError("the model has no latent site, so it has nothing to learn")
    return tuple(latents), supports[0]


def _static_support(support: Any) -> Any:
    """The support, widened where its bounds are computed and so cannot leave the trace."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support)):
        return (
            dist.constraints.nonnegative_integer if support.is_discrete else dist.constraints.real
        )
    return support
