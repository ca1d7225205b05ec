"""Your own inference method: Laplace, corrected by importance resampling."""

import jax
import jax.numpy as jnp

import pp_bandits as pb


class Resampled(pb.Inference):
    proposal = pb.Laplace(exact=True)
    n_draws = 4000

    def lanes(self, target):
        return 1  # One run's draws already fill a core.

    def init(self, target, key):
        draws = jnp.zeros((self.n_draws, target.size))
        return self.proposal.init(target, key), draws, jnp.ones(self.n_draws).cumsum()

    def refit(self, target, state, rows, key):
        fit_key, draw_key = jax.random.split(key)
        gaussian = self.proposal.refit(target, state[0], rows, fit_key)
        draws = self.proposal.draws(target, gaussian, draw_key, self.n_draws)

        def log_weight(theta):
            return target.log_density(theta, rows) - self.proposal.log_prob(target, gaussian, theta)

        return gaussian, draws, jax.nn.softmax(jax.vmap(log_weight)(draws)).cumsum()

    def draw(self, target, state, key):
        _, draws, cumulative = state
        return draws[jnp.searchsorted(cumulative, jax.random.uniform(key) * cumulative[-1])]

    def health(self, state):
        return self.proposal.health(state[0])


model = pb.models.Logistic(n_arms=3, n_features=6)
policy = pb.Bayes(model, Resampled(), pb.rules.Thompson(), refit_every=20)
log = pb.simulate(pb.envs.Dose(), {"thompson": policy}, steps=200, seeds=1)
reference = pb.fit(model, pb.NUTS(), log)
shifts = {}
for method in (pb.Laplace(), Resampled()):
    report = pb.compare(pb.fit(model, method, log), reference=reference)
    shifts[type(method).__name__] = float(abs(report["mean_shift"]).max())
print("Worst shift of a mean, in NUTS's sds:", shifts)
