"""Normal rewards whose noise is not known: no quiet arm, or run of zeros, gives a wrong answer."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import assert_mean, slow
from scipy import stats

import pp_bandits as pb
from pp_bandits.model.reading import target_for
from pp_bandits.units.regression import Regression
from pp_bandits.units.summary import Summary

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
EQUAL = pb.rules.Proportional(power=0)
NORMAL = pb.models.Normal(2)


def exact(model, rule=None, **options):
    return pb.Bayes(model, pb.Conjugate(), rule or pb.rules.Thompson(), **options)


def played(policy, env, steps, seeds=400):
    """Each run's regret, and the share of runs that have given up the best arm."""
    runs = pb.simulate(env, {"p": policy}, steps=steps, seeds=seeds, record_every=100)
    late = runs["best_pulls"].values[0, :, -1] - runs["best_pulls"].values[0, :, -2]
    return runs["regret"].values[0, :, -1], (late < 50).mean()


class Purchases(pb.Environment):
    n_arms = 2

    def step(self, state, t, key):
        chances = jnp.array([0.02, 0.04])
        rewards = 50.0 * jax.random.bernoulli(key, chances)
        return state, pb.Round(x=jnp.zeros(0), rewards=rewards, means=50 * chances)


@pytest.mark.parametrize(
    ("means", "sds", "steps", "reference"),
    [
        ([0, 1], [1, 1], 2000, 16.4),
        ([0, 1], [3, 3], 2000, 70.9),
        ([0, 1], [1, 3], 2000, 44.0),
        ([0, 1], [0.1, 3], 2000, 41.0),
        ([0, 0.5], [0, 1], 4000, 11.9),
    ],
)
def test_regret_is_within_a_quarter_of_the_reference(means, sds, steps, reference):
    regret, stuck = played(exact(NORMAL), pb.envs.Gaussian(means, noise=sds), steps, seeds=1000)
    print(means, sds, f"{regret.mean():.1f} ± {stats.sem(regret):.1f}, {stuck:.1%} stuck")
    assert regret.mean() < 1.25 * reference and stuck < 0.01


def test_rare_purchases_do_not_hide_the_better_arm():
    regret, stuck = played(exact(NORMAL), Purchases(), 10_000)
    print(f"{regret.mean():.0f} ± {stats.sem(regret):.0f}, {stuck:.1%} stuck")
    assert regret.mean() < 1.25 * 575 and stuck < 0.03


def test_bayes_ucb_keeps_the_noisy_arm():
    env = pb.envs.Gaussian([0, 1], noise=[0.1, 3])
    regret, stuck = played(exact(NORMAL, pb.rules.BayesUCB()), env, 2000)
    assert regret.mean() < 65 and stuck < 0.01


@pytest.mark.parametrize("options", [{}, {"noise": None}, *slow({"prior_scale": 10})])
def test_an_arm_that_does_nothing_does_not_sink_a_regressions_noise(options):
    env = pb.envs.Gaussian([0, 0.5], noise=[0, 1])
    regret, stuck = played(exact(pb.models.Linear(2, 0, **options)), env, 4000)
    assert regret.mean() < 30 and stuck < 0.01


def test_one_bad_reward_does_not_rule_an_arm_out():
    log = pb.as_log(arm=[0] * 20 + [1], reward=[0.1, -0.1] * 10 + [-2], n_arms=2)
    p_best = pb.fit(NORMAL, pb.Conjugate(), log)["decisions"]["p_best"]
    assert 0.05 < p_best.values[0, 0, 1] < 0.5


@pytest.mark.parametrize(
    ("model", "sds", "floors"),
    [
        (NORMAL, [1, 5], [0.8, 0.2]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (pb.models.Linear(2, 0, prior_scale=10), [1.4, 1.4], [0.5, 0.5]),
                (pb.models.Linear(2, 0), [1, 5], [0.8, 0.2]),
                (NORMAL, [1, 100], [0.8, 0.2]),
                (NORMAL, [5, 1], [0.8, 0.2]),
            ]
        ),
    ],
)
def test_equal_arms_seldom_give_a_winner(model, sds, floors):
    policy = exact(model, pb.rules.Floored(EQUAL, floor=floors))
    trial = pb.Trial(policy, looks=[40], superiority=0.975, inferiority=0.025)
    runs = pb.simulate(pb.envs.Gaussian([0, 0], noise=sds), {"t": trial}, steps=40, seeds=8000)
    print(sds, f"{(runs['winner'] >= 0).mean():.1%}")
    # The smaller arm may be as noisy as the other. If it is not, a like prior errs in 0.8%.
    least = 0.004 if sds[1] < sds[0] else 0.02
    assert least < (runs["winner"] >= 0).mean() < 0.065


@pytest.mark.parametrize("margins", ["futility", "equivalence"])
def test_rewards_with_no_spread_decide_nothing(margins):
    for level, margin in ((0, 25), (0, 0.025), (7, 1e6)):
        settings = {"control": 0, margins: (margin, 0.99)}
        trial = pb.Trial(exact(NORMAL, EQUAL), looks=[100, 200], **settings)
        agent = pb.Agent(trial, n_arms=2, seed=0)
        agent.update(None, [0, 1] * 50, [level] * 100)
        assert agent.ending is None and not agent.dropped


