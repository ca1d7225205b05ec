"""Run a NumPyro model and read its trace. What cannot run is refused in its author's terms."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from pp_bandits.core.contracts import Model
from pp_bandits.internals.programs import kernel, one_tracer
from pp_bandits.internals.sigmoid import logits_behind
from pp_bandits.model.logits import logistic_loss, ordered_log_chances

Message = dict[str, Any]
"""NumPyro's record of one site, with entries of many types: "name", "type", "fn", "value"..."""
Trace = dict[str, Message]
Data = Sequence[ArrayLike]
"""The model's arguments: the columns `x, arm, reward`."""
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
        if by_name:
            signature.bind("x", "arm", reward="reward")
        else:
            signature.bind("x", "arm", "reward")
        if isinstance(model, type):
            raise TypeError
    except TypeError:
        given = "the class; call it with its sizes" if isinstance(model, type) else repr(model)
        message = f"a model must be a function model(x, arm, reward=None), not {given}"
        raise ValueError(message) from None
    if by_name:
        return lambda x, arm, reward: model(x, arm, reward=reward)
    if _takes_rewards_later(signature):
        raise ValueError("name the model's argument for the observed rewards `reward`")
    return model


def _takes_rewards_later(signature: inspect.Signature) -> bool:
    """As in `model(x, arm, scale=1.0, y=None)`, whose `scale` would be handed the rewards."""
    arguments = list(signature.parameters.values())
    open_ended = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if len(arguments) <= 3 or any(argument.kind in open_ended for argument in arguments):
        return False
    third, *later = arguments[2:]
    is_setting = third.default not in (None, third.empty)
    return is_setting and any(argument.default is None for argument in later)


def run(
    model: Model, data: Data, value_of: Callable[[Message], Array | None], key: Array | None = None
) -> Trace:
    """The trace on `x, arm, reward`, with `value_of(site)`, unless None, at each latent site."""

    def latent(site: Message) -> Array | None:
        if site["type"] == "param":
            raise ValueError(
                f"the model's site {site['name']!r} is a numpyro.param; give it a prior, or a "
                "value, as in LocScaleReparam(centered=0)"
            )
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return value_of(site) if is_latent and site["name"] != "reward" else None

    filled = handlers.substitute(positional(model), substitute_fn=latent)
    return handlers.trace(filled if key is None else handlers.seed(filled, key)).get_trace(*data)


def run_at(model: Model, free: dict[str, Array], data: Data) -> tuple[Trace, Array | int]:
    """The trace at these unconstrained values, and the log Jacobian of their constraints."""
    trace, log_jacobian = _run_at(model, free, data)
    family = base(trace["reward"]["fn"])
    if type(family) in (dist.BernoulliProbs, dist.BinomialProbs):
        # Chances that come from a sigmoid lose their digits near 1, and its logits do not.
        logits = logits_behind(lambda: base(_run_at(model, free, data)[0]["reward"]["fn"]).probs)
        if logits is not None:
            by_logits: Distribution
            if type(family) is dist.BinomialProbs:
                by_logits = dist.BinomialLogits(logits, family.total_count)
            else:
                by_logits = dist.BernoulliLogits(logits)
            trace["reward"]["fn"] = by_logits.expand(trace["reward"]["fn"].batch_shape)
    return trace, log_jacobian


def _run_at(model: Model, free: dict[str, Array], data: Data) -> tuple[Trace, Array | int]:
    log_jacobians = []

    def constrained(site: Message) -> Array:
        transform = dist.biject_to(site["fn"].support)
        point = free.get(site["name"])
        if point is None or transform.inverse_shape(shape_of(site)) != point.shape:
            raise ValueError(
                f"the model's site {site['name']!r} has a value for each row; latent sites must "
                "keep their shape as the data grows, so integrate it out"
            )
        value = transform(point)
        log_jacobians.append(jnp.sum(transform.log_abs_det_jacobian(point, value)))
        return jnp.asarray(value)

    return run(model, data, constrained), sum(log_jacobians)


