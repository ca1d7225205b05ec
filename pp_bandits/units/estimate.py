"""The prior and the noise that the rewards suggest.

Each arm has a noise of its own, so a quiet arm cannot make a noisy one look sure. Its variance has
a prior worth one row, as large as the largest surprise that the arm may hold, so neither can a few
rewards that happen to be alike, or a long run of zeros. No size here is weighted by pulls.

That row is 0.75 times the greatest of:

- the arm's own largest residual;
- any arm's rare jump, such as a purchase among zeros, which shows as a kurtosis over 6 to 9;
- any arm's largest residual, if this arm's rewards are all equal;
- any arm's largest residual, or the rewards' spread, fading out over the arm's first 25 residuals.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.internals.programs import kernel
from pp_bandits.units.regression import Regression
from pp_bandits.units.summary import Arms, Summary

PRIOR_SPREADS = 2.5
"""The prior sd of an input's effect, in spreads of the rewards. rstanarm's default is the same."""
SDS_IN_A_RANGE = 4
"""An input's size is taken from its range, which unlike its sd is not weighted by pulls."""
PRIOR_NOISE = 0.75
"""The prior's guess at a noise, as a share of the largest surprise."""
TELLING_RESIDUALS = 25
"""At first an arm may be as noisy as any other. With so many residuals, no such doubt is left."""
USUAL_KURTOSIS = 6
JUMPY_KURTOSIS = 9
"""Between these, an arm's largest residual comes to be taken for a rare jump."""
TIED = 1e-10
"""An arm whose misfit is a smaller share of a surprise has shown no noise at all."""
LEAST_FREEDOM = 3
"""With less, a Student's t has no sd for a rule to read."""
ALL_BUT_INFINITE = 1e6
TOLERANCE = 0.04
"""In posterior sds: how far off the units of the fitted rows may leave a posterior."""


class Units(NamedTuple):
    """A weight is `origin + scale * standard`, and a standard normal noise is `noise` wide."""

    origin: Array
    """`[width]`"""
    scale: Array
    """`[n_blocks, width]`"""
    noise: Array
    """`[n_arms]`"""
    has_scale: Array
    """False while all the rewards are equal, so that the noise is only a stand-in."""

    @property
    def block_noise(self) -> Array:
        """`[n_blocks]`. A block that all arms share takes the largest."""
        is_pooled = len(self.scale) < len(self.noise)
        return self.noise.max(keepdims=True) if is_pooled else self.noise

    def standard_row(self, inputs: Array, arm: Array, reward: Array) -> tuple[Array, Array]:
        """The features and the reward that the standard model is given."""
        scale = self.scale[jnp.minimum(arm, len(self.scale) - 1)]
        noise = self.noise[arm]
        return inputs * scale / noise, (reward - (inputs * self.origin).sum()) / noise


class Estimate(NamedTuple):
    """The units that the rows call for, and how well they are known."""

    units: Units
    noise_freedom: Array
    """The degrees of freedom of each block's noise."""
    prior_shares: Array
    """`[n_blocks, width]`: the share of each direction's precision that comes from the prior."""
    is_rounded: Array
    """Whether float32 cannot resolve the noise beside the rewards' spread."""

    @property
    def freedom(self) -> Array:
        """Of each block's weights, by Satterthwaite's rule: the prior's share is not in doubt."""
        from_the_rows = 1 - self.prior_shares.mean(1)
        return jnp.minimum(self.noise_freedom / from_the_rows**2, ALL_BUT_INFINITE)

    def widening(self, fitted: Units) -> Array:
        """How much wider each block would be, had it been fitted with the present noise."""
        noise_ratio = (self.units.noise / fitted.noise)[: len(fitted.scale)]
        return noise_ratio ** (1 - self._leaning_on_noises)

    def is_far_from(self, fitted: Units, pulls: Array) -> Array:
        """Whether `widening` cannot make up for the difference."""
        now = self.units
        noise_change = jnp.where(pulls > 0, abs(jnp.log(now.noise / fitted.noise)), 0)
        scale_change = abs(jnp.log(now.scale / fitted.scale)).max()
        origin_change = (abs(now.origin - fitted.origin)[None] / now.scale).max()
        prior_change = jnp.maximum(scale_change, origin_change)
        error = jnp.maximum(
            (noise_change * _effect(self._leaning_on_noises)).max(),
            prior_change * _effect(self._leaning_on_prior).max(),
        )
        return (error > TOLERANCE) | (now.has_scale != fitted.has_scale)

    @property
    def _leaning_on_prior(self) -> Array:
        return self.prior_shares.sum(1).clip(0, 1)

    @property
    def _leaning_on_noises(self) -> Array:
        """How far a block's shape, and not just its width, depends on the noises."""
        is_pooled = len(self.prior_shares) < len(self.units.noise)
        return jnp.ones(1) if is_pooled else self._leaning_on_prior


def _effect(leaning: Array) -> Array:
    """In sds, of a change of 1. The floor keeps the standard problem near size 1."""
    return jnp.maximum(jnp.sqrt(leaning), TOLERANCE)