class Child(pb.models.Linear):
    def __call__(self, x, arm, reward=None):
        super().__call__(x, arm, reward)


def calling(x, arm, reward=None):
    pb.models.Linear(2, 0)(x, arm, reward)


@pytest.mark.parametrize("model", [Child(2, 0), calling], ids=["subclass", "function"])
def test_a_model_that_calls_linear_is_linear(model):
    arm = np.arange(60) % 2
    log = pb.as_log(arm=arm, reward=np.random.default_rng(0).normal(116 + 11 * arm, 15), n_arms=2)
    usual, found = (pb.fit(each, pb.Conjugate(), log) for each in (pb.models.Linear(2, 0), model))
    assert np.allclose(found["posterior"]["w"], usual["posterior"]["w"])


def test_a_model_may_change_linears_features_and_value_but_not_its_rewards():
    def squared(x, arm, reward=None):
        pb.models.Linear(1, 2)(jnp.hstack([jnp.ones_like(x), x**2]), arm, reward)

    def logged(x, arm, reward=None):
        pb.models.Linear(1, 1)(x, arm, jnp.log(reward))

    def longer(x, arm, reward=None):
        pb.models.Linear(1, 1)(x, arm, reward)
        numpyro.sample("other", numpyro.distributions.Normal())

    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1))
    reward = rng.normal(140 + 20 * x[:, 0] ** 2, 15)
    log = pb.as_log(x=x, arm=[0] * 300, reward=reward, n_arms=1)
    line = stats.linregress(x[:, 0] ** 2, reward)
    slope = pb.fit(squared, pb.Conjugate(), log)["posterior"]["w"].values[..., 0, 0, 1]
    assert_mean(slope, line.slope)
    assert slope.std() == pytest.approx(line.stderr, rel=0.05)
    for model in (logged, longer):
        with pytest.raises(ValueError, match="give it both prior_scale and noise"):
            pb.fit(model, pb.Conjugate(), log)


def test_an_exact_posterior_is_trusted_on_a_few_rows():
    policies = {"p": exact(pb.models.Linear(2, 3))}
    env = pb.envs.Gaussian([[0, 1, 0], [0.5, 0, 1]])
    runs = pb.assess(env, policies, steps=9, seeds=64, at=[7, 9], reference=pb.Conjugate())
    assert runs["judged"].mean() > 0.95 and (runs["trusted"] == runs["judged"]).all()


@pytest.mark.parametrize("forgetting", [{}, *slow({"discount": 0.97}, {"window": 60})])
def test_a_loops_posterior_is_that_of_a_fit_to_its_rows(forgetting):
    policies = {"p": exact(pb.models.Linear(2, 2), **forgetting)}
    env = pb.envs.Gaussian([[50, 1], [50.5, -1]], noise=[0.05, 3])
    runs = pb.assess(env, policies, steps=300, seeds=8, at=[30, 300], reference=pb.Conjugate())
    assert (runs["trusted"] == runs["judged"]).all() and runs["judged"].mean() > 0.9
    assert abs(runs["mean_shift"]).max() < 0.12


@pytest.mark.parametrize("seed", range(4))
def test_a_summary_is_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    kinds = np.eye(3)[rng.integers(3, size=200)]  # Collinear with the intercept.
    x = np.column_stack([np.ones(200), rng.normal(size=200) * 10.0 ** rng.integers(-3, 4), kinds])
    arm, weight = rng.integers(2, size=200), rng.uniform(0.2, 1, 200)
    reward = 100 + x[:, 1] / x[:, 1].std() + rng.normal(0, 1 + 4 * arm)
    regression = Regression.of(target_for(pb.models.Linear(2, 5), 2, 5, to_fit=True), 0)
    columns = map(jnp.asarray, (x, arm, reward, weight, 200))
    rows = pb.Rows(**dict(zip(("x", "arm", "reward", "weight", "count"), columns, strict=True)))
    found = jax.jit(Summary.of)(regression, rows).arms
    for each in range(2):
        root = np.sqrt(weight[arm == each])
        design, seen = root[:, None] * x[arm == each], root * reward[arm == each]
        misfit = ((seen - design @ np.linalg.lstsq(design, seen)[0]) ** 2).sum()
        # Rounding may spend one row on the collinear direction.
        assert found.misfit[each] == pytest.approx(misfit, rel=0.05)
        assert 0.8 < (root**2).sum() - found.freedom[each] <= 5
        assert found.mean[each] == pytest.approx(np.average(seen / root, weights=root**2))


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-4), (2020, 3), (0, 1e4)])
def test_a_features_unit_and_origin_do_not_matter(origin, unit):
    rng = np.random.default_rng(0)
    z = rng.normal(size=200)
    reward = rng.normal(140 + 10 * z, 15)
    x = np.column_stack([np.ones(200), origin + unit * z])
    log = pb.as_log(x=x, arm=[0] * 200, reward=reward, n_arms=1)
    slope = unit * pb.fit(pb.models.Linear(1, 2), pb.Conjugate(), log)["posterior"]["w"][..., 1]
    line = stats.linregress(z, reward)
    assert slope.mean() == pytest.approx(line.slope, abs=0.1 * line.stderr)
    assert slope.std() == pytest.approx(line.stderr, rel=0.06)
