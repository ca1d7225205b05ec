"""Integrate learned scales out on a grid, as INLA does (Rue, Martino and Chopin 2009).

At each node the other parameters get a variational Gaussian, whose free energy is the node's
evidence. Laplace's Gaussian there would leave ten times the error.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.trees import changed, pytree
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.grid import CELLS_A_STEP, DEEPEST, NODES, Grid
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.inference.base import Inference
from pp_bandits.inference.block import Block, Purpose
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.schedule import has_grown
from pp_bandits.inference.variational import variational
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.lockstep import largest_of_any_run
from pp_bandits.kernels.random import fork
from pp_bandits.model.density import Density, ProbeData
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, normalised
from pp_bandits.model.structure import Structure
from pp_bandits.model.target import Target

MOST_GRIDS = 10
"""How many grids a refit may try."""
MOST_NUMBERS = 20_000_000
"""In all the nodes' covariances together."""
NEGLIGIBLE = 8.0
"""A node whose log evidence is this far below the best need not converge."""


@pytree("density", "values")
@dataclass(frozen=True, eq=False)
class Conditional:
    """A density with the entries `held` fixed; as much of one as a generic `Structure` reads."""

    density: Density
    values: Array | None
    held: tuple[int, ...]

    @property
    def free(self) -> NDArray[np.int_]:
        return np.setdiff1d(np.arange(self.density.outline.size), self.held)

    def whole(self, rest: Array) -> Array:
        assert self.values is not None
        return jnp.concatenate([rest, self.values])[np.argsort([*self.free, *self.held])]

    def log_prior(self, rest: Array) -> Array:
        return self.density.log_prior(self.whole(rest))

    def log_likelihood(self, rest: Array, *rows: Array) -> Array:
        return self.density.log_likelihood(self.whole(rest), *rows)

    def row_likelihood(self, rest: Array, *row: Array) -> Array:
        return self.density.row_likelihood(self.whole(rest), *row)

    @property
    def probe(self) -> ProbeData:
        whole = self.density.probe
        return whole._replace(theta=whole.theta[self.free])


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
    """Of the grid's cells."""
    cumulative: Array
    up_to_date: Array
    """Whether the last refit succeeded, so that new rows may be folded in."""
    rows_at_full_fit: Array
    failed_fits: Array

    @classmethod
    def of(
        cls, mixture: Mixture, *, up_to_date: Array, rows_at_full_fit: Array, failed_fits: Array
    ) -> "NestedState":
        log_masses = mixture.grid.log_masses(mixture.log_evidence)
        return cls(
            mixture=mixture,
            log_masses=log_masses,
            cumulative=jnp.exp(log_masses).cumsum(),
            up_to_date=up_to_date,
            rows_at_full_fit=rows_at_full_fit,
            failed_fits=failed_fits,
        )

    def health(self) -> dict[str, Array]:
        return {"failed_fits": self.failed_fits}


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
        prior = target.structure.start(key)
        view = _view(target)
        held = np.array(view.held)
        reach = 3 * jnp.minimum(prior.sd[held], 2)
        grid = Grid(low=prior.centre[held] - reach, high=prior.centre[held] + reach)
        of_the_rest = Gaussian(prior.centre[view.free][None], jnp.diag(prior.sd[view.free])[None])
        mixture = Mixture(
            grid=grid,
            gaussians=jax.vmap(lambda _: of_the_rest)(grid.nodes),
            log_evidence=jnp.zeros(len(grid.nodes)),
        )
        return NestedState.of(
            mixture,
            up_to_date=jnp.array(False),
            rows_at_full_fit=jnp.zeros((), jnp.int32),
            failed_fits=jnp.zeros((), jnp.int32),
        )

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
        mixture = self.state.mixture
        cumulative = self.state.cumulative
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


class _Attempt(NamedTuple):
    optimum: Optimum
    is_cold: Array
    is_wanted: Array


