"""A belief's quantiles, differences and conditional means, and the rules that read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_mean, assert_posterior, counts, long, residuals_in_turn
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

import pp_bandits as pb
from pp_bandits.kernels import best, tails
from pp_bandits.kernels.beta import beta_quantiles

SHAPES = st.lists(st.floats(0, 3.7).map(lambda e: 10**e / 2), min_size=6, max_size=6)
RNG, N = np.random.default_rng(0), 200_000


@jax.jit
def _of_betas(alpha, beta, level, margin):
    arms, everyone = best.beta_arms(alpha, beta), jnp.ones(3, bool)
    return (
        (tails.quantiles(arms, level), beta_quantiles(alpha, beta, jax.scipy.special.ndtri(level))),
        tails.ahead(arms, margin, True),
        tails.within(arms, margin, everyone, True),
    )


@example([0.5, 0.5, 0.5, 0.5, 0.5, 500], 0.99999, 0.0)
@example([0.5, 168.6, 66.9, 2351, 1015, 0.5], 0.5, 0.0)
@example([0.5, 168.6, 66.9, 2351, 1015, 0.5], 0.5, 0.05)
@given(SHAPES, st.sampled_from([0.001, 0.5, 0.9, 0.999, 0.99999]), st.floats(0, 0.3))
def test_quadrature_on_betas(shapes, level, margin):
    alpha, beta = np.float32(shapes).reshape(2, 3)
    quantiles, ahead, within = _of_betas(alpha, beta, np.float32(level), np.float32(margin))
    exact = stats.beta(alpha, beta)
    are_near = abs(np.array(quantiles) - exact.ppf(level)) < 0.06 * exact.std() + 1e-6
    assert are_near[0].all() and are_near[1, np.minimum(alpha, beta) >= 1].all()
    draws = np.random.default_rng(0).beta(alpha, beta, (N, 3))
    shares = (draws[:, :, None] - draws[:, None] > margin).mean(0)
    assert np.asarray(ahead) == pytest.approx(shares, abs=0.008)
    assert float(within) == pytest.approx((np.ptp(draws, axis=1) < margin).mean(), abs=0.012)


@pytest.mark.parametrize("freedom", [3.0, 10.0, 1e6])
def test_students_quantiles(freedom):
    arms = best.student_arms(jnp.array([5.0, -1]), jnp.array([2.0, 0.1]), jnp.array(freedom))
    for level in (0.02, 0.7, 0.9999):
        exact = stats.t(freedom, [5, -1], [2, 0.1]).ppf(level)
        assert np.asarray(tails.quantiles(arms, jnp.array(level))) == pytest.approx(exact, 3e-3)


def believed(model, method, log, x=()):
    policy = pb.Bayes(model, method, pb.rules.Thompson())
    problem = pb.Problem(n_arms=3, n_features=len(x), capacity=log.sizes["step"], draws=8000)
    rows = pb.Observation(**{k: jnp.asarray(log[k].values) for k in ("x", "arm", "reward", "prob")})

    @jax.jit
    def read(key):
        state = jax.lax.scan(lambda s, r: (policy.update(s, r), 0), policy.init(problem, key), rows)
        belief = policy.belief(policy.refit(state[0], key), pb.Context(x=jnp.array(x)), key)
        answers = belief.quantile(0.9), belief.rewards, belief.p_ahead(0.1), belief.p_within(0.4)
        return belief.draws(key, N), *answers, belief.rewards_if_best

    return jax.tree.map(np.asarray, read(jax.random.key(0)))


ARM = np.arange(45) % 3
WINS = pb.as_log(arm=ARM, reward=RNG.random(45) < 0.3 + ARM / 8, n_arms=3)
WITH_X = pb.as_log(x=RNG.normal(size=(45, 2)), arm=ARM, reward=WINS["reward"].values, n_arms=3)
SIZES = pb.as_log(arm=ARM, reward=50 + RNG.normal(ARM / 8, (1 + ARM) / 3), n_arms=3)
BELIEFS = {
    "Beta": (pb.models.BetaBernoulli(3), pb.Conjugate(), WINS),
    "logits": (pb.models.Logistic(3, 2), pb.Laplace(), WITH_X, (1.0, -0.5)),
    "Normal": (pb.models.Normal(3), pb.Conjugate(), SIZES),
    "a noise in doubt": (pb.models.Linear(3, 0), pb.Conjugate(), SIZES),
    "linked arms": (pb.models.Hierarchical(3, 0), pb.Laplace(), WINS),
    "particles": (pb.models.Logistic(3, 0), pb.SMC(), WINS),
}


@pytest.mark.parametrize("name", [*list(BELIEFS)[:3], *long(*list(BELIEFS)[3:])])
def test_each_answer_is_that_of_many_draws(name):
    values, quantile, means, ahead, within, (p_best, if_best) = believed(*BELIEFS[name])
    values = values.astype(float)
    is_logit = name in ("logits", "linked arms", "particles")
    rewards = special.expit(values) if is_logit else values
    # Four standard errors of a share of our own draws, or of the belief's.
    slack = 2 / (1024 if name in ("linked arms", "particles") else N / 2) ** 0.5
    assert (values < quantile).mean(0) == pytest.approx(0.9, abs=slack)
    assert means == pytest.approx(rewards.mean(0), abs=2 * slack * rewards.std(0).max())
    assert ahead == pytest.approx((rewards[:, :, None] - rewards[:, None] > 0.1).mean(0), abs=slack)
    assert within == pytest.approx((np.ptp(rewards, axis=1) < 0.4).mean(), abs=slack)
    for arm in range(3):
        own = rewards[values.argmax(1) == arm]
        assert p_best[arm] == pytest.approx(len(own) / N, abs=slack)
        allowed = (2 * slack / p_best[arm] ** 0.5 + 0.01) * rewards.std(0).max()
        assert if_best[arm] == pytest.approx(own.mean(0), abs=allowed)


def first_chances(rule, alpha, beta, **context):
    model = pb.models.BetaBernoulli(len(alpha), alpha=alpha, beta=beta)
    agent = pb.Agent(pb.Bayes(model, pb.Conjugate(), rule), n_arms=len(alpha))
    return agent.choose(**context).probs


@pytest.mark.parametrize("n_arms", [3, 10])
def test_ids_plays_the_mixture_with_the_least_ratio(n_arms):
    alpha, beta = [60, 2, *[2] * (n_arms - 2)], [40, 3, *range(7, 5 + n_arms)]
    draws = np.random.default_rng(0).beta(alpha, beta, (10**6, n_arms))
    p_best = np.bincount(draws.argmax(1)) / len(draws)
    given = np.array([draws[draws.argmax(1) == arm].mean(0) for arm in range(n_arms)])
    regret, information = draws.max(1).mean() - draws.mean(0), p_best @ (given - draws.mean(0)) ** 2
    mixtures = np.random.default_rng(1).dirichlet([0.1] * n_arms, 100_000)
    chances = first_chances(pb.rules.IDS(), alpha, beta)
    least = ((mixtures @ regret) ** 2 / (mixtures @ information)).min()
    assert (chances @ regret) ** 2 / (chances @ information) < 1.005 * least
    assert np.count_nonzero(chances) == 2


@pytest.mark.parametrize("rule", [pb.rules.IDS(), pb.rules.BayesUCB(), pb.rules.Proportional()])
def test_like_arms_tie_and_a_masked_arm_is_never_chosen(rule):
    chances = first_chances(rule, [2, 2, 90], [2, 2, 1], available=[1, 1, 0])
    assert chances == pytest.approx([0.5, 0.5, 0], abs=1e-4)


def test_proportional_softens_p_best():
    for power, expected in ((0, [1, 1]), (0.5, [5**0.5, 1]), (1, [5, 1])):
        chances = first_chances(pb.rules.Proportional(power=power), [2, 1], [1, 2])
        assert chances == pytest.approx(np.divide(expected, sum(expected)), abs=1e-3)


@given(*[st.lists(st.floats(0, 1).map(lambda u: round(u, 2)), min_size=4, max_size=4)] * 2)
def test_floors_for_each_arm(weights, floors):
    from pp_bandits.decide.rules import floored

    chances, floors = np.add(weights, [0.01, 0, 0, 0]), np.divide(floors, max(1, sum(floors)))
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=floors)
    found = np.asarray(floored(rule, jnp.array(chances / chances.sum()), jnp.ones(4, bool)))
    assert found.sum() == pytest.approx(1, abs=1e-5) and (found >= floors - 1e-6).all()
    free = found > floors + 1e-5
    assert found[free] * chances[free].sum() == pytest.approx(
        chances[free] * found[free].sum(), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "known"),
    [
        (pb.rules.BayesUCB(), (23.3, 0.4)),
        pytest.param(pb.rules.IDS(), (20.5, 0.7), marks=pytest.mark.long),
    ],
)
def test_regret_on_ten_arms_from_the_prior(rule, known):
    env = pb.envs.FromPrior(pb.models.BetaBernoulli(10), n_arms=10)
    runs = pb.simulate(env, {"p": counts(10, rule)}, steps=1000, seeds=1000, record_every=1000)
    print(pb.metrics.table(runs))
    assert_mean(runs["regret"], *known)


@pytest.mark.long
@pytest.mark.parametrize("rule", [pb.rules.IDS(), pb.rules.BayesUCB()])
@pytest.mark.parametrize(
    "method", [pb.Laplace(), pb.NUTS(), pb.Auto()], ids=lambda m: type(m).__name__
)
def test_the_rules_take_arm_features_under_any_method(rule, method):
    policy = pb.Bayes(pb.models.Logistic(3, 1, pooled=True), method, rule)
    log = pb.as_log(x=[[1], [-1]] * 15, arm=[0] * 30, reward=[1, 0] * 15, n_arms=3)
    agent = pb.Agent(policy, n_arms=3, n_arm_features=1, history=log, propensity_draws=1024)
    assert agent.choose(arm_x=[[0], [1], [2]], available=[1, 1, 0]).probs[1] > 0.99


@pytest.mark.parametrize("scale", [(0, 1), *long((5e4, 300), (-1e-3, 1e-6))])
def test_normal_arms_have_students_posterior_in_any_unit(scale):
    origin, unit = scale
    rng, arm = np.random.default_rng(0), np.arange(400) % 2
    rewards = origin + unit * rng.normal(arm, 1 + arm)
    fit = pb.fit(pb.models.Normal(2), pb.Conjugate(), pb.as_log(arm=arm, reward=rewards, n_arms=2))
    assert fit.attrs["path"].startswith("conjugate")
    for own, mean, sd in zip(
        rewards.reshape(-1, 2).T, *(fit["posterior"][n].T for n in ("mean", "sd")), strict=True
    ):
        assert_posterior(mean[0].T, own.mean(), stats.sem(own))
        # The prior is one more residual, of three quarters of the largest.
        squares = residuals_in_turn(own) ** 2
        noise = np.sqrt((squares.sum() + 0.75**2 * squares.max()) / len(own))
        assert sd.mean().item() == pytest.approx(noise, rel=0.01)


@pytest.mark.parametrize("other", [1, 10, 100])
def test_a_noisy_normal_arm_does_not_widen_a_quiet_one(other):
    rewards = stats.zscore(np.random.default_rng(0).normal(size=(30, 2)), ddof=1) * [1, other]
    log = pb.as_log(arm=np.arange(60) % 2, reward=rewards.ravel(), n_arms=2)
    means = pb.fit(pb.models.Normal(2), pb.Conjugate(), log)["posterior"]["mean"]
    # Student's t under a flat prior. Ours adds one row as large as the largest of 30.
    flat = np.array([1, other]) * np.sqrt(29 / 27 / 30)
    assert means.std(["chain", "draw"]).values.ravel() == pytest.approx(flat, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize("method", [pb.NUTS(), pb.SMC()])
def test_normal_arms_agree_with_samplers_on_a_few_rows(method):
    log, model = SIZES.isel(step=slice(14)), pb.models.Normal(3)
    report = pb.compare(pb.fit(model, pb.Conjugate(), log), reference=pb.fit(model, method, log))
    assert (abs(report["mean_shift"]) < 4 * report["mean_shift_se"]).all()
    assert (abs(report["sd_ratio"] - 1) < 4 * report["sd_ratio_se"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"prior_scale": 30, "noise": 2}, {"prior_scale": 30}])
def test_a_model_without_features_is_one_with_an_intercept(settings):
    ones = pb.as_log(x=np.ones((45, 1)), arm=ARM, reward=SIZES["reward"].values, n_arms=3)
    bare = pb.fit(pb.models.Linear(3, 0, **settings), pb.Conjugate(), SIZES)["posterior"]["w"]
    plain = pb.fit(pb.models.Linear(3, 1, **settings), pb.Conjugate(), ones)["posterior"]["w"]
    assert bare.dims[-1] == "arm" and bare.values == pytest.approx(plain.values[..., 0], rel=1e-5)
