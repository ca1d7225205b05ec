"""Run a NumPyro model, and refuse one that breaks the model contract, in its author's terms."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained
from pp_bandits.internals.programs import one_tracer, trace_epoch
from pp_bandits.internals.sigmoid import logits_behind
from pp_bandits.model.logits import logistic_loss, ordered_log_chances

Trace = dict[str, dict[str, Any]]
_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)


@dataclass(frozen=True)
class Site:
    """A latent site: where its unconstrained values lie in the flat vector, and its axes."""

    name: str
    offset: int
    free_shape: tuple[int, ...]
    dims: tuple[str, ...]
    role: str = ""
    """Its part in a `Request`, if the model makes one."""

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.free_shape))


@dataclass(frozen=True)
class Outline:
    """What a model's shapes tell. `per_row` names the other sites with an entry for each row."""

    sites: tuple[Site, ...]
    per_row: tuple[str, ...]
    rewards: tuple[float, ...]
    """A few values in the reward's support."""
    undrawable: str | None
    """Why running the model forward would not draw from its prior, if it would not."""
    by_chances: bool
    """Whether the reward's distribution is given by probabilities, rather than by logits."""

    @property
    def size(self) -> int:
        return self.sites[-1].span.stop

    def split(self, theta: Array) -> dict[str, Array]:
        return {site.name: theta[site.span].reshape(site.free_shape) for site in self.sites}


@contextmanager
def as_numpyro_expects(validation: bool = False) -> Iterator[None]:
    """Hide our sites from any handler round us, and allow the promotions that NumPyro relies on.

    Validation would turn a bad value into a silent -inf under jit; `audit` turns it on.
    """
    with (
        one_tracer,
        handlers.block(hide_fn=lambda message: True),
        numpyro.validation_enabled(validation),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def positional(model: Model) -> Model:
    """The model as a function of exactly `x, arm, reward`, wherever it takes `reward`."""
    try:
        signature = inspect.signature(model)
        named = signature.parameters.get("reward")
        by_name = named is not None and named.kind is not named.POSITIONAL_ONLY
        signature.bind(1, 2, reward=3) if by_name else signature.bind(1, 2, 3)
        if isinstance(model, type):
            raise TypeError
    except TypeError:
        found = "the class; call it with its sizes" if isinstance(model, type) else repr(model)
        message = f"a model must be a function model(x, arm, reward=None), not {found}"
        raise ValueError(message) from None
    if by_name:
        return lambda x, arm, reward: model(x, arm, reward=reward)
    given = list(signature.parameters.values())
    if len(given) > 3 and not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in given):
        third, *later = given[2:]
        if third.default not in (None, third.empty) and any(p.default is None for p in later):
            raise ValueError("name the model's argument for the observed rewards `reward`")
    return model


def run(model: Model, data: Any, value_of: Callable[[Any], Any], key: Any = None) -> Trace:
    """The trace on `x, arm, reward`, with `value_of(site)`, unless None, at each latent site."""

    def latent(site: dict[str, Any]) -> Any:
        if site["type"] == "param":
            raise ValueError(
                f"the model's site {site['name']!r} is a numpyro.param; give it a prior, or a "
                "value, as in LocScaleReparam(centered=0)"
            )
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return value_of(site) if is_latent and site["name"] != "reward" else None

    filled = handlers.substitute(positional(model), substitute_fn=latent)
    return handlers.trace(filled if key is None else handlers.seed(filled, key)).get_trace(*data)


def run_at(model: Model, free: dict[str, Array], data: Any) -> tuple[Trace, Any]:
    """The trace at these unconstrained values, and the log Jacobian of their constraints."""
    trace, log_jacobian = _run_at(model, free, data)
    family = base(trace["reward"]["fn"])
    if type(family) in (dist.BernoulliProbs, dist.BinomialProbs):
        logits = logits_behind(lambda: base(_run_at(model, free, data)[0]["reward"]["fn"]).probs)
        if logits is not None:
            trials = [family.total_count] if hasattr(family, "total_count") else []
            kind = dist.BinomialLogits if trials else dist.BernoulliLogits
            trace["reward"]["fn"] = kind(logits, *trials).expand(trace["reward"]["fn"].batch_shape)
    return trace, log_jacobian


def _run_at(model: Model, free: dict[str, Array], data: Any) -> tuple[Trace, Any]:
    log_jacobians = []

    def constrained(site: dict[str, Any]) -> Array:
        transform, point = dist.biject_to(site["fn"].support), free.get(site["name"])
        if point is None or transform.inverse_shape(_shape(site)) != point.shape:
            raise ValueError(
                f"the model's site {site['name']!r} has a value for each row; latent sites must "
                "keep their shape as the data grows, so integrate it out"
            )
        value = transform(point)
        log_jacobians.append(jnp.sum(transform.log_abs_det_jacobian(point, value)))
        return jnp.asarray(value)

    return run(model, data, constrained), sum(log_jacobians)


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def stored_name(name: str) -> str:
    """`handlers.scope` joins names with a slash, which netCDF keeps for its groups."""
    return name.replace("/", ".")


