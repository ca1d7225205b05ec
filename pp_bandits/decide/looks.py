"""The rules of a trial's look, as functions of a belief about the arms that remain."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.records import EQUIVALENCE, FUTILITY, INFERIORITY, OPEN, SUPERIORITY
from pp_bandits.inference.belief import Belief

OUT_OF_REACH = 2.0
"""Added to a threshold, it puts that beyond any probability."""
ROUNDING = 1e-5


class Margin(NamedTuple):
    """A difference in mean reward, and the probability with which a rule about it must hold."""

    size: Array
    probability: Array

    def raised_by(self, amount: Array) -> "Margin":
        return self._replace(probability=self.probability + amount)


class Thresholds(NamedTuple):
    """What one look holds the probabilities against. docs/trials.md gives the rules."""

    superiority: Array
    success: tuple[Margin, ...]
    """If there are any, they take the place of `superiority`."""
    inferiority: Array
    futility: Margin | None
    equivalence: Margin | None

    def unreachable_if(self, condition: Array) -> "Thresholds":
        shift = jnp.where(condition, OUT_OF_REACH, 0.0)
        return Thresholds(
            superiority=self.superiority + shift,
            success=tuple(criterion.raised_by(shift) for criterion in self.success),
            inferiority=self.inferiority - shift,
            futility=self.futility.raised_by(shift) if self.futility else None,
            equivalence=self.equivalence.raised_by(shift) if self.equivalence else None,
        )


class Verdict(NamedTuple):
    """What one look decides."""

    reasons: Array
    """Why each arm was dropped, as a position in `REASONS`; 0 if this look did not drop it."""
    succeeded: Array
    """A mask of the arms that beat the control at this look."""
    remaining: Array
    """A mask of the judged arms that stay open."""
    leader: Array
    """The control if there is one, and otherwise the arm likeliest to be best."""
    ending: Array
    """As it would be if no arm had succeeded before, and none were yet to join."""


class _Race(NamedTuple):
    """The arms still in, and each one's chance of being the best of them."""

    active: Array
    p_best: Array


class _Contest(NamedTuple):
    """The arms still in, and which of them is now the control."""

    active: Array
    control: Array
    promoted: Array


def with_fixed_control(belief: Belief, limits: Thresholds, control: Array) -> Verdict:
    """Hold each arm against the control by itself. It succeeds, is dropped or stays open."""
    is_control = _only(control, belief.n_arms)
    rivals = belief.available & ~is_control
    p_better = _column(belief.p_ahead(), control)

    succeeded = rivals if limits.success else rivals & (p_better > limits.superiority)
    for criterion in limits.success:
        succeeded &= _column(belief.p_ahead(criterion.size), control) > criterion.probability
    inferior = rivals & ~succeeded & (p_better < limits.inferiority)

    verdict = _drop_by_margins(belief, limits, control, rivals & ~succeeded & ~inferior)
    return verdict._replace(
        reasons=jnp.where(inferior, INFERIORITY, verdict.reasons), succeeded=succeeded
    )


def without_control(belief: Belief, limits: Thresholds) -> Verdict:
    """Drop unlikely arms until none is left to drop, and then ask whether one has won."""

    def losers(race: _Race) -> Array:
        is_low = race.active & (race.p_best < jnp.minimum(limits.inferiority, race.p_best.max()))
        # Dropping the last rivals makes a winner, so it takes the evidence that a winner needs.
        leaves_rivals = (race.active & ~is_low).sum() > 1
        return is_low & (leaves_rivals | (race.p_best < 1 - limits.superiority))

    def drop_losers(race: _Race) -> _Race:
        rest = race.active & ~losers(race)
        return _Race(active=rest, p_best=belief.among(rest).p_best)

    start = _Race(active=belief.available, p_best=belief.p_best)
    race = lax.while_loop(lambda race: losers(race).any(), drop_losers, start)
    leader = race.p_best.argmax().astype(jnp.int32)
    has_won = race.p_best.max() > limits.superiority

    ending = jnp.full((), OPEN, jnp.int32)
    if margin := limits.equivalence:
        are_alike = belief.among(race.active).p_within(margin.size) > margin.probability
        ending = jnp.where(are_alike & (race.active.sum() > 1), EQUIVALENCE, ending)

    active = jnp.where(has_won, _only(leader, belief.n_arms), race.active)
    return Verdict(
        reasons=INFERIORITY * (belief.available & ~active).astype(jnp.int32),
        succeeded=jnp.zeros_like(active),
        remaining=active,
        leader=leader,
        ending=jnp.where(has_won, SUPERIORITY, ending),
    )


