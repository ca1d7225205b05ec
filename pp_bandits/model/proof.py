"""Find a model's structure. Nothing is declared: its form is proved from the traced program."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from scipy import special

from pp_bandits.core.arrays import Floats, Integers, Mask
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
N_STARTS = 256
FEW_STARTS = 32
PROBED = 0.37
"""A reward of no special value."""


class _LinearForm(NamedTuple):
    """What is proved of a model with a Gaussian prior and a predictor that is linear in `theta`."""

    predictor: str
    """Its entry in the density: "residual" or "logit"."""
    is_affine_in_row: bool
    has_affine_value: bool


class _Line(NamedTuple):
    """An entry of the density that is linear in `theta`, for each arm at one row."""

    offsets: Floats
    """`[n_arms]`"""
    slopes: Floats
    """`[n_arms, size]`"""


def find_structure(model: Model, density: Density, forward: Program) -> Structure:
    """The most special structure that the model can be proved to have."""
    if density.has("request"):  # Another model is fitted in its place.
        means = np.zeros((density.outline.size, 1), precision())
        standard = Gaussian(mean=means, root=np.ones_like(means)[:, None])
        return Structure(density, prior=standard, starts=None)
    too_large = density.outline.size > MAX_PARAMETERS
    if not too_large and (glm := _as_glm(density)):
        return glm
    if (shapes := _beta_shapes(model, density)) is not None:
        # Quantiles of the logit in closed form spare the compilation of a Beta sampler.
        levels = np.random.RandomState(0).uniform(size=(N_STARTS, density.n_arms))
        prior, starts = _prior_from(special.logit(special.betaincinv(*shapes, levels)))
        has_small_shapes = bool(shapes.min() < 1)
        return BetaArms(density, prior, starts, shapes=shapes, has_small_shapes=has_small_shapes)
    prior, starts = _prior_from(_draws(forward))
    if not too_large and (shapes := normal_shapes(density)) is not None:
        return NormalArms(density, prior, starts, shapes=shapes)
    return Structure(density, prior, starts)


def _prior_from(draws: Floats) -> tuple[Gaussian, Floats | None]:
    """A rough Gaussian match to the prior's draws, and those draws if they are worth keeping."""
    draws = np.nan_to_num(draws, posinf=30, neginf=-30).astype(precision())
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0).astype(draws.dtype)
    # A vague prior says nothing of the posterior's scale, and its draws can overflow the model.
    scale = np.clip((high - low) / 2, 1e-6, 10)
    centre = centre.clip(-1e6, 1e6)
    if len(centre) > MAX_PARAMETERS:  # Only a method with no covariance will read it.
        return Gaussian(mean=centre[:, None], root=scale[:, None, None]), None
    return Gaussian(mean=centre[None], root=np.diag(scale)[None]), draws


@run_now
def _draws(forward: Program) -> Array:
    is_large = forward.results.size > MAX_PARAMETERS
    return jax.vmap(forward)(jax.random.split(seed_key(0), FEW_STARTS if is_large else N_STARTS))


