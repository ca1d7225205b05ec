"""Late rewards, earlier logs, arms that come and go or have features, and forgetting."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import RULES, assert_mean, assert_posterior, states_along, thompson

import pp_bandits as pb
from pp_bandits.cli.bernoulli import MEANS
from tests.inference.test_laplace import dose_log

TEN = pb.envs.Bernoulli(MEANS)


def beta(n_arms, rule=RULES["Thompson"], **options):
    return pb.Bayes(pb.models.BetaBernoulli(n_arms), pb.Conjugate(), rule, **options)


def regret(env, policy, steps=2000, seeds=2048, **options):
    return pb.simulate(env, {"p": policy}, steps=steps, seeds=seeds, record_every=steps, **options)[
        "regret"
    ]


class ComeAndGo(pb.envs.Bernoulli):
    def step(self, state, t, key):
        offer, rest = jax.random.split(key)
        available = jax.random.bernoulli(offer, 0.5, [self.n_arms]).at[0].set(True)
        return state, replace(super().step(state, t, rest)[1], available=available)


class FreshItems(pb.Environment):
    n_arms, n_arm_features = 20, 5

    def init(self, key):
        return jax.random.normal(key, [5])

    def step(self, w, t, key):
        first, second = jax.random.split(key)
        items = jax.random.normal(first, [20, 5]) / 5**0.5
        rewards = items @ w + jax.random.normal(second)
        return w, pb.Round(x=jnp.zeros(0), rewards=rewards, means=items @ w, arm_x=items)


class Telling(pb.policies.Wrapper):
    def quantities(self, state):
        return {
            "rows": state.rows.count,
            "wins": state.posterior.tally.wins,
            "losses": state.posterior.tally.losses,
        }


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "expected"), [(100, (78.39, 0.18)), (500, (277.97, 0.26))])
def test_regret_with_late_rewards(delay, expected):
    assert_mean(regret(TEN, beta(10), delay=delay), *expected)


@pytest.mark.slow
def test_a_reward_is_first_known_after_its_delay_and_after_the_history(tmp_path):
    history = pb.as_log(arm=["0"] * 3, reward=[1, 1, 0], n_arms=1)
    options = {"steps": 12, "seeds": 2, "delay": 4, "history": history}
    policies = {"p": Telling(beta(10)), "other": pb.policies.Uniform()}
    runs = pb.simulate(TEN, policies, **options, checkpoint=tmp_path)
    run = runs.sel(policy="p", seed=1)
    assert run["rows"].values.tolist() == [3] * 5 + list(range(4, 11))
    earned = np.bincount(run["arm"][:7], run["reward"][:7], 10) + 2 * (np.arange(10) == 0)
    assert run["wins"].dims == ("step", "arm_name") and (run["wins"][-1] == earned).all()
    assert runs["wins"].sel(policy="other").isnull().all()
    xr.testing.assert_identical(pb.load(tmp_path), runs)


@pytest.mark.long
def test_an_agent_starts_from_a_log_that_knew_fewer_arms_and_goes_on_like_a_run(tmp_path):
    policy, names = beta(3, refit_every=4), ["new", "b", "a"]
    history = pb.as_log(
        arm=["a", "b", "b"] * 3, reward=[1, 0, 1] * 3, n_arms=2, arm_names=["a", "b"]
    )
    env = pb.envs.Bernoulli([0.5, 0.5, 0.5])
    env.arm_names = names
    run = pb.simulate(env, {"p": policy}, steps=30, seeds=[5], history=history).squeeze(
        ["policy", "seed"]
    )
    agent = pb.Agent(policy, n_arms=3, arm_names=names, history=history, seed=5)
    assert agent.log["arm"].values.tolist() == [2, 1, 1] * 3
    for step, (arm, reward) in enumerate(zip(run["arm"].values, run["reward"].values, strict=True)):
        if step == 1:
            agent.save(tmp_path / "agent.nc")
            agent = pb.Agent.load(tmp_path / "agent.nc", policy)
        assert agent.choose().arm == arm
        agent.update(None, arm, reward)
    with pytest.raises(ValueError, match="'a', 'b', which are not all among"):
        pb.Agent(policy, n_arms=3, arm_names=["a", "c", "d"], history=history)
    with pytest.raises(ValueError, match="reward is 7 at row 0"):
        pb.Agent(policy, n_arms=3, history=pb.as_log(arm=[0], reward=[7], n_arms=1))


@pytest.mark.slow
def test_regret_against_the_best_arm_on_offer():
    assert_mean(regret(ComeAndGo(MEANS), beta(10)), 47.65, 0.20)


BASELINES = [
    pb.policies.Greedy(random_ties=True),
    pb.policies.EpsilonGreedy(epsilon=0.5),
    pb.policies.UCB1(),
    pb.policies.Fixed(1),
    pb.policies.Uniform(),
    pb.Bayes(pb.models.Logistic(4, 1), pb.Laplace(), RULES["Thompson"]),
]


@pytest.mark.long
@pytest.mark.parametrize("policy", [*BASELINES, *(beta(4, rule) for rule in RULES.values())])
def test_every_built_in_honours_availability_in_its_choices_and_propensities(policy):
    agent, n = pb.Agent(policy, n_arms=4, n_features=1, propensity_draws=50, seed=0), 1000
    agent.update(np.ones((12, 1)), [0, 1, 2, 3] * 3, [0, 1, 1, 0, 0, 1, 0, 0, 1, 1, 0, 0])
    choice = agent.choose(np.ones((n, 1)), available=[True, False, True, True])
    assert (choice.arm != 1).all() and (choice.probs[:, 1] == 0).all()
    assert np.allclose(choice.probs.sum(1), 1)
    for arm in (0, 2, 3):
        assert_mean((choice.arm == arm) - choice.probs[:, arm], 0)
    assert agent.choose([1], available=[False, False, False, True]).prob == 1
    with pytest.raises(ValueError, match="no arm is available"):
        agent.choose([1], available=[False] * 4)


@pytest.mark.long
def test_what_cannot_honour_availability_is_refused():
    class Blind(pb.policies.UCB1):
        def choose(self, state, x, key):
            return pb.Choice(arm=1)

    class Stubborn(pb.Rule):
        def choose(self, belief, key):
            return pb.Choice(arm=1)

    class Closed(pb.envs.Bernoulli):
        def step(self, state, t, key):
            return state, replace(super().step(state, t, key)[1], available=jnp.full(2, t != 80))

    env = ComeAndGo([0.5, 0.6])
    for place, policy, message in (
        (env, Blind(), "Blind cannot honour"),
        (env, pb.policies.Wrapper(Blind()), "Blind cannot honour"),
        (FreshItems(), Blind(), "Blind cannot honour"),
        (env, beta(2, Stubborn()), "chose one that was not"),
        (Closed([0.5, 0.6]), pb.policies.Uniform(), "step 81.*no arm was available"),
    ):
        with pytest.raises(ValueError, match=message):
            pb.simulate(place, {"p": policy}, steps=99, seeds=1)
    run = pb.simulate(env, {"p": pb.policies.Oracle()}, steps=99, seeds=1)
    assert run["regret"].max() == 0 and (run["arm"] == run["available"][..., 1]).all()
    with pytest.raises(ValueError, match="the same arms in every round"):
        pb.replay(run, {"p": pb.policies.Uniform()})


@pytest.mark.long
def test_arms_described_by_features():
    model = pb.models.Linear(20, 5, prior_scale=1, pooled=True)
    runs = pb.simulate(
        FreshItems(), {"p": thompson(model, pb.Conjugate(), 1)}, steps=1000, seeds=256
    )
    assert_mean(runs["regret"][..., -1], 46.26, 0.28)
    log = runs.sel(policy="p", seed=0)
    x, reward = log["x"].values.astype(float), log["reward"].values
    covariance = np.linalg.inv(x.T @ x + np.eye(5))
    draws = pb.fit(model, pb.Conjugate(), log)["posterior"]["w"].values
    assert_posterior(draws[:, :, 0, 0], (covariance @ x.T @ reward)[0], covariance[0, 0] ** 0.5)


@pytest.mark.long
def test_an_agent_with_every_new_feature_saves_loads_and_continues_alike(tmp_path):
    policy = pb.Bayes(
        pb.models.Logistic(5, 5, pooled=True), pb.Laplace(), RULES["TopTwo"], discount=0.9
    )
    rng = np.random.default_rng(0)
    history = pb.as_log(x=rng.normal(size=(9, 5)), arm=[0] * 9, reward=[1] * 9, n_arms=2)
    agent = pb.Agent(policy, n_arms=5, n_features=2, n_arm_features=3, history=history, seed=0)

    def play(agent, seed):
        rng, choices = np.random.default_rng(seed), []
        for _ in range(20):
            x, items = rng.normal(size=2), rng.normal(size=(5, 3))
            choice = agent.choose(x, available=rng.permutation(5) < 3, arm_x=items)
            agent.update(
                x, choice.arm, items[choice.arm, 0] > 0, prob=choice.prob, arm_x=items[choice.arm]
            )
            assert agent.log["x"].values[-1].tolist() == [*x, *items[choice.arm]]
            choices.append((choice.arm, choice.prob))
        return choices

    play(agent, 1)
    agent.save(tmp_path / "agent.nc")
    assert play(pb.Agent.load(tmp_path / "agent.nc", policy), 2) == play(agent, 2)
    with pytest.raises(ValueError, match="arm_x is missing"):
        agent.choose([0, 0])


@pytest.mark.long
def test_top_two_finds_the_best_arm_as_often_as_it_should():
    policies = {name: Telling(beta(5, RULES[name])) for name in ("Thompson", "TopTwo")}
    env = pb.envs.Bernoulli([0.5, 0.45, 0.4, 0.4, 0.3])
    last = pb.simulate(env, policies, steps=2001, seeds=16384, record_every=2001).isel(step=0)
    found = ((1 + last["wins"]) / (2 + last["wins"] + last["losses"])).argmax("arm_name") == 0
    assert_mean(found[0], 0.9586, 0.0020)
    assert_mean(found[1], 0.970, 0.005)
    shares = ((last["wins"] + last["losses"]) / 2000).sel(policy="TopTwo")
    for arm, share in enumerate([0.447, 0.300, 0.112, 0.109, 0.033]):
        assert_mean(shares[:, arm], share, 0.003)


FORGETTING = [
    ({"discount": 0.9}, 0.9 ** np.arange(300)[::-1]),
    ({"window": 70}, np.arange(300) >= 230),
]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "weight"), FORGETTING)
def test_beta_counts_forget(option, weight):
    log, policy = dose_log(300), beta(3, **option)
    last = states_along(policy, log, lambda state: state.posterior, jax.random.key(0))
    for shape, outcome in ((last.alpha, log["reward"]), (last.beta, 1 - log["reward"])):
        assert np.allclose(shape[-1], 1 + np.bincount(log["arm"], weight * outcome), rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("method", [pb.Conjugate(), pb.NUTS()])
@pytest.mark.parametrize(("option", "weight"), FORGETTING)
def test_a_regression_forgets_its_rows_but_not_its_prior(method, option, weight):
    log = dose_log(300)
    policy = replace(thompson(pb.models.Linear(3, 6, prior_scale=1, noise=1), method), **option)
    x, own = log["x"].values, weight * (log["arm"].values == 1)
    covariance = np.linalg.inv((x.T * own) @ x + np.eye(6))
    mean = covariance @ (x.T * own) @ log["reward"].values
    if isinstance(method, pb.Conjugate):
        fits = states_along(policy, log, lambda state: state.posterior.gaussian, jax.random.key(0))
        assert np.allclose(fits.mean[-1, 1], mean, atol=1e-3)
        assert np.allclose(fits.root[-1, 1] @ fits.root[-1, 1].T, covariance, atol=1e-3)
    agent = pb.Agent(pb.policies.Wrapper(policy), n_arms=3, n_features=6, history=log, seed=0)
    draws = agent.posterior()["posterior"]["w"].values
    assert_posterior(draws[:, :, 0, 1, 0], mean[0], covariance[0, 0] ** 0.5)


@pytest.mark.long
@pytest.mark.parametrize("method", [pb.Laplace, pb.EP])
def test_fading_a_gaussian_tracks_the_fit_to_all_the_weighted_rows(method):
    policies = (
        replace(thompson(pb.models.Logistic(3, 6), method(exact=e)), discount=0.99)
        for e in (False, True)
    )
    quick, exact = (
        states_along(
            each, dose_log(2000), lambda state: state.posterior.gaussian, jax.random.key(0)
        )
        for each in policies
    )
    sd = np.linalg.norm(exact.root, axis=-1)
    shift, ratio = abs(quick.mean - exact.mean) / sd, np.linalg.norm(quick.root, axis=-1) / sd
    errors = np.quantile([shift.max((1, 2)), abs(ratio - 1).max((1, 2))], 0.99, axis=1)
    print(errors)
    assert (errors < 0.1).all()


@pytest.mark.slow
def test_a_method_that_cannot_forget_is_refused():
    methods = {"init": lambda *_: (), "refit": lambda *_: (), "draw": lambda *_: jnp.zeros(10)}
    policy = thompson(pb.models.BetaBernoulli(10), type("Mine", (pb.Inference,), methods)())
    with pytest.raises(ValueError, match="Mine cannot forget"):
        regret(TEN, replace(policy, discount=0.9))
