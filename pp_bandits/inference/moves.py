"""The proposal of SMC's Metropolis-Hastings steps, which the particles themselves shape.

It is the t-preconditioned Crank-Nicolson of Grumitt, Karamanis and Seljak (2024). Where a Student's
t fits the particles it proposes fresh points, and elsewhere it takes smaller steps. Points are
`[width, n]`.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.inference.centring import Centring, can_centre, fully_centred, scale_powers
from pp_bandits.kernels import random
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.kernels.linalg import factorise, matmul
from pp_bandits.model.hierarchy import LearnedScale
from pp_bandits.model.target import Target

TARGET_ACCEPTANCE = 0.3
SMALLEST_STEP = 1e-3
SHORT_STEP = 0.35
TURNS_BEFORE_SHORT_STEPS = 6
SHORT_STEP_EVERY = 4
SHORT_STEP_AT = 2
"""An even turn, since in a hierarchy the odd ones are stretches."""


class Frame(NamedTuple):
    """Coordinates in which the particles have mean 0 and unit covariance.

    Each half of the particles takes the other half's, since a frame that a particle has helped to
    shape would draw it inwards. Each field has a first axis for the two halves.
    """

    centre: Array
    whitening: Array
    colouring: Array
    centring: Centring | None = None
    """What is done first to a hierarchy's effects. Both halves share it."""

    def whiten(self, points: Array) -> Array:
        centred = self.centring.apply(points) if self.centring else points
        return _joined(matmul(self.whitening, _halves(centred) - self.centre))

    def colour(self, whitened: Array) -> Array:
        centred = _joined(self.centre + matmul(self.colouring, _halves(whitened)))
        return self.centring.undo(centred) if self.centring else centred


class Noise(NamedTuple):
    """The random numbers of one step."""

    direction: Array
    """Normal, `[width, n]`."""
    length: Array
    """Normal, `[n]`."""
    acceptance: Array
    """Uniform, `[n]`."""


class Proposal(NamedTuple):
    points: Array
    whitened: Array
    log_hastings_ratio: Array
    """`log q(current | proposed) - log q(proposed | current)`, with any Jacobian."""
    uses_step_size: Array


def fit_frame(target: Target, points: Array) -> Frame:
    powers = scale_powers(target)
    if powers is None:
        return _linear_frame(points)
    whitening = _linear_frame(fully_centred(powers, points)).whitening
    precisions = (whitening**2).sum(1).mean(0)
    centring = Centring.fitted(target, powers, points, variances=1 / precisions)
    return _linear_frame(centring.apply(points))._replace(centring=centring)


def _linear_frame(points: Array) -> Frame:
    others = _halves(points)[::-1]
    identity = jnp.tile(jnp.eye(len(points)), (2, 1, 1))

    def refine(_: Array, frame: Frame) -> Frame:
        whitened = matmul(frame.whitening, others - frame.centre)
        covariance = matmul(whitened, whitened.mT) / whitened.shape[-1]
        factor, inverse = factorise(covariance * (1 + 1e-5 * identity) + 1e-30 * identity)
        return frame._replace(
            whitening=matmul(inverse.mT, frame.whitening),
            colouring=matmul(frame.colouring, factor.mT),
        )

    centred = Frame(centre=others.mean(-1, keepdims=True), whitening=identity, colouring=identity)
    # Twice, since float32 cannot factor the covariance of unscaled features in one go.
    return lax.fori_loop(0, 2, refine, centred)


def draw_noise(key: Array, width: int, n: int) -> Noise:
    counters = jnp.arange((width + 1) * n, dtype=jnp.uint32).reshape(-1, n)
    levels, uniforms = random.uniform_pair(key, counters)
    normals = random.to_normal(levels)
    return Noise(direction=normals[:-1], length=normals[-1], acceptance=uniforms[0])


