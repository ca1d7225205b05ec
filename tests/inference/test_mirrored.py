"""Seeking the lowest mean is seeking the highest of the flipped outcome."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_mean, counts

import pp_bandits as pb

KEY = jax.random.key(0)
ARMS = np.arange(60) % 3
HARMS = 1.0 * (np.random.default_rng(0).random(60) < np.array([0.5, 0.3, 0.4])[ARMS])


@pytest.mark.parametrize(
    ("model", "method", "draws"),
    [
        (pb.models.BetaBernoulli(3), pb.Conjugate(), np.inf),
        (pb.models.Normal(3), pb.Conjugate(), np.inf),
        (pb.models.Hierarchical(3, 0), pb.Laplace(), 1024),
    ],
)
def test_a_mirrored_belief_is_that_of_the_flipped_outcome(model, method, draws):
    policy = pb.Bayes(model, method, pb.rules.Thompson())

    def read(rewards, lower_is_better):
        problem = pb.Problem(n_arms=3, n_features=0, capacity=60, lower_is_better=lower_is_better)
        rows = pb.Observation(x=jnp.zeros((60, 0)), arm=ARMS, reward=rewards, prob=rewards)
        state = policy.init(problem, KEY)
        state = jax.lax.scan(lambda now, row: (policy.update(now, row), None), state, rows)[0]
        belief = policy.belief(policy.refit(state, KEY), pb.Context(x=jnp.zeros(0)), KEY)
        chances = (
            belief.p_best,
            jnp.exp(belief.log_p_best),
            belief.p_ahead(0.05),
            belief.p_within(0.2),
        )
        return *chances, jnp.diff(belief.rewards), belief.quantile(0.9) - belief.mean, belief.sd

    read = jax.jit(read, static_argnums=1)
    for lower, flipped in zip(read(HARMS, True), read(1 - HARMS, False), strict=True):
        assert np.allclose(lower, flipped, atol=0.002 + 4 * np.sqrt(2 * 0.25 / draws))


def test_the_allocation_the_winner_and_every_report_follow():
    def runs(means, **direction):
        trial = pb.Trial(counts(3), looks=[100, 200, 300], control=0, **direction)
        policies = {"t": trial, "any": pb.policies.Uniform(), "oracle": pb.policies.Oracle()}
        return pb.simulate(
            pb.envs.Bernoulli(means), policies, steps=300, seeds=512, recommend=[300]
        )

    lower, flipped = runs([0.5, 0.3, 0.5], lower_is_better=True), runs([0.5, 0.7, 0.5])
    assert (lower["best_arm"] == 1).all() and not lower["regret"].sel(policy="oracle").any()
    for policy in ("t", "any"):
        ours, theirs = (each.sel(policy=policy).isel(step=-1) for each in (lower, flipped))
        for name in ("regret", "best_pulls", "size", "right_winner", "correct_selection"):
            assert_mean(
                ours[name], theirs[name].mean().item(), theirs[name].std().item() / 512**0.5
            )
    ours, theirs = lower.sel(policy="t"), flipped.sel(policy="t")
    assert_mean(ours["estimate"], 1 - theirs["estimate"].mean().item(), 0.1 / 512**0.5)
    assert ours["false_success"].mean() < 0.1 < 0.5 < ours["succeeded"][:, 1].mean()


def test_an_agents_fit_names_the_lowest_arm():
    agent = pb.Agent(pb.Trial(counts(3), looks=[100], lower_is_better=True), n_arms=3)
    agent.update(None, ARMS, 1.0 * (ARMS != 2))
    assert agent.posterior()["decisions"]["p_best"][-1, 0, 2] > 0.99
