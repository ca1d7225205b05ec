"""An adaptive trial: outcomes come 100 patients late, and no open arm gets under a fifth."""

import pp_bandits as pb

rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.2)
policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), rule)
trial = pb.Trial(policy, looks=range(300, 2001, 100), superiority=0.99, inferiority=0.01)
env = pb.envs.Bernoulli([0.25, 0.25, 0.32])
runs = pb.simulate(env, {"design": trial}, steps=2000, seeds=2000, delay=100)
print(pb.metrics.trial(runs)[["mean", "se"]].reset_coords(drop=True).to_dataframe())
print(pb.estimate(runs.sel(policy="design", seed=0))[["value", "lower", "upper"]].to_dataframe())
