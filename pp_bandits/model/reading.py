"""From a NumPyro function to a Target, which follows any edit to it."""

from dataclasses import replace

from pp_bandits.core.contracts import Model
from pp_bandits.core.memo import contents, place_for
from pp_bandits.core.runtime import precision
from pp_bandits.internals.programs import one_tracer
from pp_bandits.model.audit import audit
from pp_bandits.model.builtin import in_standard_units
from pp_bandits.model.density import density_of, is_unedited
from pp_bandits.model.hierarchy import learned_scales
from pp_bandits.model.proof import find_structure
from pp_bandits.model.target import Target


def target_for(model: Model, n_arms: int, n_features: int) -> Target:
    """The structure is found again whenever the program, or any number in it, has changed."""
    known = contents(model)
    place = place_for(known or id(model), n_arms, n_features, precision())
    with one_tracer:
        if not (place and (known or is_unedited(model, place[0].density))):
            density, forward = density_of(model, n_arms, n_features)
            structure = find_structure(model, density, forward)
            target = Target(structure, forward, learned_scales(model, structure), not known, model)
            audit(target, density.probe[1:], real=False)  # A sound model may be NaN on these rows.
            place[:] = [target]
        return place[0]


def target_to_fit(model: Model, n_arms: int, n_features: int, n_arm_features: int) -> Target:
    """As `target_for`, but in standard units if the model leaves its own to the rewards."""
    model, units = in_standard_units(model, n_features, n_arm_features)
    width = len(units.origin) if units else n_features
    return replace(target_for(model, n_arms, width), units=units)
