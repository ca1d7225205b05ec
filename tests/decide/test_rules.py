"""Rules and thresholds do what their names say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_mean, counts, states_along, thompson
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import pp_bandits as pb
from pp_bandits.cli.bernoulli import MEANS
from pp_bandits.kernels import best


def test_a_stricter_superiority_lowers_the_type_one_error():
    def study(superiority):
        rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.2)
        trial = pb.Trial(counts(2, rule), looks=range(100, 1001, 100), superiority=superiority)
        return pb.envs.Bernoulli([0.3, 0.3]), {"t": trial}

    runs = pb.sweep(
        study, {"superiority": [0.99, 0.9999]}, steps=1000, seeds=4000, record_every=1000
    )
    loose, strict = (runs["winner"] >= 0).mean(["policy", "seed"]).values
    assert loose > 0.05 and strict < 0.01


def top_two(log_p):
    """Russo's definition, by the plain double sum."""
    p, n = np.exp(log_p), len(log_p)
    second = [special.softmax(np.where(np.arange(n) == j, -np.inf, log_p)) for j in range(n)]
    return (p + p @ second) / 2


def log_p_best(alpha, beta):
    grid = np.linspace(-20, 20, 400_001)
    log_f = np.outer(alpha, special.log_expit(grid)) + np.outer(beta, special.log_expit(-grid))
    log_f -= special.logsumexp(log_f, 1, keepdims=True)
    log_cdf = np.logaddexp.accumulate(log_f, 1)
    log_cdf += np.log1p(-np.exp(log_f - log_cdf) / 2)
    return special.log_softmax(special.logsumexp(log_f + log_cdf.sum(0) - log_cdf, 1))


@pytest.mark.parametrize(
    ("alpha", "beta"),
    [([601, 501, 3], [401, 501, 7]), ([9000, 100, 101], [1000, 900, 900]), ([2, 3, 4], [4, 3, 2])],
)
def test_top_two_is_russos_even_when_the_leader_is_sure(alpha, beta):
    model = pb.models.BetaBernoulli(3, alpha=alpha, beta=beta)
    agent = pb.Agent(pb.Bayes(model, pb.Conjugate(), pb.rules.TopTwo()), n_arms=3, seed=0)
    expected, choices = top_two(log_p_best(alpha, beta)), agent.choose(np.zeros((4000, 0)))
    assert choices.probs[0] == pytest.approx(expected, abs=0.004)
    assert_mean(choices.arm == 2, expected[2])
    assert agent.choose(available=[0, 1, 0]).probs.tolist() == [0, 1, 0]


def test_top_two_finds_the_challenger_among_arms_that_share_weights():
    policy = pb.Bayes(
        pb.models.Linear(3, 2, prior_scale=1, noise=1, pooled=True),
        pb.Conjugate(),
        pb.rules.TopTwo(),
    )
    agent = pb.Agent(policy, n_arms=3, n_arm_features=2, seed=0)
    agent.update(None, [0] * 400, [1] * 400, arm_x=[1, 0])
    # The last arm is furthest behind, but it alone is unsure enough to overtake.
    probs = agent.choose(arm_x=[[9, 0], [8, 0], [1, 1]]).probs
    assert probs == pytest.approx([0.5, 0, 0.5], abs=0.01)


@jax.jit
def chances(alpha, beta):
    return best.chances(best.curves_of(best.beta_arms(alpha, beta)), jnp.ones(3, bool))


@given(st.floats(3, 12))
def test_p_best_keeps_its_digits_at_any_count(digits):
    found = chances(jnp.ones(3), 10**digits * jnp.arange(1.0, 4))
    assert found == pytest.approx([7 / 12, 4 / 15, 3 / 20], abs=2e-4)


@pytest.mark.parametrize("wrap", [lambda policy: policy, pb.policies.Wrapper])
@pytest.mark.parametrize("kind", ["UCB1", "Greedy"])
def test_untried_arms_share_the_pulls_while_their_rewards_are_pending(kind, wrap):
    policy = wrap(getattr(pb.policies, kind)())
    assert (
        np.bincount(pb.Agent(policy, n_arms=10, seed=0).choose(np.zeros((300, 0))).arm).tolist()
        == [30] * 10
    )
    runs = pb.simulate(pb.envs.Bernoulli(MEANS), {"p": policy}, steps=900, seeds=64, delay=100)
    assert (runs["arm"][..., :100] == np.arange(100) % 10).all()
    assert runs["regret"][..., -1].mean() < 900 * (max(MEANS) - np.mean(MEANS)) / 2


class Moments(pb.Rule):
    def choose(self, belief, key):
        return pb.Choice(arm=0, probs=jnp.array([belief.mean[2], belief.sd[2], 0]))


@pytest.mark.slow
def test_nuts_keeps_as_many_draws_as_what_is_read_needs():
    model, key = pb.models.Logistic(3, 6), jax.random.key(0)
    log = pb.simulate(pb.envs.Dose(), {"p": thompson(model)}, steps=200, seeds=1).squeeze(
        ["policy", "seed"]
    )
    exact = pb.fit(model, pb.NUTS(), log, draws=5000)
    truth = exact["decisions"]["p_best"].values[0]
    agent = pb.Agent(thompson(model, pb.NUTS(), 1), n_arms=3, n_features=6, seed=0)
    agent.update(log["x"], log["arm"], log["reward"])
    probs = agent.choose(log["x"]).probs
    assert abs(probs - truth).sum(1).mean() / 2 < 0.03 and probs[truth > 0.02].all()

    def moments(rule, key):
        policy = pb.Bayes(model, pb.NUTS(), rule, refit_every=10)
        state = states_along(policy, log, lambda state: state, key)
        state = jax.tree.map(lambda each: each[-1], state)
        return jax.vmap(lambda x: policy.choose(state, x, key).probs)(log["x"].values[:20])

    found = jax.jit(jax.vmap(lambda key: moments(Moments(), key)))(jax.random.split(key, 8))
    values = exact["posterior"]["w"].values[:, :, 0, 2].reshape(-1, 6) @ log["x"].values[:20].T
    shift, ratio = (found[..., 0] - values.mean(0)) / values.std(0), found[..., 1] / values.std(0)
    assert np.sqrt((shift**2).mean()) < 0.15 and np.sqrt(((ratio - 1) ** 2).mean()) < 0.15
    problem = pb.Problem(n_arms=3, n_features=6, capacity=10)
    assert len(thompson(model, pb.NUTS()).init(problem, key).posterior.pool) == 12


def test_a_threshold_of_1_is_never_passed():
    policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
    trial = pb.Trial(policy, control=0, looks=[200, 400], superiority=[1, 0.975], inferiority=0)
    runs = pb.simulate(pb.envs.Bernoulli([0.3, 0.7]), {"t": trial}, steps=400, seeds=500)
    assert (runs["size"] == 400).all() and (runs["winner"] == 1).mean() > 0.9


def test_a_trial_of_one_arm_is_refused():
    policy = pb.Bayes(pb.models.BetaBernoulli(1), pb.Conjugate(), pb.rules.Thompson())
    with pytest.raises(ValueError, match="needs at least two"):
        pb.Agent(pb.Trial(policy, looks=[10]), n_arms=1)
