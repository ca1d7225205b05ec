"""Hold what we compute from a user's model to NumPyro's own `log_density`, with validation on.

We evaluate a model one row at a time, without validation, and often through a fast path. NumPyro
gets all the rows at once. Whatever makes the two differ would have given a wrong posterior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from numpy.typing import ArrayLike
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from pp_bandits.core.arrays import Floats, Mask, Numbers
from pp_bandits.core.errors import explained
from pp_bandits.core.runtime import precision
from pp_bandits.internals.programs import Program, run_now, traced
from pp_bandits.model import sites
from pp_bandits.model.density import EntryPath
from pp_bandits.model.target import Target

N_POINTS = 8
FEWEST_ROWS = 1024
ROUNDED_LOG_CHANCE = -8.0
SATURATED_LOG_CHANCE = -15.0
OTHER_ROWS = (
    "depends on other rows, or on their order or number (through x.mean(0), arange(len(x)) or "
    "the previous reward, say); compute that beforehand, and put it in x"
)


class SaturationError(ValueError):
    """The model's own arithmetic has lost a row."""


class _Ours(NamedTuple):
    """What we compute from a model. Each has a first axis for the points tried."""

    rows: Floats
    """The log likelihood of each row's reward."""
    fast: Floats
    """The same by the structure's fast path, up to a constant for each row."""
    terms: Floats
    """What the other observed sites add to each row's log likelihood."""
    prior: Floats
    value: Floats


class _NumPyros(NamedTuple):
    """The same from NumPyro, whose `terms` are summed over the rows."""

    rows: Floats
    terms: Floats
    prior: Floats
    value: Floats


def audit(
    target: Target,
    columns: Sequence[ArrayLike],
    fitted: ArrayLike = (),
    real: bool = True,
    at_least: int = 0,
) -> None:
    """Raise a ValueError unless we agree with NumPyro at the `fitted` thetas and some others.

    `columns` are `x, arm, reward`, and the last of `fitted` is typical of the posterior on them.
    The built-in models are held to NumPyro by the tests instead.
    """
    x, arm, reward = columns
    n_rows = len(np.asarray(arm))
    if not target.needs_audit or target.model is None or not n_rows:
        return
    # Repeated to a round length, so that logs of similar lengths share compiled code.
    length = max(FEWEST_ROWS, 1 << (max(n_rows, at_least) - 1).bit_length())
    repeat = np.arange(length) % n_rows
    rows: list[Numbers] = [
        np.asarray(x, precision())[repeat],
        np.asarray(arm, np.int32)[repeat],
        np.asarray(reward, precision())[repeat],
    ]
    thetas = np.reshape(fitted, (-1, target.size))
    points = _points(target, thetas)
    error, our_results, their_results = _evaluate(target, _numpyros(target, rows), points, rows)
    if error.get():
        raise ValueError(
            f"the model indexes past the end of an array, given {target.n_arms} arms and "
            f"{target.n_features} features; was it written for fewer?"
        )
    ours = _Ours(**our_results)
    theirs = _NumPyros(**their_results)
    if target.density.outline.by_chances:
        # There it is NumPyro that has lost its digits.
        rounded = (theirs.rows < ROUNDED_LOG_CHANCE) & (ours.rows < ROUNDED_LOG_CHANCE + 1)
        theirs = theirs._replace(rows=np.where(rounded, ours.rows, theirs.rows))
        if len(thetas):
            _require_unsaturated(target, thetas[-1].astype(precision()), rows)
    if real:
        _require_rewards_in_support(ours, theirs, n_rows)
    _require_agreement(ours, theirs)
    _require_fast_path_agrees(ours)
    _require_finite_values(ours, n_rows)


def _require_unsaturated(target: Target, typical: Floats, rows: list[Numbers]) -> None:
    stuck = _is_saturated(target, typical, rows)
    if stuck.any():
        raise SaturationError(
            f"the chance of the reward at row {stuck.argmax()} rounds to 0, so the fit would "
            "ignore that row; give the reward's distribution logits= in place of probs="
        )


def _require_finite_values(ours: _Ours, n_rows: int) -> None:
    values = ours.value[:, :n_rows]
    if np.isfinite(ours.rows).any() and not np.isfinite(values).any():
        raise ValueError(
            f"the model values its arms at {values[0, :3].tolist()}, which cannot rank them; if "
            "the reward may have no mean, add numpyro.deterministic('value', ...) with its location"
        )


