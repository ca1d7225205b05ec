from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_mean, thompson
from hypothesis import given, settings
from hypothesis import strategies as st

import pp_bandits as pb
from pp_bandits.decide.baselines import Tally
from pp_bandits.kernels.sums import Sum

RULES = [pb.rules.Thompson(), pb.rules.Greedy(), pb.rules.EpsilonGreedy(), pb.rules.UCB()]


def arms_chosen(agent, x, n=4000):
    return agent.choose(np.tile(x, (n, 1))).arm


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize(
    "model", [pb.models.BetaBernoulli(2), pb.models.Logistic(2, 1)], ids=["beta", "logistic"]
)
def test_two_untried_arms_are_each_chosen_half_the_time(model, rule):
    inference = pb.Laplace() if hasattr(model, "n_features") else pb.Conjugate()
    agent = pb.Agent(
        pb.Bayes(model, inference, rule), n_arms=2, n_features=1, propensity_draws=1, seed=0
    )
    assert_mean(arms_chosen(agent, [1.0]), 0.5)


def test_beta_draws_that_round_to_one_are_still_compared():
    agent = pb.Agent(
        thompson(pb.models.BetaBernoulli(2, beta=0.001), pb.Conjugate(), 1),
        n_arms=2,
        propensity_draws=1,
    )
    assert_mean(arms_chosen(agent, []), 0.5)


def test_thompsons_propensity_is_five_sixths():
    agent = pb.Agent(thompson(pb.models.BetaBernoulli(2), pb.Conjugate(), 1), n_arms=2, seed=0)
    agent.update(None, [0, 1], [1, 0])
    choice = agent.choose(np.zeros((2000, 0)))
    assert_mean(choice.arm == 0, 5 / 6)
    assert_mean(choice.probs[:, 0], 5 / 6)
    assert np.array_equal(choice.prob, choice.probs[np.arange(2000), choice.arm])
    assert_mean((choice.arm == 1) / choice.prob, 1)


def test_the_ucb_score():
    tally = Tally(jnp.int32(99), jnp.array([4]), Sum(jnp.array([2.0]), jnp.zeros(1)))
    assert pb.policies.UCB1()._scores(tally)[0] == pytest.approx(1.2587, abs=1e-4)


@settings(max_examples=8)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.0, 1.0]))
def test_sample_mean_policies_agree_step_by_step_with_a_plain_loop(seed, c):
    policy = pb.policies.UCB1(c=c) if c else pb.policies.Greedy()
    run = pb.simulate(ARMS, {"p": policy}, steps=150, seeds=[seed]).squeeze(["policy", "seed"])
    wins, pulls = np.zeros(3), np.zeros(3)
    for t, (arm, reward) in enumerate(zip(run["arm"].values, run["reward"].values, strict=True)):
        assert arm == (
            t if t < 3 else (wins / pulls + c * np.sqrt(np.log(t + 1) / (2 * pulls))).argmax()
        )
        wins[arm], pulls[arm] = wins[arm] + reward, pulls[arm] + 1
    assert np.allclose(run["regret"], np.cumsum(0.6 - ARMS.means[run["arm"]]), atol=1e-4)


ARMS = pb.envs.Bernoulli([0.3, 0.6, 0.5])


def test_random_ties_are_an_option():
    policies = {"first": pb.policies.Greedy(), "random": pb.policies.Greedy(random_ties=True)}
    arms = pb.simulate(pb.envs.Bernoulli([0, 0]), policies, steps=3, seeds=1000)["arm"].values
    assert (arms[:, :, :2] == [0, 1]).all() and (arms[0, :, 2] == 0).all()
    assert_mean(arms[1, :, 2], 0.5)


def test_bayesian_ucb_adds_the_posterior_sd_on_the_logit_scale():
    class Spy(pb.Rule):
        def choose(self, belief, key):
            return pb.Choice(arm=0, probs=belief.mean + belief.sd)

    agent = pb.Agent(
        pb.Bayes(pb.models.Logistic(2, 1), pb.Laplace(exact=True), Spy(), refit_every=20),
        n_arms=2,
        n_features=1,
    )
    agent.update(np.ones((20, 1)), [0] * 20, [0] * 20)
    assert agent.choose([2.0]).probs == pytest.approx([2 * (-2.1280 + 0.5871), 2], abs=1e-3)


def test_counts_go_on_past_float32():
    policy = thompson(pb.models.BetaBernoulli(1), pb.Conjugate())
    state = policy.init(pb.Problem(n_arms=1, n_features=0, capacity=1), jax.random.key(0))
    tally = state.posterior.tally._replace(wins=jnp.array([2**24], "int32"))
    state = replace(state, posterior=state.posterior._replace(tally=tally))
    row = pb.Observation(x=jnp.zeros(0), arm=jnp.int32(0), reward=jnp.ones(()), prob=jnp.ones(()))
    assert policy.update(state, row).posterior.tally.wins[0] == 2**24 + 1
