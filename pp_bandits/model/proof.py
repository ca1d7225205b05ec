"""Find a model's structure. Nothing is declared: its form is proved from the traced program."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy import special

from pp_bandits.core.contracts import Model
from pp_bandits.core.runtime import precision
from pp_bandits.gaussian.blocks import Gaussian, or_intercept
from pp_bandits.internals.degree import degree
from pp_bandits.internals.programs import Program, run_now, traced
from pp_bandits.kernels.random import seed_key
from pp_bandits.model import sites
from pp_bandits.model.density import Density
from pp_bandits.model.glm import GLM
from pp_bandits.model.normal_arms import normal_shapes
from pp_bandits.model.structure import BetaArms, NormalArms, Structure

MAX_PARAMETERS = 4000
N_STARTS, FEW_STARTS = 256, 32
PROBED = 0.37
"""A reward of no special value."""


def find_structure(model: Model, density: Density, forward: Program) -> Structure:
    if density.has("request"):  # Another model is fitted in its place.
        means = np.zeros((density.outline.size, 1), precision())
        return Structure(density, Gaussian(means, np.ones_like(means)[:, None]), None)
    too_large = density.outline.size > MAX_PARAMETERS
    if not too_large and (glm := _as_glm(density)):
        return glm
    if (shapes := _beta_shapes(model, density)) is not None:
        # Quantiles of the logit in closed form spare the compilation of a Beta sampler.
        levels = np.random.RandomState(0).uniform(size=(N_STARTS, density.n_arms))
        starts = special.logit(special.betaincinv(*shapes, levels))
        return BetaArms(density, *_prior_from(starts), shapes, bool(shapes.min() < 1))
    rough = _prior_from(_draws(forward))
    if not too_large and (shapes := normal_shapes(density)) is not None:
        return NormalArms(density, *rough, shapes)
    return Structure(density, *rough)


def _prior_from(draws: NDArray[Any]) -> tuple[Gaussian, Any]:
    draws = np.nan_to_num(draws, posinf=30, neginf=-30).astype(precision())
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0).astype(draws.dtype)
    # A vague prior says nothing of the posterior's scale, and its draws can overflow the model.
    scale = np.clip((high - low) / 2, 1e-6, 10)
    if len(centre) > MAX_PARAMETERS:  # Only a method with no covariance will read it.
        return Gaussian(centre.clip(-1e6, 1e6)[:, None], scale[:, None, None]), None
    return Gaussian(centre.clip(-1e6, 1e6)[None], np.diag(scale)[None]), draws


@run_now
def _draws(forward: Program) -> Array:
    is_large = forward.results.size > MAX_PARAMETERS
    return jax.vmap(forward)(jax.random.split(seed_key(0), FEW_STARTS if is_large else N_STARTS))


@functools.lru_cache(maxsize=64)
def _linear_form(kind: Any, shapes: Any) -> tuple[str, bool, bool] | None:
    """The linear predictor's name; whether it is affine in the row too; and if the value is."""
    density = kind.unflatten([np.zeros(each.shape, each.dtype) for each in shapes])
    name = next((each for each in ("residual", "logit") if density.has(each)), None)
    if name is None or density.terms(of_rows=True):
        return None
    theta, x, arm, reward = density.probe[0], *(column[0] for column in density.probe[1:])

    def degrees(entry: str) -> Iterator[float]:
        read = functools.partial(density.read, entry)
        yield degree(read, theta, x, arm, reward)
        yield degree(lambda own, point: read(point, own, arm, reward), x, theta)
        yield degree(lambda own, point: read(point, x, arm, own), reward, theta)

    own = degrees(name)
    if next(own) > 1 or degree(density.log_prior, theta) > 2:
        return None
    return name, max(own) <= 1, all(each <= 1 for each in degrees("value"))


@run_now
def _derivatives(density: Density, entries: list[Program]) -> tuple[Array, Array, Any]:
    """At 0: the prior's slope and curvature, and for each arm the entries and their slopes."""
    theta, x, _, _ = density.probe
    zero = jnp.zeros_like(theta)

    def read(entry: Program, at: Array, arm: Array, reward: float) -> Array:
        return entry(density.outline.split(at), x[0], arm, x.dtype.type(reward))

    arms = jnp.arange(density.n_arms, dtype=jnp.int32)
    each_arm = jax.vmap(jax.value_and_grad(read, 1), (None, None, 0, None))
    prior = density.log_prior
    found = [each_arm(each, zero, arms, PROBED * (1 + at)) for at, each in enumerate(entries)]
    return jax.grad(prior)(zero), -jax.hessian(prior)(zero), found