def _points(target: Target, fitted: Floats) -> Floats:
    """Fitted values spread over those given, then a fixed point and some from the prior."""
    fitted = fitted[np.isfinite(fitted).all(-1)]
    fitted = fitted[np.linspace(0, len(fitted) - 1, min(len(fitted), N_POINTS // 2)).astype(int)]
    starts = target.structure.starts
    if starts is None:
        starts = np.random.RandomState(0).normal(size=(N_POINTS, target.size))
    others = np.clip(np.asarray(starts)[:N_POINTS], -5, 5)
    return np.vstack([fitted, target.density.probe.theta, others])[:N_POINTS].astype(precision())


def _numpyros(target: Target, rows: list[Numbers]) -> Program:
    """NumPyro's log density of each site, and the arms' values, on all the rows at once."""
    model = target.model
    outline = target.density.outline

    def evaluate(
        latents: dict[str, Array], x: Array, arm: Array, reward: Array
    ) -> dict[str, Array | int]:
        def as_categories(site: sites.Message) -> Array | None:
            is_category = site["type"] == "sample" and sites.counts_categories(site["fn"])
            return jnp.asarray(site["value"], int) if is_category and site["is_observed"] else None

        observed = handlers.substitute(sites.positional(model), substitute_fn=as_categories)
        log_probs, trace = compute_log_probs(
            observed, (x, arm, reward), {}, latents, sum_log_prob=False
        )
        of_rows = {name for _, name in target.density.terms(of_rows=True)}
        return {
            "rows": jnp.broadcast_to(log_probs.pop("reward"), arm.shape),
            "terms": sum((log_probs.pop(name).sum() for name in sorted(of_rows)), jnp.zeros(())),
            "prior": sum(part.sum() for part in log_probs.values()),
            "value": jnp.broadcast_to(sites.value(trace), arm.shape),
        }

    free = outline.split(target.density.probe.theta)
    with explained(f"the model, given {len(rows[1]):,} rows,"):
        with sites.as_numpyro_expects():
            jax.eval_shape(lambda at, data: sites.run_at(model, at, data)[1], free, rows)
        with sites.as_numpyro_expects(validation=True):
            return traced(evaluate, target.density.entry("sites").results, *rows)


@run_now
def _evaluate(
    target: Target, numpyros: Program, points: Array, rows: list[Array]
) -> tuple[checkify.Error, dict[str, Array], dict[str, Array]]:
    """Any index out of bounds, and the fields of `_Ours` and of `_NumPyros`."""
    density = target.density
    structure = target.structure
    x, arm, reward = rows
    chunk = target.rows_from(x, arm, reward, jnp.int32(len(arm)))

    def both(theta: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        def each_row(path: EntryPath) -> Array:
            return density.each_row(path, theta, *rows)

        extra = sum((each_row(term) for term in density.terms(of_rows=True)), 0 * reward)
        ours = {
            "rows": each_row("reward"),
            "fast": structure.log_likelihood(theta, chunk) - extra,
            "terms": extra,
            "prior": density.log_prior(theta) - density.read("log_jacobian", theta),
            "value": each_row("value"),
        }
        return ours, numpyros(target.constrain(theta), *rows)

    # Constrained outside the check, since NumPyro's transforms index out of bounds on purpose.
    checked = checkify.checkify(
        lambda *arguments: numpyros["rows"](*arguments), errors=checkify.index_checks
    )
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        error, _ = checked(target.constrain(points[0]), *rows)
    ours, theirs = lax.map(both, points)
    return error, ours, theirs


@run_now
def _is_saturated(target: Target, theta: Array, rows: list[Array]) -> Array:
    direction = jnp.asarray(target.density.probe.theta)
    by_row, slope = jax.jvp(lambda at: target.log_likelihood(at, *rows), (theta,), (direction,))
    return (by_row < SATURATED_LOG_CHANCE) & ~(jnp.abs(slope) > 0) & (by_row > -jnp.inf)


def _differ(ours: Floats, theirs: Floats, size: Floats | float = 0) -> Mask:
    """Beyond rounding, which grows with `size`. Two values that are not finite agree."""
    with np.errstate(invalid="ignore", over="ignore"):
        near = np.abs(ours - theirs) <= 1e-3 * (1 + np.abs(theirs)) + 1e-5 * size
    return ~near & (np.isfinite(ours) | np.isfinite(theirs))


def _is_outside_support(ours: _Ours, theirs: _NumPyros) -> Mask:
    """Only NumPyro validates, so only it gives such a reward no chance."""
    return np.isfinite(ours.rows) & (theirs.rows == -np.inf)


def _require_rewards_in_support(ours: _Ours, theirs: _NumPyros, n_real: int) -> None:
    rows = theirs.rows
    impossible = ~np.isfinite(rows[:, :n_real]).any(0)
    if impossible.any() and not _differ(ours.rows, rows)[np.isfinite(rows)].any():
        raise ValueError(
            f"the model's likelihood is {rows[0, impossible.argmax()]} at row "
            f"{impossible.argmax()} for every parameter value tried; check that the row's x and "
            "reward are ones that the model allows, and that no bound on the reward is learned"
        )
    outside = _is_outside_support(ours, theirs)
    if outside.any():
        raise ValueError(
            f"the reward at row {outside.any(0).argmax() % n_real} lies outside the support for "
            "some parameter values. A learned bound, as in Uniform(0, top), puts a cliff in the "
            "posterior that no gradient sees; give the bound a prior that keeps it beyond every "
            "reward, or use a reward distribution with a fixed support"
        )


def _require_agreement(ours: _Ours, theirs: _NumPyros) -> None:
    rewards_differ = _differ(ours.rows, theirs.rows) & ~_is_outside_support(ours, theirs)
    size = np.abs(np.nan_to_num(ours.terms, posinf=0, neginf=0)).sum(-1)
    if rewards_differ.any() or _differ(ours.terms.sum(-1, np.float64), theirs.terms, size).any():
        raise ValueError(f"the model's likelihood for one row {OTHER_ROWS}")
    if _differ(ours.prior, theirs.prior).any():
        raise ValueError(f"the model's prior {OTHER_ROWS}")
    if _differ(ours.value, theirs.value).any():
        raise ValueError(f"the model's value for one row {OTHER_ROWS}")


def _require_fast_path_agrees(ours: _Ours) -> None:
    # A fast path may drop a constant from each row, so its changes are compared.
    with np.errstate(invalid="ignore"):
        fast = ours.fast - ours.fast[:1]
        plain = ours.rows - ours.rows[:1]
    size = 100 * (np.abs(ours.rows) + np.abs(ours.rows[:1]) + np.abs(ours.terms))
    if (_differ(fast, plain, size) & np.isfinite(plain)).any():
        raise ValueError(
            "the model's linear form does not match its likelihood on these rows; rescale x, or "
            "compute in float64"
        )
