"""The benchmark's rows for each rule's regret."""

from timing import Row, mean_and_se

import pp_bandits as pb

RULES = "Greedy", "EpsilonGreedy", "UCB", "BayesUCB", "Thompson", "IDS"


def regrets(name: str) -> Row:
    rule, arms, row = getattr(pb.rules, name)(), pb.models.BetaBernoulli(10), {"rule": name}
    studies = {
        "ten arms": (
            pb.envs.FromPrior(arms, n_arms=10),
            pb.Bayes(arms, pb.Conjugate(), rule),
            1000,
            1000,
        )
    }
    for model in (pb.models.Logistic(3, 6), pb.models.Ordinal(3, 6)):
        policy = pb.Bayes(model, pb.Laplace(), rule, refit_every=10)
        studies[f"{type(model).__name__} dose"] = pb.envs.Dose(), policy, 5000, 128
    for label, (env, policy, steps, seeds) in studies.items():
        runs = pb.simulate(env, {name: policy}, steps=steps, seeds=seeds, record_every=steps)
        final = runs["regret"].values.ravel()
        row[label] = f"{mean_and_se(final)} ({final.max():.0f})"
    return row


ROWS = [(regrets, name) for name in RULES]
