"""From a NumPyro function to a Target, which follows any edit to it."""

import functools
from collections.abc import Hashable
from dataclasses import replace

from pp_bandits.core.contracts import Model
from pp_bandits.core.runtime import precision
from pp_bandits.core.trees import identity
from pp_bandits.internals.programs import once_afresh, one_tracer
from pp_bandits.model.audit import audit
from pp_bandits.model.density import Density, density_of, forward_of
from pp_bandits.model.hierarchy import learned_scales
from pp_bandits.model.proof import find_structure
from pp_bandits.model.request import as_fitted
from pp_bandits.model.sites import positional, require_sizes
from pp_bandits.model.target import Target


def target_for(model: Model, n_arms: int, n_features: int, *, to_fit: bool = False) -> Target:
    """The structure is found again whenever the program, or any number in it, has changed.

    A model that is read `to_fit` may ask for its prior to be taken from the rewards.
    """
    # The model is kept with its target, so that no other can come to have its id meanwhile.
    key = id(model), n_arms, n_features, to_fit, precision()
    return once_afresh(key, lambda: (_read(model, n_arms, n_features, to_fit), model))[0]


def _read(model: Model, n_arms: int, n_features: int, to_fit: bool) -> Target:
    call = positional(model)
    require_sizes(model, n_arms, n_features)
    # A subclass may compute anything, so it does not inherit this.
    needs_audit = vars(type(model)).get("needs_audit", True)
    model = as_fitted(call) if to_fit else call
    with one_tracer:
        density = density_of(model, n_arms, n_features)
        slot = _slot_for(identity(density), needs_audit)
        if not slot:
            slot.append(_new_target(model, density, needs_audit))
    return replace(slot[0], model=model)


def _new_target(model: Model, density: Density, needs_audit: bool) -> Target:
    forward = forward_of(model, density)
    structure = find_structure(model, density, forward)
    target = Target(
        structure=structure,
        forward=forward,
        scales=learned_scales(model, structure),
        needs_audit=needs_audit,
        model=model,
    )
    audit(target, density.probe.columns, real=False)  # A sound model may be NaN on these rows.
    return target


@functools.lru_cache(maxsize=96)
def _slot_for(*trace: Hashable) -> list[Target]:
    """Where the target of this trace is kept, until others crowd it out."""
    return []