def _as_glm(density: Density) -> GLM | None:
    leaves, kind = jax.tree.flatten(density)
    form = _linear_form(kind, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))
    if form is None:
        return None
    name, affine, affine_value = form
    # The predictor a second time, at another reward.
    names = (name, name, "value") if affine and affine_value else (name,)
    slope, curvature, ((offsets, design), *more) = _derivatives(
        density, [*map(density.entry, names)]
    )
    index = np.arange(density.outline.size)[None]
    # Only where the design is affine in the row does one row show every weight that an arm reads.
    if affine:
        index = _independent_arms(design != 0, curvature)
    gains = link = None
    if more and (more[0][1] == design).all():
        gains = _gains(or_intercept(density.probe[1][0]), index, design, *more[1])
    if gains is not None and name == "logit" and (gains == 1).all() and not offsets.any():
        link = "logit"
    elif (
        gains is not None and name == "residual" and np.allclose(offsets, -PROBED * gains, 1e-6, 0)
    ):
        link = "identity"
    blocks = curvature[index[:, :, None], index[:, None]].astype(np.float64)
    try:
        factor = np.linalg.cholesky(blocks, upper=True)
    except np.linalg.LinAlgError:
        return None
    mean = np.linalg.solve(blocks, slope[index][..., None])[..., 0]
    in_order = (np.diff(index.ravel()) > 0).all()
    dtype, order = precision(), None if in_order else tuple(index.ravel().tolist())
    prior = Gaussian(mean.astype(dtype), np.linalg.inv(factor).astype(dtype), order)
    return GLM(density, prior, None, factor.astype(dtype), name, gains, link)


def _gains(x: Any, index: Any, design: Any, offsets: Any, slopes: Any) -> NDArray[Any] | None:
    """Of `GLM`. Both entries are affine in the row, so what holds at a random one holds at all."""
    if index.shape != (len(design), len(x)) or offsets.any():
        return None
    plain = np.zeros_like(slopes)
    np.put_along_axis(plain, index, x[None], 1)
    gains = np.take_along_axis(design, index[:, :1], 1) / x[0]
    proved = (slopes == plain).all() and np.allclose(design, gains * plain, 3e-7, 0)
    return gains[:, 0] if proved else None


def _independent_arms(reads: NDArray[np.bool_], curvature: NDArray[Any]) -> NDArray[Any]:
    """Each arm's parameters, if neither likelihood nor prior links two arms; else all as one."""
    owner = reads.argmax(0)
    linked = (curvature != 0) & (owner[:, None] != owner)
    if (reads.sum(0) != 1).any() or np.ptp(reads.sum(1)) or linked.any():
        return np.arange(len(owner))[None]
    return np.argsort(owner, kind="stable").reshape(len(reads), -1)


def _beta_shapes(model: Model, density: Density) -> NDArray[Any] | None:
    """The Beta shapes, if arm k's chance of success and its value are both exactly entry k."""
    site = density.outline.sites[0]
    if not density.has("beta") or site.free_shape != (density.n_arms,):
        return None
    if density.program.results["terms"] or any(jax.tree.leaves(density.entry("beta").reads)):
        return None
    if (program := _chance(model, density)) is None:
        return None
    theta = density.probe[0]
    # An affine map that is the identity at two unrelated points is the identity.
    points = np.random.RandomState(1).uniform(size=(2, density.n_arms)).astype(theta.dtype)
    prior, found = _beta_numbers(density, program, points)
    return np.array(prior) if np.allclose(found, points[..., None], 1e-6, 0) else None


def _chance(model: Model, density: Density) -> Program | None:
    """A row's chance and value, if they are affine in the site and read only the arm."""

    def chance_and_value(p: Array, x: Array, arm: Array, reward: Array) -> Array:
        trace = sites.run(model, (x[None], arm[None], reward[None]), lambda _: p)
        return jnp.hstack([sites.base(trace["reward"]["fn"]).probs, sites.value(trace)])

    theta, *rows = density.probe
    row = [column[0] for column in rows]
    with sites.as_numpyro_expects():
        program = traced(chance_and_value, theta, *row)
    proved = not (program.reads[1] or program.reads[3]) and degree(program, theta, *row) <= 1
    return program if proved else None


@run_now
def _beta_numbers(density: Density, chance: Program, points: Array) -> tuple[Any, Array]:
    theta, x, _, reward = density.probe
    arms = jnp.arange(density.n_arms, dtype=jnp.int32)
    found = jax.vmap(lambda p: jax.vmap(lambda arm: chance(p, x[0], arm, reward[0]))(arms))(points)
    return density.read("beta", theta), found
