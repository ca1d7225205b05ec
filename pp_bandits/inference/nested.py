"""Integrate learned scales out on a grid, as INLA does (Rue, Martino and Chopin 2009).

At each node the other parameters get a variational Gaussian, whose free energy is the node's
evidence. Laplace's Gaussian there would leave ten times the error.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.trees import changed, pytree
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.grid import CELLS_A_STEP, DEEPEST, NODES, Grid
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.inference.base import Inference
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.schedule import has_grown
from pp_bandits.inference.variational import EXACTLY, IN_A_LOOP, fit_averages
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.random import fork
from pp_bandits.model.density import Density
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.structure import Structure
from pp_bandits.model.target import Target

MOST_GRIDS, MOST_NUMBERS = 10, 20_000_000
NEGLIGIBLE = 8.0


@pytree("density", "values")
@dataclass(frozen=True, eq=False)
class Conditional:
    """A density with the entries `held` fixed; as much of one as a generic `Structure` reads."""

    density: Density
    values: Any
    held: tuple[int, ...]

    @property
    def free(self) -> Any:
        return np.setdiff1d(np.arange(self.density.outline.size), self.held)

    def whole(self, rest: Array) -> Array:
        return jnp.concatenate([rest, self.values])[np.argsort([*self.free, *self.held])]

    def log_prior(self, rest: Array) -> Array:
        return self.density.log_prior(self.whole(rest))

    def log_likelihood(self, rest: Array, *rows: Array) -> Array:
        return self.density.log_likelihood(self.whole(rest), *rows)

    def row_likelihood(self, rest: Array, *row: Array) -> Array:
        return self.density.row_likelihood(self.whole(rest), *row)

    @property
    def probe(self) -> tuple[Any, ...]:
        theta, *rows = self.density.probe
        return theta[self.free], *rows


def scale_entries(target: Target) -> tuple[int, ...]:
    """Where the learned scales lie in `theta`."""
    names = {each.scale for each in target.scales}
    spans = (site.span for site in target.sites if site.name in names)
    return tuple(at for span in spans for at in range(span.start, span.stop))


class Mixture(NamedTuple):
    grid: Grid
    gaussians: Gaussian
    """Of the other parameters: one for each node, along a first axis."""
    log_evidence: Array

    def given(self, position: Array) -> Gaussian:
        return jax.tree.map(lambda each: self.grid.interpolate(each, position), self.gaussians)


class NestedState(NamedTuple):
    mixture: Mixture
    log_masses: Array
    cumulative: Array
    up_to_date: Array
    rows_at_full_fit: Array
    failed_fits: Array

    def health(self) -> dict[str, Array]:
        return {"failed_fits": self.failed_fits}


class _Search(NamedTuple):
    start: Mixture
    found: Mixture
    fold: Array
    good: Array
    turns: Array


def obstacle(target: Target) -> str | None:
    """Why the method cannot run on this model, if it cannot."""
    n_scales = len(scale_entries(target))
    if not 0 < n_scales < target.size:
        return "this model has no learned scale to integrate out; use EP() or Variational()"
    if n_scales not in NODES:
        return f"it integrates out {max(NODES)} scales, but this model has {n_scales}; use NUTS()"
    if NODES[n_scales] ** n_scales * target.size**2 > MOST_NUMBERS:
        return f"{target.size:,} parameters are too many to fit at every node; use NUTS()"
    return None


@dataclass(frozen=True, kw_only=True)
class NestedLaplace(Inference):
    """An INLA-like method for a hierarchy, centred or not, with up to three learned scales.

    The posterior is a mixture of Gaussians over a grid of the scales, which follows their mass.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    exact: bool = False
    max_steps: int = 60
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate.whole("max_steps", self.max_steps)

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"nested-{target.structure.name}"

    def init(self, target: Target, key: Array) -> NestedState:
        if reason := obstacle(target):
            raise ValueError(f"NestedLaplace cannot run: {reason}")
        start, view = target.structure.start(key), _view(target)
        held, free = np.array(view.held), view.free
        centre, reach = start.centre[held], 3 * jnp.minimum(start.sd[held], 2)
        grid = Grid(centre - reach, centre + reach)
        one = Gaussian(start.centre[free][None], jnp.diag(start.sd[free])[None])
        gaussians = jax.vmap(lambda _: one)(grid.nodes)
        mixture = Mixture(grid, gaussians, jnp.zeros(len(grid.nodes)))
        return NestedState(*_weighed(mixture), jnp.array(False), *[jnp.zeros((), jnp.int32)] * 2)

    def refit(self, target: Target, state: NestedState, rows: Rows, key: Array) -> NestedState:
        return _advance(_view(target), state, normalised(rows), None, self.max_steps)

    def extend(
        self, target: Target, state: NestedState, rows: Rows, first: Array, key: Array
    ) -> NestedState:
        since = None if self.exact or target.memory else jnp.asarray(first, jnp.int32)
        kept = target.remembered(normalised(rows))
        return _advance(_view(target), state, kept, since, self.max_steps)

    def draw(self, target: Target, state: NestedState, key: Array) -> Array:
        return _OverGrid(_view(target), state).draw(key)

    def log_prob(self, target: Target, state: NestedState, theta: Array) -> Array:
        """Return the mixture's log density, up to a constant.

        Args:
            target: The model.
            state: The posterior's state.
            theta: The unconstrained parameters, `[size]`.
        """
        return _OverGrid(_view(target), state).log_prob(theta)

    def posterior(self, target: Target, state: NestedState) -> Posterior:
        return _OverGrid(_view(target), state)


