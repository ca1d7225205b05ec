"""The rules of a trial's look, as functions of a belief about the arms that remain."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.records import EQUIVALENCE, FUTILITY, OPEN, SUPERIORITY
from pp_bandits.inference.belief import Belief


class Margin(NamedTuple):
    size: Array
    probability: Array


class Thresholds(NamedTuple):
    superiority: Array
    inferiority: Array
    futility: Margin | None
    equivalence: Margin | None

    def unreachable_if(self, condition: Array) -> "Thresholds":
        never = jnp.where(condition, 2.0, 0.0)
        margins = (each and Margin(each.size, each.probability + never) for each in self[2:])
        return Thresholds(self.superiority + never, self.inferiority - never, *margins)


class Verdict(NamedTuple):
    """`reasons` is 0 for an arm that the look did not drop. `leader` is any control."""

    reasons: Array
    leader: Array
    ending: Array


def without_control(belief: Belief, limits: Thresholds) -> Verdict:
    def losers(active: Array, p_best: Array) -> Array:
        low = active & (p_best < jnp.minimum(limits.inferiority, p_best.max()))
        leaves_rivals = (active & ~low).sum() > 1
        return low & (leaves_rivals | (p_best < 1 - limits.superiority))

    def drop(found: tuple[Array, Array]) -> tuple[Array, Array]:
        rest = found[0] & ~losers(*found)
        return rest, belief.among(rest).p_best

    start = belief.available, belief.p_best
    active, p_best = lax.while_loop(lambda found: losers(*found).any(), drop, start)
    leader, has_won = p_best.argmax().astype(jnp.int32), p_best.max() > limits.superiority
    ending = jnp.full((), OPEN, jnp.int32)
    if margin := limits.equivalence:
        are_alike = belief.among(active).p_within(margin.size) > margin.probability
        ending = jnp.where(are_alike & (active.sum() > 1), EQUIVALENCE, ending)
    active = jnp.where(has_won, _only(leader, belief.n_arms), active)
    reasons = SUPERIORITY * (belief.available & ~active).astype(jnp.int32)
    return Verdict(reasons, leader, jnp.where(has_won, SUPERIORITY, ending))


def against_control(belief: Belief, limits: Thresholds, control: Array) -> Verdict:
    active, control = _promoted(belief, limits, control)
    reasons = SUPERIORITY * (belief.available & ~active).astype(jnp.int32)
    rivals, ending = active & ~_only(control, belief.n_arms), jnp.full((), SUPERIORITY, jnp.int32)
    rules = (EQUIVALENCE, limits.equivalence, _p_equivalent), (FUTILITY, limits.futility, _p_futile)
    for reason, margin, rule in rules:
        if margin:
            dropped = rivals & (rule(belief.p_ahead(margin.size), control) > margin.probability)
            reasons, rivals = jnp.where(dropped, reason, reasons), rivals & ~dropped
            ending = jnp.where(dropped.any(), reason, ending)
    return Verdict(reasons, control, jnp.where(rivals.any(), OPEN, ending))


def _promoted(belief: Belief, limits: Thresholds, control: Array) -> tuple[Array, Array]:
    """Drop the arms that the control beats, and let any that beats it take its place."""
    ahead = belief.p_ahead()

    def turn(_: Array, standing: tuple[Array, Array]) -> tuple[Array, Array]:
        active, control = standing
        is_control, better = _only(control, len(active)), _column(ahead, control)
        active &= is_control | ~(better < limits.inferiority)
        better = jnp.where(active & ~is_control, better, 0)
        is_beaten = better.max() > limits.superiority
        # Several may be sure to beat it, to within rounding. They are then held against each other.
        are_surest = (better > limits.superiority) & (better > better.max() - 1e-5)
        highest = jnp.where(are_surest, ahead.sum(1), -1).argmax().astype(jnp.int32)
        successor = jnp.where(is_beaten, highest, control)
        return active & ~(is_control & is_beaten), successor

    return lax.fori_loop(0, belief.n_arms, turn, (belief.available, control))


def _p_equivalent(ahead: Array, control: Array) -> Array:
    return 1 - _column(ahead + ahead.T, control)


def _p_futile(ahead: Array, control: Array) -> Array:
    return 1 - _column(ahead, control)


def _only(arm: Array, n_arms: int) -> Array:
    return jnp.arange(n_arms, dtype=jnp.int32) == arm


def _column(pairs: Array, arm: Array) -> Array:
    return jnp.where(_only(arm, len(pairs))[None], pairs, 0).sum(1)
