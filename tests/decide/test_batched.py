"""A wrapper with a state of its own: by itself, inside a trial and round one."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_mean, counts

import pp_bandits as pb

Batched = pb.policies.Batched
ENV = pb.envs.Bernoulli([0.3, 0.5, 0.6])


def test_batches_are_the_plain_loops():
    steps, size = 95, 10
    runs = pb.simulate(ENV, {"p": Batched(pb.policies.UCB1(), size)}, steps=steps, seeds=3)
    for arms, rewards in zip(runs["arm"].values[0], runs["reward"].values[0], strict=True):
        assert (arms[:size] == np.arange(size) % 3).all()
        for t in range(size, steps):
            known = t // size * size
            pulls = np.bincount(arms[:known], minlength=3)
            means = np.bincount(arms[:known], rewards[:known], 3) / pulls
            bounds = means + np.sqrt(np.log(known + 1) / 2 / pulls)
            assert bounds[arms[t]] > bounds.max() - 1e-6


def test_a_batched_posterior_is_one_that_is_refitted_so_seldom():
    policies = {"batched": Batched(counts(3), 20), "seldom": counts(3, refit_every=20)}
    runs = pb.simulate(ENV, policies, steps=100, seeds=8, delay=3)
    assert (runs["arm"][0] == runs["arm"][1]).all()

    agent = pb.Agent(policies["batched"], n_arms=3, seed=0)
    agent.update(None, [0] * 19, [0] * 19)
    assert agent.choose().probs[0] > 0.25
    agent.update(None, 0, 0)
    assert agent.choose().probs[0] < 0.02 and "p" in agent.posterior()["posterior"]


def test_inside_and_round_a_trial():
    def trial(policy):
        return pb.Trial(policy, looks=[50, 100, 150], control=0, superiority=0.95)

    plain = counts(3, pb.rules.Proportional())
    policies = {
        "plain": trial(plain),
        "inside": trial(Batched(plain, 20)),
        "round": Batched(trial(plain), 40),
    }
    runs = pb.simulate(ENV, policies, steps=160, seeds=512)
    closed_at = runs["succeeded_at"] + runs["dropped_at"]
    assert set(np.unique(closed_at.sel(policy="inside"))) == {0, 50, 100, 150}
    assert set(np.unique(closed_at.sel(policy="round"))) == {0, 80, 120, 160}
    usual = runs["size"].sel(policy="plain")
    assert_mean(
        runs["size"].sel(policy="inside"), usual.mean().item(), usual.std().item() / 512**0.5
    )


class Counting(pb.policies.Wrapper):
    def init_own(self, problem, key):
        return jnp.zeros(())

    def update(self, state, observation):
        return replace(super().update(state, observation), own=state.own + observation.reward)

    def quantities(self, state):
        return {"so_far": state.own}


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_users_wrapper_keeps_its_state_and_changes_nothing_else(is_inside):
    def trial(policy):
        return pb.Trial(policy, looks=[20, 40], superiority=1, inferiority=0)

    mine = trial(Counting(counts(3))) if is_inside else Counting(trial(counts(3)))
    runs = pb.simulate(ENV, {"mine": mine, "plain": trial(counts(3))}, steps=40, seeds=4)
    assert (runs["arm"][0] == runs["arm"][1]).all()
    assert (runs["so_far"].values[0, :, 1:] == runs["total_reward"].values[0, :, :-1]).all()
