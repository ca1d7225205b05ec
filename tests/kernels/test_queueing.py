"""Lanes that queue for slots end as they would alone."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from pp_bandits.kernels.queueing import FEWEST_SLOTS, queued_while_loop

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


def count_up(start, limit, stride, note=lambda: None):
    def step(stride, state):
        note()
        return {"value": state["value"] + stride, "steps": state["steps"] + 1}

    goes_on = Partial(lambda limit, state: state["value"] < limit, limit)
    return queued_while_loop(goes_on, Partial(step, stride), {"value": start, "steps": 0})


def test_each_lane_of_nested_maps_takes_its_own_steps():
    limits = np.random.default_rng(0).integers(-5, 20, size=FEWEST_SLOTS)
    strides = np.array([1, 2, 5])
    over_strides = jax.vmap(count_up, (None, None, 0))
    end = jax.jit(jax.vmap(over_strides, (None, 0, None)))(0, limits, strides)
    steps = np.ceil(limits.clip(0)[:, None] / strides[None])
    assert (end["steps"] == steps).all()
    assert (end["value"] == steps * strides[None]).all()
    assert count_up(0, 7, 2) == {"value": 8, "steps": 4}


def test_only_the_lanes_with_work_take_a_slot():
    turns = []
    limits = np.zeros(10 * FEWEST_SLOTS, int)
    limits[::5] = 1

    def run(limit):
        return count_up(0, limit, 1, note=lambda: jax.debug.callback(lambda: turns.append(1)))

    assert (jax.vmap(run)(limits)["steps"] == limits).all()
    jax.effects_barrier()
    assert len(turns) == 2
