"""Trace a NumPyro model on one row. All that is computed from it later runs these programs.

Rows are then independent by construction, and `audit` checks that the model agrees.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained
from pp_bandits.core.runtime import precision
from pp_bandits.core.trees import identity, pytree
from pp_bandits.internals.programs import Program, Pytree, traced
from pp_bandits.kernels.random import key_shape
from pp_bandits.model import sites
from pp_bandits.model.outline import read_outline
from pp_bandits.model.request import NOISE, WEIGHTS, Request
from pp_bandits.model.sites import Message, Outline, Trace

PROBE_ROWS = 12
EntryPath = str | tuple[str, ...]
"""An entry of a density's results, such as "reward" or ("terms", "penalty")."""
Results = dict[str, Array | list[Array] | dict[str, Array] | Request]


class ProbeData(NamedTuple):
    """A fixed point and fixed rows. They are made up, so a sound model may be NaN there.

    They stand wherever a JAX array may, but are held in NumPy so that no trace owns them.
    """

    theta: Array
    x: Array
    arm: Array
    reward: Array

    @property
    def columns(self) -> tuple[Array, Array, Array]:
        return self.x, self.arm, self.reward

    @property
    def first_row(self) -> tuple[Array, Array, Array]:
        return self.x[0], self.arm[0], self.reward[0]


@pytree("program")
@dataclass(frozen=True, eq=False)
class Density:
    """`program(free, x, arm, reward)` gives what `_read` lists, for one row."""

    program: Program
    outline: Outline
    n_arms: int
    n_features: int

    def read(self, path: EntryPath, theta: Array, *row: ArrayLike) -> Pytree:
        """One entry of the results, at a row or, if it reads none, without."""
        x, arm, reward = row or self.probe.first_row
        row = jnp.asarray(x, float), jnp.asarray(arm, jnp.int32), jnp.asarray(reward, float)
        return self.entry(path)(self.outline.split(jnp.asarray(theta, float)), *row)

    def entry(self, path: EntryPath) -> Program:
        keys = (path,) if isinstance(path, str) else path
        return functools.reduce(Program.__getitem__, keys, self.program)

    def has(self, name: str) -> bool:
        return name in self.program.results

    def sites_read_by(self, path: EntryPath) -> set[str]:
        of_sites, *_ = self.entry(path).reads
        return {name for name, is_read in of_sites.items() if is_read}

    def terms(self, of_rows: bool) -> list[tuple[str, str]]:
        """The factors and other observed sites that belong to the likelihood, or to the prior."""

        def is_of_rows(name: str) -> bool:
            if name in self.outline.per_row:
                return True
            _, *of_row = self.entry(("terms", name)).reads
            return any(of_row)

        names = self.program.results["terms"]
        return [("terms", name) for name in names if is_of_rows(name) == of_rows]

    def log_prior(self, theta: Array) -> Array:
        extra = (self.read(term, theta) for term in self.terms(of_rows=False))
        return sum(extra, self.read("prior", theta))

    def log_likelihood(self, theta: Array, x: Array, arm: Array, reward: Array) -> Array:
        """Of each of these rows."""
        rows = jnp.asarray(x, float), jnp.asarray(arm, jnp.int32), jnp.asarray(reward, float)
        extra = (self.each_row(term, theta, *rows) for term in self.terms(of_rows=True))
        return sum(extra, self.each_row("reward", theta, *rows))

    def row_likelihood(self, theta: Array, *row: Array) -> Array:
        """Of one row, from one run of the program, so that its terms share their variables."""
        results = self.program.spelt_out(self.outline.split(theta), *row)
        extra = (results["terms"][name] for _, name in self.terms(of_rows=True))
        return sum(extra, results["reward"])

    def row_of_each_arm(self, x: Array) -> tuple[Array, Array, Array]:
        """In this context, with a reward that the model accepts."""
        contexts = jnp.broadcast_to(jnp.asarray(x, float), (self.n_arms, self.n_features))
        arms = jnp.arange(self.n_arms, dtype=jnp.int32)
        return contexts, arms, jnp.full(self.n_arms, self.outline.rewards[0], float)

    def each_row(self, path: EntryPath, theta: Array, *rows: Array) -> Array:
        return jax.vmap(functools.partial(self.read, path, theta))(*rows)

    @property
    def probe(self) -> ProbeData:
        return probe(self.outline, self.n_arms, self.n_features, precision())


@functools.lru_cache(maxsize=64)
def probe(outline: Outline, n_arms: int, n_features: int, dtype: str) -> ProbeData:
    # RandomState's stream is frozen, which stored signatures rely on.
    generator = np.random.RandomState(0)
    n_rows = max(PROBE_ROWS, n_arms)
    theta = generator.uniform(-1, 1, outline.size) / np.sqrt(max(1, n_features))
    x = generator.uniform(0.1, 1, (n_rows, n_features))
    arm = np.arange(n_rows, dtype=np.int32) % n_arms
    reward = np.resize(outline.rewards, n_rows)
    return ProbeData(
        theta=cast(Array, theta.astype(dtype)),
        x=cast(Array, x.astype(dtype)),
        arm=cast(Array, arm),
        reward=cast(Array, reward.astype(dtype)),
    )


def density_of(model: Model, n_arms: int, n_features: int) -> Density:
    """The model as it is now."""
    outline = read_outline(model, n_arms, n_features)
    program = _trace_row(model, outline, probe(outline, n_arms, n_features, precision()))
    return Density(program=program, outline=outline, n_arms=n_arms, n_features=n_features)


