"""A BlackJAX sampler in the loop, assessed beside Laplace on rare rewards."""

import blackjax

import pp_bandits as pb

mala = pb.MCMC(lambda log_density: blackjax.mala(log_density, 0.1), draws_per_refit=128)
env, model = pb.envs.Bernoulli([0.1, 0.01, 0.01]), pb.models.Logistic(3, 0, prior_scale=5)
policies = {
    name: pb.Bayes(model, method, pb.rules.Thompson(), refit_every=10)
    for name, method in {"mala": mala, "laplace": pb.Laplace()}.items()
}
runs = pb.assess(env, policies, steps=500, seeds=32, at=[100, 500], reference=pb.SMC())
print(pb.metrics.table(runs, baseline="mala").round(3).to_string())