def with_promotion(belief: Belief, limits: Thresholds, control: Array) -> Verdict:
    """Settle who is the control, and then drop its rivals for equivalence and for futility."""
    contest = _promoted(belief, limits, control)
    rivals = contest.active & ~_only(contest.control, belief.n_arms)
    verdict = _drop_by_margins(belief, limits, contest.control, rivals)
    inferior = belief.available & ~contest.active
    return verdict._replace(
        reasons=jnp.where(inferior, INFERIORITY, verdict.reasons), succeeded=contest.promoted
    )


def _drop_by_margins(belief: Belief, limits: Thresholds, control: Array, rivals: Array) -> Verdict:
    """Drop these rivals of the control for equivalence, and then for futility."""
    reasons = jnp.zeros(belief.n_arms, jnp.int32)
    # If no rival is left, the trial ends for the reason that the last of them was dropped.
    ending = jnp.full((), SUPERIORITY, jnp.int32)
    for reason, margin, probability_of in (
        (EQUIVALENCE, limits.equivalence, _p_equivalent),
        (FUTILITY, limits.futility, _p_futile),
    ):
        if margin:
            probability = probability_of(belief.p_ahead(margin.size), control)
            dropped = rivals & (probability > margin.probability)
            reasons = jnp.where(dropped, reason, reasons)
            rivals &= ~dropped
            ending = jnp.where(dropped.any(), reason, ending)
    return Verdict(
        reasons=reasons,
        succeeded=jnp.zeros_like(rivals),
        remaining=rivals | _only(control, belief.n_arms),
        leader=control,
        ending=jnp.where(rivals.any(), OPEN, ending),
    )


def _promoted(belief: Belief, limits: Thresholds, control: Array) -> _Contest:
    """Drop the arms that the control beats, and let any that beats it take its place."""
    ahead = belief.p_ahead()

    def challenge(_: Array, contest: _Contest) -> _Contest:
        is_control = _only(contest.control, len(contest.active))
        p_better = _column(ahead, contest.control)
        active = contest.active & (is_control | ~(p_better < limits.inferiority))
        p_better = jnp.where(active & ~is_control, p_better, 0)
        is_beaten = p_better.max() > limits.superiority
        # Several may be sure to beat it, to within rounding. They are then held against each other.
        are_surest = (p_better > limits.superiority) & (p_better > p_better.max() - ROUNDING)
        highest = jnp.where(are_surest, ahead.sum(1), -1).argmax().astype(jnp.int32)
        successor = jnp.where(is_beaten, highest, contest.control)
        return _Contest(
            active=active & ~(is_control & is_beaten),
            control=successor,
            promoted=contest.promoted | (is_beaten & _only(successor, len(active))),
        )

    start = _Contest(belief.available, control, promoted=jnp.zeros_like(belief.available))
    return lax.fori_loop(0, belief.n_arms, challenge, start)


def _p_equivalent(ahead: Array, control: Array) -> Array:
    return 1 - _column(ahead + ahead.T, control)


def _p_futile(ahead: Array, control: Array) -> Array:
    return 1 - _column(ahead, control)


def _only(arm: Array, n_arms: int) -> Array:
    return jnp.arange(n_arms, dtype=jnp.int32) == arm


def _column(pairs: Array, arm: Array) -> Array:
    return jnp.where(_only(arm, len(pairs))[None], pairs, 0).sum(1)