@functools.lru_cache(maxsize=64)
def _linear_form(layout: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> _LinearForm | None:
    """It reads only the program, so densities that differ in their numbers share the answer."""
    density = layout.unflatten([np.zeros(leaf.shape, leaf.dtype) for leaf in shapes])
    predictor = next((name for name in ("residual", "logit") if density.has(name)), None)
    if predictor is None or density.terms(of_rows=True):
        return None
    theta = density.probe.theta
    x, arm, reward = density.probe.first_row

    def is_affine_in_theta(entry: str) -> bool:
        return degree(functools.partial(density.read, entry), theta, x, arm, reward) <= 1

    def is_affine_in_row(entry: str) -> bool:
        in_x = degree(lambda x, theta: density.read(entry, theta, x, arm, reward), x, theta)
        in_reward = degree(lambda r, theta: density.read(entry, theta, x, arm, r), reward, theta)
        return max(in_x, in_reward) <= 1

    if not is_affine_in_theta(predictor) or degree(density.log_prior, theta) > 2:
        return None
    return _LinearForm(
        predictor=predictor,
        is_affine_in_row=is_affine_in_row(predictor),
        has_affine_value=is_affine_in_theta("value") and is_affine_in_row("value"),
    )


@run_now
def _derivatives(density: Density, entries: list[Program]) -> tuple[Array, Array, list[_Line]]:
    """At 0: the prior's slope and curvature, and each entry's line, at a reward of its own."""
    x = density.probe.x[0]
    zero = jnp.zeros_like(density.probe.theta)

    def read(entry: Program, theta: Array, arm: Array, reward: float) -> Array:
        return entry(density.outline.split(theta), x, arm, x.dtype.type(reward))

    arms = jnp.arange(density.n_arms, dtype=jnp.int32)
    each_arm = jax.vmap(jax.value_and_grad(read, 1), (None, None, 0, None))
    lines = [
        _Line(*each_arm(entry, zero, arms, PROBED * number))
        for number, entry in enumerate(entries, 1)
    ]
    return jax.grad(density.log_prior)(zero), -jax.hessian(density.log_prior)(zero), lines


def _as_glm(density: Density) -> GLM | None:
    leaves, layout = jax.tree.flatten(density)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    form = _linear_form(layout, shapes)
    if form is None:
        return None

    may_be_regressions = form.is_affine_in_row and form.has_affine_value
    names = [form.predictor]
    if may_be_regressions:
        names += [form.predictor, "value"]  # The predictor a second time, at another reward.
    slope, curvature, lines = _derivatives(density, [density.entry(name) for name in names])
    predictor = lines[0]

    # `index[b]` lists the entries of `theta` in block b.
    index: Integers = np.arange(density.outline.size)[None]
    # Only where the design is affine in the row does one row show every weight that an arm reads.
    if form.is_affine_in_row:
        index = _independent_arms(predictor.slopes != 0, curvature)

    gains = None
    if may_be_regressions:
        _, at_another_reward, value = lines
        if (at_another_reward.slopes == predictor.slopes).all():
            gains = _gains(np.asarray(or_intercept(density.probe.x[0])), index, predictor, value)
    link = None if gains is None else _link(form.predictor, gains, predictor.offsets)

    precisions = curvature[index[:, :, None], index[:, None]].astype(np.float64)
    try:
        factor = np.linalg.cholesky(precisions, upper=True)
    except np.linalg.LinAlgError:
        return None
    mean = np.linalg.solve(precisions, slope[index][..., None])[..., 0]
    in_order = (np.diff(index.ravel()) > 0).all()
    prior = Gaussian(
        mean=mean.astype(precision()),
        root=np.linalg.inv(factor).astype(precision()),
        order=None if in_order else tuple(index.ravel().tolist()),
    )
    return GLM(
        density,
        prior=prior,
        starts=None,
        prior_factor=factor.astype(precision()),
        predictor=form.predictor,
        gains=gains,
        value_is=link,
    )


def _gains(x: Floats, index: Integers, predictor: _Line, value: _Line) -> Floats | None:
    """Each arm's slope of the predictor in its value, if that value is just `x @ block`.

    Both are affine in the row, so what holds at a random one holds at all.
    """
    if index.shape != (len(predictor.slopes), len(x)) or value.offsets.any():
        return None
    plain = np.zeros_like(value.slopes)
    np.put_along_axis(plain, index, x[None], 1)
    gains = np.take_along_axis(predictor.slopes, index[:, :1], 1) / x[0]
    is_plain = (value.slopes == plain).all()
    is_multiple = np.allclose(predictor.slopes, gains * plain, rtol=3e-7, atol=0)
    return gains[:, 0] if is_plain and is_multiple else None


def _link(predictor: str, gains: Floats, offsets: Floats) -> str | None:
    """What makes an arm's value of its mean reward, if the predictor shows that."""
    if predictor == "logit" and (gains == 1).all() and not offsets.any():
        return "logit"
    if predictor == "residual" and np.allclose(offsets, -PROBED * gains, rtol=1e-6, atol=0):
        return "identity"
    return None


def _independent_arms(reads: Mask, curvature: Floats) -> Integers:
    """Each arm's parameters, if neither likelihood nor prior links two arms; else all as one."""
    owner = reads.argmax(0)
    linked = (curvature != 0) & (owner[:, None] != owner)
    if (reads.sum(0) != 1).any() or np.ptp(reads.sum(1)) or linked.any():
        return np.arange(len(owner))[None]
    return np.argsort(owner, kind="stable").reshape(len(reads), -1)


def _beta_shapes(model: Model, density: Density) -> Floats | None:
    """The Beta shapes, if arm k's chance of success and its value are both exactly entry k."""
    site = density.outline.sites[0]
    if not density.has("beta") or site.free_shape != (density.n_arms,):
        return None
    if density.program.results["terms"] or any(jax.tree.leaves(density.entry("beta").reads)):
        return None
    if (program := _chance(model, density)) is None:
        return None
    theta = density.probe.theta
    # An affine map that is the identity at two unrelated points is the identity.
    points = np.random.RandomState(1).uniform(size=(2, density.n_arms)).astype(theta.dtype)
    shapes, images = _beta_numbers(density, program, points)
    is_identity = np.allclose(images, points[..., None], rtol=1e-6, atol=0)
    return np.array(shapes) if is_identity else None


def _chance(model: Model, density: Density) -> Program | None:
    """A row's chance and value, if they are affine in the site and read only the arm."""

    def chance_and_value(p: Array, x: Array, arm: Array, reward: Array) -> Array:
        trace = sites.run(model, (x[None], arm[None], reward[None]), lambda _: p)
        return jnp.hstack([sites.base(trace["reward"]["fn"]).probs, sites.value(trace)])

    theta = density.probe.theta
    row = density.probe.first_row
    with sites.as_numpyro_expects():
        program = traced(chance_and_value, theta, *row)
    _, reads_x, _, reads_reward = program.reads
    if reads_x or reads_reward or degree(program, theta, *row) > 1:
        return None
    return program


@run_now
def _beta_numbers(density: Density, chance: Program, points: Array) -> tuple[Array, Array]:
    """The prior's two shapes, and each arm's chance and value at each of the points."""
    x, _, reward = density.probe.first_row
    arms = jnp.arange(density.n_arms, dtype=jnp.int32)

    def of_each_arm(p: Array) -> Array:
        return jax.vmap(lambda arm: chance(p, x, arm, reward))(arms)

    images = jax.vmap(of_each_arm)(points)
    return density.read("beta", density.probe.theta), images
