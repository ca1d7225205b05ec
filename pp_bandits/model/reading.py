"""From a NumPyro function to a Target. A user's model is traced afresh each time."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

from pp_bandits.core.contracts import Model
from pp_bandits.core.settings import identity, is_data
from pp_bandits.model.audit import audit_made_up_rows
from pp_bandits.model.builtin import in_standard_units
from pp_bandits.model.density import density_of
from pp_bandits.model.hierarchy import learned_scales
from pp_bandits.model.proof import find_structure
from pp_bandits.model.target import Target

MOST_REMEMBERED = 32
_FOUND: OrderedDict[Any, Target] = OrderedDict()


def target_for(model: Model, n_arms: int, n_features: int) -> Target:
    """The structure is found again whenever the program, or any number in it, has changed."""
    density, forward = density_of(model, n_arms, n_features)
    key = identity((density, forward))
    if (target := _FOUND.pop(key, None)) is None:
        structure = find_structure(model, density, forward)
        scales = learned_scales(model, structure)
        target = Target(structure, forward, scales, not is_data(model), model)
        audit_made_up_rows(target)
    _FOUND[key] = target
    if len(_FOUND) > MOST_REMEMBERED:
        _FOUND.popitem(last=False)
    return replace(target, model=model)


def target_to_fit(
    model: Model | Target, n_arms: int, n_features: int, n_arm_features: int
) -> Target:
    """As `target_for`, but in standard units if the model leaves its own to the rewards."""
    if isinstance(model, Target):
        return model
    model, units = in_standard_units(model, n_arm_features)
    return replace(target_for(model, n_arms, n_features), units=units)
