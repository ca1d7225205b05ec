"""Simulated warfarin patients. Nothing here is dosing advice."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from pp_bandits.core.contracts import Environment, State
from pp_bandits.core.records import Round
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random

LEVELS = ("low", "medium", "high")
LOW_BELOW_MG = 21
HIGH_ABOVE_MG = 49
NOISE_MG = 7


class Dose(Environment):
    """Simulated warfarin patients, each of whom needs a low, a medium or a high weekly dose.

    The three doses are the arms, and the reward is 1 for the right one and otherwise 0. The context
    is `[6]`: an intercept, age, weight, VKORC1, CYP2C9 and amiodarone. It is a research example,
    not dosing advice.

    The right dose follows this weekly amount in mg, whose covariates are shown centred, with age
    and weight also scaled:

        55 - 2.2 age + 0.4 (weight - 75) - 10 VKORC1 - 9 CYP2C9 - 9 amiodarone + Normal(0, 7)

    Age is uniform on 2 to 9 decades, and weight is Normal(75, 15). A patient has 0, 1 or 2 VKORC1
    variants with probability 0.35, 0.45 and 0.2, a CYP2C9 variant with 0.2, and amiodarone with
    0.08.
    """

    n_arms = 3
    n_features = 6
    arm_names = LEVELS
    feature_names = ("intercept", "age", "weight", "VKORC1", "CYP2C9", "amiodarone")

    def step(self, state: State, t: Array, key: Array) -> tuple[State, Round]:
        return state, _patient(key)


@kernel()
def _patient(key: Array) -> Round:
    u = random.uniforms(key, 6)
    decades = 2 + jnp.floor(8 * u[0])
    weight_z = random.to_normal(u[1])
    vkorc1 = (u[2] > 0.35).astype(float) + (u[2] > 0.80).astype(float)
    cyp2c9 = (u[3] < 0.2).astype(float)
    amiodarone = (u[4] < 0.08).astype(float)
    mg = 55 - 2.2 * decades + 0.4 * 15 * weight_z - 10 * vkorc1 - 9 * cyp2c9 - 9 * amiodarone
    # In a loop, or XLA would work these out again for each use.
    edges = jnp.array([LOW_BELOW_MG, HIGH_ABOVE_MG], float)
    low, not_high = random.each(ndtr, (edges - mg) / NOISE_MG)
    level = (u[5] > low).astype(jnp.int32) + (u[5] > not_high).astype(jnp.int32)
    x = [1.0, (decades - 5.5) / 2.3, weight_z, vkorc1 - 0.85, cyp2c9 - 0.2, amiodarone - 0.08]
    rewards = (jnp.arange(3, dtype=jnp.int32) == level).astype(float)
    means = jnp.stack([low, not_high - low, 1 - not_high])
    return Round(x=jnp.array(x), rewards=rewards, means=means)