def shape_of(site: Message) -> tuple[int, ...]:
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def stored_name(name: str) -> str:
    """`handlers.scope` joins names with a slash, which netCDF keeps for its groups."""
    return name.replace("/", ".")


def base(distribution: Distribution) -> Any:
    """A distribution without the wrappers that only reshape it."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def _kinds(distribution: Distribution) -> set[type]:
    """Its classes, and those of all that it wraps."""
    kinds = set(type(distribution).__mro__)
    inner = getattr(distribution, "base_dist", None)
    return kinds if inner is None else kinds | _kinds(inner)


def is_given_by_chances(distribution: Distribution) -> bool:
    """Rather than by logits, as `BernoulliProbs` is."""
    return any(kind.__name__.endswith("Probs") for kind in _kinds(distribution))


def is_improper(distribution: Distribution) -> bool:
    """Whether it has no draws that match its density."""
    return bool(_kinds(distribution) & {dist.ImproperUniform, dist.MaskedDistribution})


def counts_categories(distribution: Distribution) -> bool:
    """Rewards are stored as floats, which these distributions cannot take."""
    return bool(_kinds(distribution) & set(_CATEGORICAL))


def log_prob(site: Message) -> Array:
    value = jnp.asarray(site["value"], int) if counts_categories(site["fn"]) else site["value"]
    family = site["fn"]
    if type(family) is dist.OrderedLogistic:
        family = dist.CategoricalLogits(ordered_log_chances(family.predictor, family.cutpoints))
    if type(family) is dist.BernoulliLogits and site["name"] == "reward":
        loss, _, _ = logistic_loss(jnp.asarray(family.logits, float), value)
        density = -loss
    elif _is_only_betas(family):
        betas = base(family)
        terms = _beta_log_prob(betas.concentration1, betas.concentration0, value)
        terms = jnp.broadcast_to(terms, jnp.broadcast_shapes(terms.shape, family.shape()))
        density = terms.sum(range(-family.event_dim, 0))
    else:
        density = jnp.asarray(family.log_prob(value), float)
    return density if site["scale"] is None else site["scale"] * density


def _is_only_betas(family: Any) -> bool:
    if type(family) in (dist.ExpandedDistribution, dist.Independent):
        return _is_only_betas(family.base_dist)
    return type(family) is dist.Beta


@kernel(inline=True)
def _beta_log_prob(alpha: Array, beta: Array, value: Array) -> Array:
    """To trace this afresh takes longer than all the rest of a policy.

    It takes no distribution, whose leaves come in an order that differs between processes.
    """
    return jnp.asarray(dist.Beta(alpha, beta).log_prob(value), float)


def mean(distribution: Distribution) -> Array:
    """NumPyro gives categories no mean, but as rewards they are the numbers 0, 1, and so on."""
    family = base(distribution)
    if isinstance(family, _CATEGORICAL):
        return (family.probs * jnp.arange(family.probs.shape[-1])).sum(-1)
    return jnp.asarray(distribution.mean)


def states_value(trace: Trace) -> bool:
    """Whether the model says what arms are compared on, in place of their mean rewards."""
    return "value" in trace and trace["value"]["type"] == "deterministic"


def value(trace: Trace) -> Array:
    """What rules compare arms on, for each row."""
    if states_value(trace):
        return jnp.asarray(trace["value"]["value"], float)
    try:
        return mean(trace["reward"]["fn"]).astype(float)
    except NotImplementedError:
        advice = "add numpyro.deterministic('value', ...)"
        raise ValueError(f"the model's reward has no mean; {advice}") from None


def static_support(distribution: Distribution) -> Constraint:
    """The support, widened where its bounds are computed and so cannot leave the trace."""
    support = distribution.support
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support)):
        return support
    return dist.constraints.nonnegative_integer if support.is_discrete else dist.constraints.real


def require_sizes(model: Model, n_arms: int, n_features: int) -> None:
    for size, expected in (("n_arms", n_arms), ("n_features", n_features)):
        if (stated := getattr(model, size, expected)) != expected:
            raise ValueError(f"the model has {size}={stated}, but the data has {size}={expected}")