@dataclass
class _OverGrid(Posterior):
    view: Conditional
    state: NestedState

    def draw(self, key: Array) -> Array:
        mixture, cumulative = self.state.mixture, self.state.cumulative
        grid = mixture.grid
        levels = random.uniforms(fork(key, 0), 1 + len(grid.low))
        method = "compare_all" if len(grid.low) == 1 else "scan"
        cell = jnp.searchsorted(cumulative, levels[0] * cumulative[-1], method=method)
        corner = jnp.stack(jnp.unravel_index(cell, grid.cells)).astype(float)
        position = (corner + levels[1:]) / CELLS_A_STEP
        rest = mixture.given(position).draw(fork(key, 1))
        return changed(self.view, values=grid.at(position)).whole(rest)

    def log_prob(self, theta: Array) -> Array:  # type: ignore[override]
        grid = self.state.mixture.grid
        position = grid.position(theta[np.array(self.view.held)])
        cell = (position * CELLS_A_STEP).astype(jnp.int32).clip(0, grid.cells[0] - 1)
        log_mass = self.state.log_masses.reshape(grid.cells)[tuple(cell)]
        rest = self.state.mixture.given(position).log_density(theta[self.view.free])
        inside = (jnp.abs(2 * position / (grid.n - 1) - 1) < 1.001).all()
        return jnp.where(inside, log_mass + rest, -jnp.inf)


@kernel("max_steps")
def _advance(
    view: Conditional, state: NestedState, rows: Rows, first: Array | None, max_steps: int
) -> NestedState:
    """`state` stands for the rows before `first`. Without that, all are fitted, and finely."""
    is_due = jnp.array(first is None) | has_grown(rows.count, state.rows_at_full_fit)

    def fit(start: Mixture, fold: Array | None) -> tuple[Mixture, Array]:
        """Fit every node, and say whether all that matter converged."""
        first_row = 0 if fold is None or first is None else jnp.where(fold, first, 0)
        grade = EXACTLY if fold is None else IN_A_LOOP

        def at_node(node: tuple[Array, Gaussian]) -> Optimum:
            density: Any = changed(view, values=node[0])
            problem = Structure(density, node[1], None), rows, node[1], first_row, fold
            return fit_averages(*problem, grade=grade, max_steps=max_steps)

        found = random.each(at_node, (start.grid.nodes, start.gaussians))
        evidence = -found.energy
        if fold is not None:
            earlier = start.log_evidence - jax.vmap(Gaussian.log_determinant)(start.gaussians)
            evidence += jnp.where(fold, earlier, 0)
        evidence = jnp.where(jnp.isfinite(evidence), evidence, -jnp.inf)
        evidence -= evidence.max()
        converged = (found.converged | (evidence < -NEGLIGIBLE)).all()
        evidence = jnp.where(jnp.isfinite(evidence), evidence, -DEEPEST)
        return Mixture(start.grid, found.gaussian, evidence), converged

    def turn(search: _Search) -> _Search:
        found, converged = fit(search.start, None if first is None else search.fold)
        grid, holds = found.grid.refitted(found.grid.log_masses(found.log_evidence))
        gaussians = jax.vmap(lambda node: found.given(found.grid.position(node)))(grid.nodes)
        onward = where(holds, found, Mixture(grid, gaussians, found.log_evidence))
        return _Search(onward, found, jnp.array(False), holds & converged, search.turns + 1)

    fold, no = ~is_due & state.up_to_date, jnp.array(False)
    start = _Search(state.mixture, state.mixture, fold, no, jnp.int32(0))
    _, found, _, good, _ = lax.while_loop(lambda s: ~s.good & (s.turns < MOST_GRIDS), turn, start)
    return NestedState(
        *_weighed(where(good, found, state.mixture)),
        up_to_date=good,
        rows_at_full_fit=jnp.where(is_due, rows.count, state.rows_at_full_fit),
        failed_fits=state.failed_fits + (~good).astype(jnp.int32),
    )


def _view(target: Target) -> Conditional:
    return Conditional(target.density, None, scale_entries(target))


def _weighed(mixture: Mixture) -> tuple[Mixture, Array, Array]:
    log_masses = mixture.grid.log_masses(mixture.log_evidence)
    return mixture, log_masses, jnp.exp(log_masses).cumsum()