def propose(
    target: Target,
    frame: Frame,
    noise: Noise,
    *,
    points: Array,
    whitened: Array,
    step_size: Array,
    turn: Array,
) -> Proposal:
    """A Crank-Nicolson step; or in a hierarchy, at every other turn, a stretch."""
    # Long steps leave a particle stuck where the t is too thin, so slow moves get short ones too.
    is_due = (turn >= TURNS_BEFORE_SHORT_STEPS) & (turn % SHORT_STEP_EVERY == SHORT_STEP_AT)
    is_short = is_due & (step_size > SHORT_STEP)
    proposal = _crank_nicolson(frame, noise, whitened, jnp.where(is_short, SHORT_STEP, step_size))
    proposal = proposal._replace(uses_step_size=~is_short)
    if not target.scales:
        return proposal
    log_ratio = proposal.log_hastings_ratio
    if centring := frame.centring:
        log_ratio += centring.log_jacobian(points) - centring.log_jacobian(proposal.points)
    stretches = [
        functools.partial(_stretch, target, frame, scale, points, noise.length)
        for scale in target.scales
    ]
    stretched, log_jacobian = lax.switch(turn // 2 % len(stretches), stretches)
    is_stretch = turn % 2 == 1
    proposed = jnp.where(is_stretch, stretched, proposal.points)
    return Proposal(
        points=proposed,
        whitened=frame.whiten(proposed),
        log_hastings_ratio=jnp.where(is_stretch, log_jacobian, log_ratio),
        uses_step_size=~is_stretch & ~is_short,
    )


def _crank_nicolson(frame: Frame, noise: Noise, whitened: Array, step_size: Array) -> Proposal:
    """`z' = sqrt(1 - step_size**2) z + step_size * scale * normal`, which leaves a t invariant."""
    width, n = whitened.shape
    freedom = 4 + 3 * width
    spread = freedom - 2  # With this, the t has the particles' own covariance.
    shape = jnp.full(n, (freedom + width) / 2, float)
    # The t's density is `distance ** -shape`. Given z, `scale**2` is inverse gamma.
    distance = spread + (whitened**2).sum(0)
    scale = jnp.sqrt(distance / (2 * gamma_quantile(shape, noise.length)))
    proposed = jnp.sqrt(1 - step_size**2) * whitened + step_size * scale[None] * noise.direction
    return Proposal(
        points=frame.colour(proposed),
        whitened=proposed,
        log_hastings_ratio=shape * jnp.log((spread + (proposed**2).sum(0)) / distance),
        uses_step_size=jnp.array(True),
    )


def _stretch(
    target: Target, frame: Frame, learned: LearnedScale, points: Array, steps: Array
) -> tuple[Array, Array]:
    """Move a learned scale with its effects, which leads out of a funnel's neck; the Jacobian."""
    spans = {site.name: site.span for site in target.sites}
    if (centring := frame.centring) and can_centre(target, learned):
        moved = centring.undo(centring.apply(points).at[spans[learned.scale]].add(steps[None]))
        return moved, centring.log_jacobian(points) - centring.log_jacobian(moved)
    effects = points[spans[learned.effects]]
    log_growth = learned.power * steps
    centre = effects.mean(0, keepdims=True)
    stretched = centre + (effects - centre) * jnp.exp(log_growth)[None]
    points = points.at[spans[learned.effects]].set(stretched)
    points = points.at[spans[learned.scale]].add(steps[None])
    return points, (len(effects) - 1) * log_growth


def adapt(step_size: Array, proposal: Proposal, is_accepted: Array) -> Array:
    """Towards the target's share of acceptances. At 1, a proposal is a fresh draw from the t."""
    excess = is_accepted.mean(dtype=float) - TARGET_ACCEPTANCE
    step_size *= jnp.exp(jnp.where(proposal.uses_step_size, excess, 0))
    return step_size.clip(SMALLEST_STEP, 1)


def largest_correlation(before: Array, after: Array) -> Array:
    """Between where the particles were and where they are, over the coordinates."""
    before -= before.mean(1, keepdims=True)
    after -= after.mean(1, keepdims=True)
    return ((before * after).sum(1) / jnp.sqrt((before**2).sum(1) * (after**2).sum(1))).max()


def correlation_by_chance(width: int, n: int) -> float:
    """About what `largest_correlation` gives for independent points."""
    return math.sqrt(2 * math.log(width + 1) / n)


def _halves(points: Array) -> Array:
    return points.reshape(len(points), 2, -1).swapaxes(0, 1)


def _joined(halves: Array) -> Array:
    return halves.swapaxes(0, 1).reshape(halves.shape[1], -1)
