"""What a user's part asks for is done, and what it cannot support is not claimed."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import Forwarding, assert_mean, assert_posterior, counts, one_arm_log, thompson
from numpyro.infer.autoguide import AutoNormal

import pp_bandits as pb
from pp_bandits.model.reading import target_for

BETA, TWO = pb.models.BetaBernoulli(2), pb.envs.Bernoulli([0.2, 0.8])
LOG = pb.as_log(arm=[0, 1] * 10, reward=[0, 1, 1, 1] * 5, n_arms=2)
KEY = jax.random.key(0)


def test_an_empty_subclass_keeps_the_fits_density():
    model, log = pb.models.Logistic(1, 1), one_arm_log([0] * 20, np.ones((20, 1)))
    density = pb.fit(model, type("Mine", (pb.Laplace,), {})(), log)["density"]
    assert [density["mean"].item(), density["sd"].item()] == pytest.approx(
        [-2.1280, 0.5871], abs=1e-3
    )


def test_an_override_of_draw_is_used():
    class Blind(pb.Conjugate):
        def draw(self, target, state, key):
            return target.draw_prior(key)

    runs = pb.simulate(TWO, {"p": thompson(BETA, Blind())}, steps=300, seeds=64)
    assert_mean(runs["regret"][..., -1], 90)
    assert_posterior(pb.fit(BETA, Blind(), LOG)["posterior"]["p"][..., 0, 1], 0.5, 12**-0.5)


def test_an_override_of_refit_is_used():
    class Forgetful(pb.Conjugate):
        def refit(self, target, state, rows, key):
            return super().refit(target, state, replace(rows, count=0), key)

    runs = pb.simulate(TWO, {"p": thompson(BETA, Forgetful())}, steps=300, seeds=64)
    assert_mean(runs["regret"][..., -1], 90)


class LastWins(pb.posteriors.Betas):
    def draw_best(self, target, x, key, among=None):
        return jnp.int32(2) if among is None else jnp.where(among, jnp.arange(3), -1).argmax()


class Last(pb.Conjugate):
    def posterior(self, target, state):
        return LastWins(state.alpha, state.beta)


def test_draw_best_is_used_under_a_mask():
    agent = pb.Agent(thompson(pb.models.BetaBernoulli(3), Last()), n_arms=3)
    assert agent.choose(available=[1, 1, 1]).probs.tolist() == [0, 0, 1]
    assert agent.choose(available=[1, 1, 0]).probs.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "member", ["draw_best", "moments", "specialise", "unsuitable", "candidates", "refits_afresh"]
)
def test_a_member_that_would_never_be_called_is_refused_with_its_step(member):
    with pytest.raises(ValueError, match=f"Mine.{member} would never be called; [a-z]+ "):
        type("Mine", (pb.Laplace,), {member: lambda *_: None})
    with pytest.raises(ValueError, match="a method needs_rows"):
        type("Mine", (pb.Laplace,), {"needs_rows": False})


class Counting(pb.Inference):
    forgets = True

    def init(self, target, key):
        return jnp.zeros(())

    def update(self, target, state, observation):
        return state + 1

    def refit(self, target, state, rows, key):
        return state

    def draw(self, target, state, key):
        return jax.random.normal(key, [target.size])

    def quantities(self, state):
        return {"updates": state}


@pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
@pytest.mark.parametrize("memory", [{}, {"window": 3}, {"discount": 0.9}])
def test_a_methods_update_is_called_and_its_quantities_are_recorded(memory):
    runs = pb.simulate(TWO, {"p": replace(thompson(BETA, Counting()), **memory)}, steps=9, seeds=1)
    assert runs["updates"].values.ravel().tolist() == list(range(9))


class Pool(pb.Inference):
    """Exact, but it keeps only so many draws."""

    exact = pb.Conjugate()

    def __init__(self, n):
        self.n = n

    def init(self, target, key):
        return jnp.zeros((self.n, target.size))

    def refit(self, target, state, rows, key):
        fitted = self.exact.refit(target, self.exact.init(target, key), rows, key)
        return self.exact.draws(target, fitted, key, self.n)

    def draw(self, target, state, key):
        return state[jax.random.randint(key, (), 0, self.n) if self.n > 1 else 0]


class AsParticles(Pool):
    def posterior(self, target, state):
        return pb.posteriors.Particles(state)


def equal_arms(method):
    trial = pb.Trial(thompson(BETA, method), looks=[100, 200, 300])
    return pb.simulate(pb.envs.Bernoulli([0.3, 0.3]), {"t": trial}, steps=300, seeds=256)


def test_a_trial_decides_nothing_on_a_few_draws():
    with pytest.warns(pb.HealthWarning, match="768 blind looks"):
        assert (equal_arms(Pool(12))["winner"] == -1).all()
    with pytest.raises(ValueError, match="need more posterior draws"):
        equal_arms(AsParticles(12))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
def test_a_trial_on_enough_draws_errs_as_an_exact_one():
    exact = (equal_arms(pb.Conjugate())["winner"] >= 0).values
    assert_mean(equal_arms(AsParticles(2000))["winner"] >= 0, exact.mean(), exact.std() / 16)


def test_a_few_draws_resampled_into_many_are_no_reference():
    with pytest.warns(pb.HealthWarning, match="too few draws"):
        few = pb.fit(BETA, Pool(88), LOG)
    assert 70 < few["diagnostics"]["ess"] < 90
    report = pb.compare(pb.fit(BETA, pb.Conjugate(), LOG), reference=few)
    assert report["verdict"] == "no verdict" and "ESS" in report["reason"].item()


def test_one_draw_is_not_taken_for_a_posterior():
    with pytest.raises(ValueError, match="UCB reads the posterior's spread"):
        pb.Agent(pb.Bayes(BETA, Pool(1), pb.rules.UCB()), n_arms=2)
    assert pb.Agent(pb.Bayes(BETA, Pool(1), pb.rules.Greedy()), n_arms=2).choose().prob == 1
    with pytest.warns(pb.HealthWarning, match="too few draws"):
        point = pb.fit(BETA, Pool(1), LOG)
    reason = pb.compare(point, reference=pb.fit(BETA, pb.Conjugate(), LOG))["reason"].item()
    assert "more different draws" in reason and "try " not in reason
    with pytest.warns(pb.HealthWarning, match="too few draws"):
        pb.simulate(TWO, {"p": pb.Bayes(BETA, Pool(5), pb.rules.UCB())}, steps=9, seeds=1)


def test_a_jit_round_extend_still_visits_only_the_new_rows():
    target, method = target_for(pb.models.Logistic(1, 1), 1, 1), pb.Laplace()
    reward = np.resize([0.0, 1, 1, 1], 1010)
    rows = pb.Rows(x=np.ones((1010, 1)), arm=np.zeros(1010, int), reward=reward, count=1000)
    state = method.refit(target, method.init(target, KEY), rows, KEY)
    spoilt = replace(rows, reward=np.where(np.arange(1010) < 1000, 0, reward), count=1010)
    after = jax.jit(method.extend)(target, state, spoilt, 1000, KEY)
    assert after.gaussian.centre == pytest.approx(np.log(3), abs=0.02)
    assert jax.jit(method.refit)(target, state, spoilt, KEY).gaussian.centre < -4


def test_a_wrapped_trial_keeps_the_trials_refusals():
    trial = pb.policies.Wrapper(pb.Trial(counts(2), looks=[100]))
    with pytest.raises(ValueError, match="first look is at 100"):
        pb.simulate(TWO, {"t": trial}, steps=50, seeds=1)
    with pytest.raises(ValueError, match="a trial that stops"):
        pb.replay(LOG, {"t": trial}, uniform=True)


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_a_log_density_has_second_derivatives(outer):
    target, x = target_for(pb.models.Logistic(1, 2), 1, 2), np.c_[np.ones(5), np.arange(5.0)]
    rows = pb.Rows(x=x, arm=np.zeros(5, int), reward=np.ones(5), count=4)
    theta = jnp.array([0.3, -0.2])
    p = jax.nn.sigmoid(x[:4] @ theta)
    expected = -(x[:4].T * p * (1 - p)) @ x[:4] - np.eye(2)
    assert np.allclose(outer(jax.grad(target.log_density))(theta, rows), expected, atol=1e-5)


@pytest.mark.slow
def test_a_large_network_is_refused_only_by_dense_methods():
    def network(x, arm, reward=None):
        inner = numpyro.sample("inner", dist.Normal(0, 0.1).expand([2, 1500]).to_event())
        outer = numpyro.sample("outer", dist.Normal(0, 0.1).expand([1500]).to_event())
        numpyro.sample("reward", dist.Normal(jnp.tanh(x @ inner) @ outer, 1), obs=reward)

    log = one_arm_log([2.0] * 50, np.ones((50, 2)))
    method = pb.SVI(AutoNormal, steps=400, learning_rate=0.01)
    fit = pb.fit(network, method, log, chains=2, draws=50, predictive=True)
    assert fit["posterior_predictive"]["reward"].mean() > 1
    with pytest.raises(ValueError, match="4,500 parameters; the limit is 4,000"):
        pb.fit(network, pb.Laplace(), log)


def test_a_users_gaussian_gets_exact_chances():
    class Given(pb.Inference):
        def init(self, target, key):
            return ()

        def refit(self, target, state, rows, key):
            return ()

        def draw(self, target, state, key):
            return self.posterior(target, state).draw(key)

        def posterior(self, target, state):
            covariance = jnp.array([[[2.0, 1], [1, 3]], [[1, -0.5], [-0.5, 2]]])
            return pb.posteriors.Gaussian(jnp.array([[1.0, 2], [0, 0]]), covariance)

    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0)
    agent = pb.Agent(pb.Bayes(pb.models.Logistic(2, 2), Given(), rule), n_arms=2, n_features=2)
    # The lead is 3, with a variance of 7 + 2.
    assert agent.choose([1, 1]).probs[0] == pytest.approx(0.84134, abs=1e-4)


def test_a_rule_that_reads_chances_follows_a_posteriors_own_draw_best():
    floored = pb.rules.Floored(pb.rules.Thompson(), 0.05)
    agent = pb.Agent(pb.Bayes(pb.models.BetaBernoulli(3), Last(), floored), n_arms=3)
    assert np.allclose(agent.choose().probs, [0.05, 0.05, 0.9])
    top_two = pb.Bayes(pb.models.BetaBernoulli(3), Last(), pb.rules.TopTwo(beta=0.8))
    assert pb.Agent(top_two, n_arms=3).choose().probs[2] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("method", [pb.Conjugate(), pb.Auto()], ids=["Conjugate", "Auto"])
def test_a_method_that_forwards_four_members_learns(method):
    policies = {"own": thompson(BETA, method, 1), "wrapped": thompson(BETA, Forwarding(method), 1)}
    runs = pb.simulate(pb.envs.Bernoulli([0.5, 0.4]), policies, steps=500, seeds=400)
    own, wrapped = runs["regret"].values[..., -1]
    assert_mean(wrapped - own, 0)
    assert wrapped.mean() < 12


def test_a_wrapper_keeps_a_methods_refusals_and_health():
    hierarchy = pb.models.Hierarchical(2, 0, scale=None)
    for model, method, message in (
        (hierarchy, pb.Laplace(), "is learned"),
        (pb.models.Ordinal(3, 0), pb.EP(), "one linear predictor"),
        (pb.models.Logistic(2, 0), pb.Conjugate(), "use Laplace or NUTS"),
        (pb.models.Logistic(2, 0), pb.NestedLaplace(), "no learned scale"),
    ):
        with pytest.raises(ValueError, match=message):
            pb.Agent(thompson(model, Forwarding(method)), n_arms=model.n_arms)
    with pytest.warns(pb.HealthWarning, match="failed fits"):
        pb.fit(BETA, Forwarding(pb.Laplace(max_steps=1)), LOG)


@pytest.mark.slow
def test_a_wrapper_of_svi_fits_as_long_as_svi_does():
    def model(x, arm, reward=None):
        theta = numpyro.sample("theta", dist.Normal(0, 30))
        numpyro.sample("reward", dist.Normal(theta + 0 * arm, 1), obs=reward)

    fit = pb.fit(model, Forwarding(pb.SVI(AutoNormal)), one_arm_log([20.0] * 4))
    draws = fit["posterior"]["theta"]
    assert [draws.mean(), draws.std()] == pytest.approx([20, 0.5], abs=0.1)


@pytest.mark.parametrize(
    ("model", "parent"),
    [(BETA, pb.posteriors.Betas), (pb.models.Logistic(2, 0), pb.posteriors.Gaussian)],
    ids=["Betas", "Gaussian"],
)
def test_a_posteriors_own_draw_is_never_passed_over(model, parent):
    class Noise(parent):
        def draw(self, key):
            return jax.random.normal(key, [2])

    class Noisy(pb.Conjugate if model is BETA else pb.Laplace):
        def posterior(self, target, state):
            usual = super().posterior(target, state)
            is_beta = model is BETA
            return (
                Noise(usual.alpha, usual.beta) if is_beta else Noise(usual.mean, usual.covariance)
            )

    rules = {"draws": pb.rules.Thompson(), "chances": pb.rules.Proportional(power=1)}
    policies = {name: pb.Bayes(model, Noisy(), rule) for name, rule in rules.items()}
    runs = pb.simulate(pb.envs.Bernoulli([0.1, 0.9]), policies, steps=50, seeds=16)
    for regret in runs["regret"][..., -1]:
        assert_mean(regret, 20)


@pytest.mark.parametrize(("rule", "needed"), [(pb.rules.UCB(), 128), (pb.rules.IDS(), 1024)])
def test_a_jit_round_init_keeps_the_number_of_draws(rule, needed):
    class Jitted(pb.NUTS):
        def init(self, target, key):
            return jax.jit(super().init)(target, key)

    policy = pb.Bayes(pb.models.Logistic(2, 0), Jitted(), rule)
    state = policy.init(pb.Problem(n_arms=2, n_features=0, capacity=10), KEY)
    assert policy.posterior(state).most_draws == needed


def test_a_wrapper_has_its_policys_settings_however_it_is_built():
    @dataclass(frozen=True)
    class Plain(pb.policies.Wrapper):
        policy: pb.Policy

    class Early(pb.policies.Wrapper):
        def __init__(self, policy):
            self.refit_every = 7
            super().__init__(policy)

    assert Plain(thompson(BETA)).refit_every == 10 and not Plain(pb.policies.Fixed(0)).learns
    assert Early(thompson(BETA)).refit_every == 7


def test_posteriors_are_pytrees_with_public_fields():
    covariance = jnp.array([[2.0, 1], [1, 3]])
    same = jax.jit(lambda posterior: posterior)
    gaussian = same(pb.posteriors.Gaussian(jnp.array([1.0, 2]), covariance))
    assert gaussian.mean.tolist() == [1, 2] and np.allclose(gaussian.covariance, covariance)
    blocks = same(pb.posteriors.Gaussian(jnp.ones((3, 2)), jnp.stack([covariance] * 3)))
    assert blocks.mean.shape == (3, 2) and np.allclose(blocks.covariance, covariance[None])
    root = jnp.array([[[1.0]], [[2.0]]])
    swapped = pb.posteriors.Gaussian(jnp.array([[5.0], [7.0]]), root=root, order=(1, 0))
    assert swapped.mean.tolist() == [7, 5] and swapped.covariance.tolist() == [[4, 0], [0, 1]]
    assert same(pb.posteriors.Betas(jnp.ones(2), jnp.full(2, 3.0))).beta.tolist() == [3, 3]
    assert same(pb.posteriors.Particles(jnp.eye(2))).weights.tolist() == [0.5, 0.5]
