"""Gather batches into one xarray Dataset."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.settings import describe, provenance
from pp_bandits.execute.resume import Batch
from pp_bandits.run.loop import Loop

_AXES = {
    "policy": ("policy", "seed", "step"),
    "round": ("seed", "step", "feature"),
    "health": ("policy", "seed"),
}


class Results:
    def __init__(self, loops: dict[str, Loop], seeds: NDArray[np.uint32]) -> None:
        self.loops, self.seeds = loops, seeds
        self.arrays: dict[str, dict[str, Any]] = {group: {} for group in _AXES}

    def add(self, policy: int, start: int, batch: Batch) -> None:
        for group, arrays in self.arrays.items():
            lead = () if group == "round" else (len(self.loops),)
            for name, values in batch[group].items():
                if name not in arrays:
                    arrays[name] = np.zeros(
                        (*lead, len(self.seeds), *values.shape[1:]), values.dtype
                    )
                whole = arrays[name] if group == "round" else arrays[name][policy]
                whole[start : start + len(values)] = values

    def dataset(self) -> xr.Dataset:
        loop = next(iter(self.loops.values()))
        env, steps, every = loop.env, loop.steps, loop.record_every
        variables = {}
        for group, arrays in self.arrays.items():
            for name, values in arrays.items():
                if name in variables:
                    raise ValueError(f"runs already record {name!r}; give that entry another name")
                variables[name] = (_AXES[group][: values.ndim], values)
        coords = {
            "policy": list(self.loops),
            "seed": self.seeds.astype(np.int64),
            "step": np.append(np.arange(every, steps, every), steps),
            "feature": np.array(validate.names("", env.feature_names, env.n_features, "x"), str),
            "arm_name": validate.names("", env.arm_names, env.n_arms, ""),
            "path": ("policy", [each.policy.path(each.problem) for each in self.loops.values()]),
            "settings": ("policy", [describe(each.policy) for each in self.loops.values()]),
        }
        attrs = {"environment": describe(env), "steps": steps, "record_every": every}
        return xr.Dataset(variables, coords, attrs | provenance())
