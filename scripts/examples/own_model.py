"""Your own model: arms that pay Poisson counts, at a rate that depends on the context."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import pp_bandits as pb

N_ARMS = 3


def counts(x, arm, reward=None):
    prior = dist.Normal(0, 0.5).expand([N_ARMS, x.shape[1]]).to_event()
    w = numpyro.sample("w", prior, infer={"event_dims": ["arm", "feature"]})
    numpyro.sample("reward", dist.Poisson(jnp.exp((w[arm] * x).sum(-1))), obs=reward)


if __name__ == "__main__":
    env = pb.envs.FromPrior(counts, n_arms=N_ARMS, n_features=2)
    policy = pb.Bayes(counts, pb.Laplace(), pb.rules.Thompson(), refit_every=10)
    runs = pb.simulate(
        env, {"thompson": policy, "uniform": pb.policies.Uniform()}, steps=500, seeds=32
    )
    print(pb.metrics.regret(runs)[["mean", "se"]].reset_coords(drop=True).to_dataframe())