@kernel()
def estimate(regression: Regression, summary: Summary) -> Estimate:
    arms = summary.arms
    has_spread = summary.most[-1] > summary.least[-1]
    level = _level(summary)
    spread = jnp.where(has_spread, _spread(summary, level), 0)

    if regression.noise is None:
        spread = jnp.where(has_spread, spread, _stand_in(regression, level))
        noise, noise_freedom = _unknown_noise(regression, summary, spread)
        resolution = jnp.sqrt(jnp.finfo(spread.dtype).eps) * spread
        is_rounded = ((noise < 1.5 * resolution) & (arms.misfit > 0)).any()
        noise = jnp.maximum(noise, resolution)
    else:
        noise = jnp.asarray(regression.noise)
        noise_freedom = jnp.full(regression.n_blocks, ALL_BUT_INFINITE, float)
        spread = jnp.maximum(spread, noise.max())
        is_rounded = jnp.array(False)

    if regression.prior_sd is None:
        origin, scale = _unknown_prior(regression, summary, level, spread)
    else:
        origin = jnp.zeros(regression.width)
        scale = jnp.asarray(regression.prior_sd)

    units = Units(origin, scale, noise, has_scale=has_spread | (regression.noise is not None))
    information = summary.blocks.information * (scale / units.block_noise[:, None]) ** 2
    return Estimate(
        units=units,
        noise_freedom=noise_freedom,
        prior_shares=1 / (1 + information),
        is_rounded=is_rounded & (spread.dtype == jnp.float32),
    )


def _level(summary: Summary) -> Array:
    """The mean of all the rewards, which is exact if they are equal; or 0 if there are none."""
    pulls = summary.arms.pulls
    least = summary.least[-1]
    level = least + (pulls * (summary.arms.mean - least)).sum() / pulls.sum()
    return jnp.where(pulls.sum() > 0, level, 0)


def _spread(summary: Summary, level: Array) -> Array:
    """The root mean square distance from the level, in the arm where that is the largest."""
    arms = summary.arms
    squares = arms.squares + arms.pulls * (arms.mean - level) ** 2
    # Under a discount, an arm that is left alone comes to be worth less than one row.
    spread = jnp.sqrt((squares / jnp.maximum(arms.pulls, 1)).max())
    precision = jnp.finfo(spread.dtype)
    return jnp.maximum(spread, precision.eps * abs(level) + float(precision.tiny) ** 0.4)


def _stand_in(regression: Regression, level: Array) -> Array:
    """For the spread of equal rewards. Any size leaves the arms alike."""
    if regression.prior_sd is not None:
        return jnp.max(regression.prior_sd)
    return jnp.where(level == 0, 1, abs(level))


def _unknown_noise(regression: Regression, summary: Summary, spread: Array) -> tuple[Array, Array]:
    """Each arm's noise, and each block's degrees of freedom."""

    def variance(misfit: Array, freedom: Array, surprise: Array) -> Array:
        widest = jnp.maximum(spread**2, summary.arms.surprise.max())
        doubt = (1 - (freedom / TELLING_RESIDUALS) ** 2).clip(0) ** 4
        guess = PRIOR_NOISE**2 * jnp.maximum(surprise, doubt * widest)
        return (guess + misfit) / (1 + freedom)

    def worth(freedom: Array) -> Array:
        return (1 + freedom).clip(LEAST_FREEDOM, ALL_BUT_INFINITE)

    arms = summary.arms
    separate = variance(arms.misfit, arms.freedom, _surprises(arms))
    if not regression.is_pooled:
        return jnp.sqrt(separate), worth(arms.freedom)

    # Arms that share weights share a noise too, but for the part of the fit that rests on one.
    common = variance(arms.misfit.sum(), arms.freedom.sum(), arms.surprise.max())
    fit = jax.tree.map(lambda each: each[0], summary.blocks)
    reliance = (arms.pulls * jax.vmap(fit.leverage)(arms.mean_inputs)).clip(0, 1) ** 2
    freedom = jnp.minimum(worth(arms.freedom.sum()), worth(arms.freedom) / reliance**2)
    return jnp.sqrt(reliance * separate + (1 - reliance) * common), freedom.min(keepdims=True)


def _surprises(arms: Arms) -> Array:
    """The largest squared residual that each arm may hold, however many rows it has.

    That is its own, or a rare jump in any arm, such as a purchase among zeros. An arm whose rewards
    are all equal may hold any that has been seen.
    """
    kurtosis = jnp.where(arms.misfit > 0, arms.freedom * (arms.fourths / arms.misfit) ** 2, 0)
    jumpiness = ((kurtosis - USUAL_KURTOSIS) / (JUMPY_KURTOSIS - USUAL_KURTOSIS)).clip(0, 1)
    jump = (jumpiness * arms.surprise).max()
    largest = arms.surprise.max()
    return jnp.where(arms.misfit > TIED * largest, jnp.maximum(arms.surprise, jump), largest)


def _unknown_prior(
    regression: Regression, summary: Summary, level: Array, spread: Array
) -> tuple[Array, Array]:
    """The weights' centre and sds, in whatever unit and origin each input has."""
    has_rows = summary.most[:-1] >= summary.least[:-1]
    least = jnp.where(has_rows, summary.least[:-1], 0)
    most = jnp.where(has_rows, summary.most[:-1], 0)
    middle = (least + most) / 2
    width = (most - least) / SDS_IN_A_RANGE

    place = jnp.arange(regression.width, dtype=jnp.int32)
    is_constant = (width == 0) & (middle != 0) & (place < regression.n_shared)
    is_intercept = is_constant & (place == is_constant.argmax().astype(jnp.int32))
    has_intercept = is_constant.any()
    size = jnp.where(has_intercept & (width > 0), width, jnp.hypot(width, middle))
    size = jnp.where(size > 0, size, 1)
    # An intercept must undo the other inputs' levels. Without one, they must reach the rewards'.
    undoing = jnp.where(is_intercept, jnp.linalg.norm(middle / size), 1)
    reach = jnp.hypot(spread, jnp.where(has_intercept, 0, level)) * undoing
    scale = jnp.tile(PRIOR_SPREADS * reach / size, (regression.n_blocks, 1))
    return jnp.where(is_intercept, level / middle, 0), scale