def _fit_node(block: Block) -> Optimum:
    """The variational Gaussian, from the node's last one; and if that fails, from the mode."""
    if block.purpose is Purpose.EXACT:  # Such a fit always starts from the mode.
        return variational(block)

    def try_fit(last: _Attempt) -> _Attempt:
        new = variational(replace(block, is_cold=last.is_cold))
        optimum = where(last.optimum.converged, last.optimum, new)
        is_wanted = largest_of_any_run(~optimum.converged) & ~last.is_cold
        return _Attempt(optimum, is_cold=jnp.array(True), is_wanted=is_wanted)

    first = _Attempt(
        Optimum.unknown(block.start), is_cold=jnp.array(False), is_wanted=jnp.array(True)
    )
    return lax.while_loop(lambda attempt: attempt.is_wanted, try_fit, first).optimum


def _fit_nodes(
    view: Conditional,
    start: Mixture,
    rows: Rows,
    first: Array | None,
    is_fold: Array,
    max_steps: int,
) -> tuple[Mixture, Array]:
    """Each node's Gaussian and evidence, and whether all the nodes that matter converged."""

    def at_node(node: tuple[Array, Gaussian]) -> Optimum:
        scales, gaussian = node
        density = cast(Density, changed(view, values=scales))
        block = Block(
            whole=Structure(density, prior=gaussian, starts=None),
            rows=rows,
            start=gaussian,
            purpose=Purpose.EXACT,
            max_steps=max_steps,
            rows_at_once=LARGEST_CHUNK,  # A GPU holds them for every node.
        )
        if first is not None:
            first_row = jnp.where(is_fold, first, 0)
            block = replace(block, purpose=Purpose.LOOP, first_row=first_row, is_fold=is_fold)
        return _fit_node(block)

    optima = random.each(at_node, (start.grid.nodes, start.gaussians))
    log_evidence = -optima.energy
    if first is not None:
        # A fold's free energy is that of the new rows, under a prior that is not normalised.
        earlier = start.log_evidence - jax.vmap(Gaussian.log_determinant)(start.gaussians)
        log_evidence += jnp.where(is_fold, earlier, 0)
    log_evidence = jnp.where(jnp.isfinite(log_evidence), log_evidence, -jnp.inf)
    log_evidence -= log_evidence.max()
    converged = (optima.converged | (log_evidence < -NEGLIGIBLE)).all()
    log_evidence = jnp.where(jnp.isfinite(log_evidence), log_evidence, -DEEPEST)
    return Mixture(start.grid, optima.gaussian, log_evidence), converged


class _Search(NamedTuple):
    start: Mixture
    fitted: Mixture
    is_fold: Array
    is_good: Array
    grids: Array


@kernel("max_steps")
def _advance(
    view: Conditional, state: NestedState, rows: Rows, first: Array | None, max_steps: int
) -> NestedState:
    """Fit the nodes, and move the grid until it holds their mass.

    `state` stands for the rows before `first`. Without that, all are fitted, and finely.
    """

    def try_grid(search: _Search) -> _Search:
        fitted, converged = _fit_nodes(view, search.start, rows, first, search.is_fold, max_steps)
        grid, holds = fitted.grid.refitted(fitted.grid.log_masses(fitted.log_evidence))
        gaussians = jax.vmap(lambda node: fitted.given(fitted.grid.position(node)))(grid.nodes)
        return _Search(
            start=where(holds, fitted, Mixture(grid, gaussians, fitted.log_evidence)),
            fitted=fitted,
            is_fold=jnp.array(False),
            is_good=holds & converged,
            grids=search.grids + 1,
        )

    def is_unfinished(search: _Search) -> Array:
        return ~search.is_good & (search.grids < MOST_GRIDS)

    is_due = jnp.array(first is None) | has_grown(rows.count, state.rows_at_full_fit)
    start = _Search(
        start=state.mixture,
        fitted=state.mixture,
        is_fold=~is_due & state.up_to_date,
        is_good=jnp.array(False),
        grids=jnp.int32(0),
    )
    end = lax.while_loop(is_unfinished, try_grid, start)
    return NestedState.of(
        where(end.is_good, end.fitted, state.mixture),
        up_to_date=end.is_good,
        rows_at_full_fit=jnp.where(is_due, rows.count, state.rows_at_full_fit),
        failed_fits=state.failed_fits + (~end.is_good).astype(jnp.int32),
    )


def _view(target: Target) -> Conditional:
    return Conditional(target.density, None, scale_entries(target))