def forward_of(model: Model, density: Density) -> Program:
    """The program `key -> theta` that runs the model forward."""

    def draw(key: Array) -> Array:
        row = [jnp.asarray(column[:1]) for column in density.probe.columns]
        return draw_forward(model, density.outline, key, row)

    with explained("drawing from the model's prior"), sites.as_numpyro_expects():
        return traced(draw, key_shape())


def _trace_row(model: Model, outline: Outline, at: ProbeData) -> Program:
    def read(free: dict[str, Array], *row: Array) -> Results:
        return _read(model, outline, free, [part[None] for part in row])

    with explained("the model, given one row,"), sites.as_numpyro_expects():
        return traced(read, outline.split(at.theta), *at.first_row)


def is_unedited(model: Model, density: Density) -> bool:
    """Whether a user's model still gives this density. One trace tells."""
    try:
        now = _trace_row(model, density.outline, density.probe)
    except ValueError:
        return False
    return identity(now) == identity(density.program)


def _read(model: Model, outline: Outline, free: dict[str, Array], data: list[Array]) -> Results:
    """All that the library ever asks of a model, at these unconstrained values and one row."""
    _, arm, reward = data
    trace, log_jacobian = sites.run_at(model, free, data)
    _require_same_sites(outline, trace)
    likelihood = trace["reward"]
    terms = _other_observed_sites(trace)
    priors = {site.name: sites.log_prob(trace[site.name]).sum() for site in outline.sites}
    results: Results = {
        "prior": jnp.asarray(log_jacobian + sum(priors.values())),
        "priors": priors,
        "log_jacobian": jnp.asarray(log_jacobian, float),
        "reward": sites.log_prob(likelihood).sum(),
        "terms": {name: sites.log_prob(trace[name]).sum() for name in terms},
    }
    value = sites.value(trace).reshape(())
    results["value"] = value
    results["accepted"] = jnp.all(sites.static_support(likelihood["fn"])(reward))
    results["sites"] = {site.name: trace[site.name]["value"] for site in outline.sites}
    results["deterministic"] = {
        name: jnp.asarray(site["value"])
        for name, site in trace.items()
        if site["type"] == "deterministic" and name not in outline.per_row
    }
    if sites.states_value(trace):
        with contextlib.suppress(NotImplementedError):
            mean = sites.mean(likelihood["fn"]).astype(float).reshape(())
            results["mean"] = jnp.where(jnp.isfinite(mean), mean, value)
    results |= _for_fast_paths(outline, trace, reward)

    if request := likelihood["infer"].get("request"):
        is_unchanged = "residual" in results and not terms and request.arm is arm
        if not (is_unchanged and _has_only_its_own_sites(outline, request)):
            raise ValueError(
                "this model changes more than the features of a pb.models.Linear or Normal, so "
                "their prior and noise cannot be taken from the rewards; use Linear, and give it "
                "both prior_scale and noise"
            )
        results["request"] = request.of_first_row()
    return results


def _require_same_sites(outline: Outline, trace: Trace) -> None:
    if missing := [site.name for site in outline.sites if site.name not in trace]:
        raise ValueError(
            f"the model's site {missing[0]!r} exists only for some numbers of rows; latent sites "
            "must stay the same as the data grows"
        )


def _other_observed_sites(trace: Trace) -> list[str]:
    """Those beside the reward, such as a `numpyro.factor`."""
    return [
        name
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and name != "reward"
    ]


def _for_fast_paths(outline: Outline, trace: Trace, reward: Array) -> Results:
    """What a family with a fast path needs, where nothing scales, masks or replaces the reward."""
    likelihood = trace["reward"]
    if likelihood["scale"] is not None or likelihood["value"] is not reward:
        return {}
    family = sites.base(likelihood["fn"])
    if type(family) is dist.Normal:
        return {"residual": ((family.loc - reward) / family.scale).reshape(())}
    if type(family) is dist.BernoulliLogits:
        return {"logit": jnp.asarray(family.logits, float).reshape(())}
    if type(family) is dist.BernoulliProbs and len(outline.sites) == 1:
        latent = trace[outline.sites[0].name]
        prior = sites.base(latent["fn"])
        if type(prior) is dist.Beta and latent["scale"] is None:
            counts = (prior.concentration1, prior.concentration0)
            shape = latent["value"].shape
            return {"beta": [jnp.broadcast_to(jnp.asarray(n, float), shape) for n in counts]}
    return {}


def _has_only_its_own_sites(outline: Outline, request: Request) -> bool:
    expected = [NOISE, WEIGHTS] if request.noise is None else [WEIGHTS]
    return sorted(site.role for site in outline.sites) == expected


def draw_forward(model: Model, outline: Outline, key: Array, data: sites.Data) -> Array:
    """A `theta` from running the model. An improper site is put between -2 and 2."""
    number = {site.name: at for at, site in enumerate(outline.sites)}

    def stand_in(site: Message) -> Array | None:
        if not sites.is_improper(site["fn"]):
            return None
        at = number[site["name"]]
        free = jax.random.uniform(jax.random.fold_in(key, at), outline.sites[at].free_shape)
        return jnp.asarray(dist.biject_to(site["fn"].support)(4 * free - 2))

    trace = sites.run(model, data, stand_in, key)
    latents = [trace[site.name] for site in outline.sites]
    free = [dist.biject_to(site["fn"].support).inv(site["value"]) for site in latents]
    return jnp.concatenate([jnp.ravel(part) for part in free]).astype(float)
