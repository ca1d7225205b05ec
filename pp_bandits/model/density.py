"""Trace a NumPyro model on one row. All that is computed from it later runs these programs.

Rows are then independent by construction, and `audit` checks that the model agrees.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained
from pp_bandits.core.runtime import precision
from pp_bandits.core.trees import identity, pytree
from pp_bandits.internals.programs import Program, traced
from pp_bandits.kernels.random import key_shape
from pp_bandits.model import sites
from pp_bandits.model.request import NOISE, WEIGHTS, Request
from pp_bandits.model.sites import Outline

PROBE_ROWS = 12


@pytree("program")
@dataclass(frozen=True, eq=False)
class Density:
    """`program(free, x, arm, reward)` gives what `_read` lists, for one row."""

    program: Program
    outline: Outline
    n_arms: int
    n_features: int

    def read(self, path: str | tuple[str, ...], theta: Array, *row: Any) -> Any:
        """One entry of the results, at a row or, if it reads none, without."""
        x, arm, reward = row or (column[0] for column in self.probe[1:])
        row = jnp.asarray(x, float), jnp.asarray(arm, jnp.int32), jnp.asarray(reward, float)
        return self.entry(path)(self.outline.split(jnp.asarray(theta, float)), *row)

    def entry(self, path: str | tuple[str, ...]) -> Program:
        keys = (path,) if isinstance(path, str) else path
        return functools.reduce(Program.__getitem__, keys, self.program)

    def has(self, name: str) -> bool:
        return name in self.program.results

    def sites_read_by(self, path: str | tuple[str, ...]) -> set[str]:
        return {name for name, used in self.entry(path).reads[0].items() if used}

    def terms(self, of_rows: bool) -> list[tuple[str, str]]:
        """The factors and other observed sites that belong to the likelihood, or to the prior."""
        paths, per_row = [("terms", n) for n in self.program.results["terms"]], self.outline.per_row
        return [p for p in paths if of_rows == (p[1] in per_row or any(self.entry(p).reads[1:]))]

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
        found = self.program.spelt_out(self.outline.split(theta), *row)
        return sum((found["terms"][name] for _, name in self.terms(of_rows=True)), found["reward"])

    def each_row(self, path: str | tuple[str, ...], theta: Array, *rows: Array) -> Array:
        return jax.vmap(functools.partial(self.read, path, theta))(*rows)

    @property
    def probe(self) -> tuple[Any, ...]:
        return probe(self.outline, self.n_arms, self.n_features, precision())


@functools.lru_cache(maxsize=64)
def probe(outline: Outline, n_arms: int, n_features: int, dtype: str) -> tuple[Any, ...]:
    """Fixed `theta, x, arm, reward`. They are made up, so a sound model may be NaN there."""
    # RandomState's stream is frozen, which stored signatures rely on.
    generator = np.random.RandomState(0)
    n_rows = max(PROBE_ROWS, n_arms)
    theta = generator.uniform(-1, 1, outline.size) / np.sqrt(max(1, n_features))
    x = generator.uniform(0.1, 1, (n_rows, n_features))
    arm = np.arange(n_rows, dtype=np.int32) % n_arms
    reward = np.resize(outline.rewards, n_rows)
    return theta.astype(dtype), x.astype(dtype), arm, reward.astype(dtype)


def density_of(model: Model, n_arms: int, n_features: int) -> Density:
    """The model as it is now."""
    outline = sites.read_outline(model, n_arms, n_features)
    theta, *rows = probe(outline, n_arms, n_features, precision())
    row = [column[0] for column in rows]
    return Density(_trace_row(model, outline, theta, row), outline, n_arms, n_features)


def forward_of(model: Model, density: Density) -> Program:
    """The program `key -> theta` that runs the model forward."""

    def draw(key: Array) -> Array:
        row = [jnp.asarray(column[:1]) for column in density.probe[1:]]
        return draw_forward(model, density.outline, key, row)

    with explained("drawing from the model's prior"), sites.as_numpyro_expects():
        return traced(draw, key_shape())


def _trace_row(model: Model, outline: Outline, theta: Any, row: Any) -> Program:
    def read(free: dict[str, Array], *data: Array) -> dict[str, Any]:
        return _read(model, outline, free, [part[None] for part in data])

    with explained("the model, given one row,"), sites.as_numpyro_expects():
        return traced(read, outline.split(theta), *row)


def is_unedited(model: Model, density: Density) -> bool:
    """Whether a user's model still gives this density. One trace tells."""
    theta, *rows = density.probe
    try:
        now = _trace_row(model, density.outline, theta, [each[0] for each in rows])
    except ValueError:
        return False
    return identity(now) == identity(density.program)