def base(distribution: Any) -> Any:
    """A distribution without the wrappers that only reshape it."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def _kinds(distribution: Any) -> set[type]:
    """Its classes, and those of all that it wraps."""
    inner = getattr(distribution, "base_dist", None)
    return {*type(distribution).__mro__, *(() if inner is None else _kinds(inner))}


def is_improper(distribution: Any) -> bool:
    """Whether it has no draws that match its density."""
    return bool(_kinds(distribution) & {dist.ImproperUniform, dist.MaskedDistribution})


def counts_categories(distribution: Any) -> bool:
    """Rewards are stored as floats, which these distributions cannot take."""
    return bool(_kinds(distribution) & set(_CATEGORICAL))


def log_prob(site: dict[str, Any]) -> Array:
    value = jnp.asarray(site["value"], int) if counts_categories(site["fn"]) else site["value"]
    family = site["fn"]
    if type(family) is dist.OrderedLogistic:
        family = dist.CategoricalLogits(ordered_log_chances(family.predictor, family.cutpoints))
    if type(family) is dist.BernoulliLogits and site["name"] == "reward":
        density = -logistic_loss(jnp.asarray(family.logits, float), value)[0]
    else:
        density = jnp.asarray(family.log_prob(value), float)
    return density if site["scale"] is None else site["scale"] * density


def mean(distribution: Any) -> Array:
    """NumPyro gives categories no mean, but as rewards they are the numbers 0, 1, and so on."""
    family = base(distribution)
    if isinstance(family, _CATEGORICAL):
        return (family.probs * jnp.arange(family.probs.shape[-1])).sum(-1)
    return jnp.asarray(distribution.mean)


def value(trace: Trace) -> Array:
    """What rules compare arms on, for each row."""
    if "value" in trace and trace["value"]["type"] == "deterministic":
        return jnp.asarray(trace["value"]["value"], float)
    try:
        return mean(trace["reward"]["fn"]).astype(float)
    except NotImplementedError:
        advice = "add numpyro.deterministic('value', ...)"
        raise ValueError(f"the model's reward has no mean; {advice}") from None


def static_support(distribution: Any) -> Any:
    """The support, widened where its bounds are computed and so cannot leave the trace."""
    support = distribution.support
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support)):
        return support
    return dist.constraints.nonnegative_integer if support.is_discrete else dist.constraints.real


def require_sizes(model: Model, n_arms: int, n_features: int) -> None:
    for size, expected in (("n_arms", n_arms), ("n_features", n_features)):
        if (own := getattr(model, size, expected)) != expected:
            raise ValueError(f"the model has {size}={own}, but the data has {size}={expected}")


def read_outline(model: Model, n_arms: int, n_features: int) -> Outline:
    # A row count unlike any other size shows which shapes follow the rows.
    n_rows = 2 * (n_arms + n_features) + 1009
    latents: list[Site] = []
    per_row, supports, undrawable, by_chances = [], [], [], []

    def placeholder(site: dict[str, Any]) -> Array:
        name, shape = site["name"], _shape(site)
        if site["fn"].support.is_discrete:
            raise ValueError(f"the model's site {name!r} is discrete; sum it out of the model")
        free_shape = dist.biject_to(site["fn"].support).inverse_shape(shape)
        plates = [frame.name for frame in sorted(site["cond_indep_stack"], key=lambda f: f.dim)]
        dims = [*plates, *site["infer"].get("event_dims", ())]
        if len(dims) != len(shape):
            dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        offset = latents[-1].span.stop if latents else 0
        latents.append(Site(name, offset, free_shape, tuple(dims), site["infer"].get("role", "")))
        return jnp.ones(shape)

    def probe() -> None:
        data = jnp.ones((n_rows, n_features)), jnp.zeros(n_rows, jnp.int32), jnp.ones(n_rows)
        trace = run(model, data, placeholder, jax.random.key(0))
        if not trace.get("reward", {}).get("is_observed"):
            raise ValueError("the model needs numpyro.sample('reward', ..., obs=reward)")
        shapes = {"reward": log_prob(trace["reward"]).shape}
        if trace.get("value", {}).get("type") == "deterministic":
            shapes["value"] = value(trace).shape
        for name, shape in shapes.items():
            if shape != (n_rows,):
                raise ValueError(
                    f"the model's site {name!r} must have one entry a row, but has shape {shape} "
                    f"for {n_rows} rows"
                )
        supports.append(static_support(trace["reward"]["fn"]))
        by_chances.append(any(k.__name__.endswith("Probs") for k in _kinds(trace["reward"]["fn"])))
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(f"the model's plate {name!r} subsamples; drop subsample_size")
            if site["type"] == "deterministic" and n_rows in jnp.shape(site["value"]):
                per_row.append(name)
            if site["type"] != "sample" or name == "reward":
                continue
            if site["is_observed"]:
                undrawable.append(f"the term {name!r} changes it")
                per_row.extend([name] * (n_rows in log_prob(site).shape))
            elif is_improper(site["fn"]) or site["scale"] is not None:
                undrawable.append(f"that of {name!r} is improper, masked or scaled")

    with explained(f"the model, given x with {n_features} features,"), as_numpyro_expects():
        jax.eval_shape(probe)
    if not latents or not latents[-1].span.stop:
        raise ValueError("the model has no latent site, so it has nothing to learn")
    with jax.core.eval_context(), trace_epoch(None), as_numpyro_expects():
        support = supports[0]
        rewards = [each for each in (1.0, 0.0, 0.5, 2.0) if support(np.float32(each))]
        rewards = rewards or [float(support.feasible_like(np.ones(())))]
    why = next(iter(undrawable), None)
    return Outline(tuple(latents), tuple(per_row), tuple(rewards), why, by_chances[0])