def _read(model: Model, outline: Outline, free: dict[str, Array], data: Any) -> dict[str, Any]:
    trace, log_jacobian = sites.run_at(model, free, data)
    if missing := [site.name for site in outline.sites if site.name not in trace]:
        raise ValueError(
            f"the model's site {missing[0]!r} exists only for some numbers of rows; latent sites "
            "must stay the same as the data grows"
        )
    reward = trace["reward"]
    priors = {site.name: sites.log_prob(trace[site.name]).sum() for site in outline.sites}
    observed = [n for n, site in trace.items() if site["type"] == "sample" and site["is_observed"]]
    derived = [n for n, site in trace.items() if site["type"] == "deterministic"]
    derived = [name for name in derived if name not in outline.per_row]
    results = {
        "prior": log_jacobian + sum(priors.values()),
        "priors": priors,
        "log_jacobian": jnp.asarray(log_jacobian, float),
        "reward": sites.log_prob(reward).sum(),
        "terms": {name: sites.log_prob(trace[name]).sum() for name in observed if name != "reward"},
        "value": sites.value(trace).reshape(()),
        "accepted": jnp.all(sites.static_support(reward["fn"])(data[2])),
        "sites": {site.name: trace[site.name]["value"] for site in outline.sites},
        "deterministic": {name: jnp.asarray(trace[name]["value"]) for name in derived},
    }
    if trace.get("value", {}).get("type") == "deterministic":
        with contextlib.suppress(NotImplementedError):
            mean = sites.mean(reward["fn"]).astype(float).reshape(())
            results["mean"] = jnp.where(jnp.isfinite(mean), mean, results["value"])
    # The families that have a fast path, where nothing scales, masks or replaces the reward.
    is_plain = reward["scale"] is None and reward["value"] is data[2]
    family: Any = sites.base(reward["fn"]) if is_plain else None
    if type(family) is dist.Normal:
        results["residual"] = ((family.loc - data[2]) / family.scale).reshape(())
    elif type(family) is dist.BernoulliLogits:
        results["logit"] = jnp.asarray(family.logits, float).reshape(())
    elif type(family) is dist.BernoulliProbs and len(outline.sites) == 1:
        latent = trace[outline.sites[0].name]
        if type(prior := sites.base(latent["fn"])) is dist.Beta and latent["scale"] is None:
            shapes, size = (prior.concentration1, prior.concentration0), latent["value"].shape
            results["beta"] = [jnp.broadcast_to(jnp.asarray(each, float), size) for each in shapes]
    if request := reward["infer"].get("request"):
        is_unchanged = "residual" in results and not results["terms"] and request.arm is data[1]
        if not (is_unchanged and _has_only_its_own_sites(outline, request)):
            raise ValueError(
                "this model changes more than the features of a pb.models.Linear or Normal, so "
                "their prior and noise cannot be taken from the rewards; use Linear, and give it "
                "both prior_scale and noise"
            )
        results["request"] = request.of_first_row()
    return results


def _has_only_its_own_sites(outline: Outline, request: Request) -> bool:
    expected = [NOISE, WEIGHTS] if request.noise is None else [WEIGHTS]
    return sorted(site.role for site in outline.sites) == expected


def draw_forward(model: Model, outline: Outline, key: Array, data: Any) -> Array:
    """A `theta` from running the model. An improper site is put between -2 and 2."""
    number = {site.name: at for at, site in enumerate(outline.sites)}

    def stand_in(site: dict[str, Any]) -> Array | None:
        if not sites.is_improper(site["fn"]):
            return None
        at = number[site["name"]]
        free = jax.random.uniform(jax.random.fold_in(key, at), outline.sites[at].free_shape)
        return jnp.asarray(dist.biject_to(site["fn"].support)(4 * free - 2))

    trace = sites.run(model, data, stand_in, key)
    latents = [trace[site.name] for site in outline.sites]
    free = [dist.biject_to(site["fn"].support).inv(site["value"]) for site in latents]
    return jnp.concatenate([jnp.ravel(part) for part in free]).astype(float)
