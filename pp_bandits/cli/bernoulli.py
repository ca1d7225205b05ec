"""Five policies on Bernoulli arms."""

from collections.abc import Sequence

import numpy as np

import pp_bandits as pb
from pp_bandits.cli.options import Options, checkpoints, recorded
from pp_bandits.cli.report import Report, columns, policy_data, ranking, regret_table
from pp_bandits.core.numerals import counted, given, last_place, rounded
from pp_bandits.plots.studies import beta_posteriors

MEANS = (0.60, 0.20, 0.40, 0.15, 0.30, 0.50, 0.25, 0.45, 0.35, 0.90)
STEPS = 2000
SEEDS = 20_000


def policies(n_arms: int) -> dict[str, pb.Policy]:
    return {
        "greedy": pb.policies.Greedy(),
        "epsilon": pb.policies.EpsilonGreedy(epsilon=0.1),
        "decaying": pb.policies.EpsilonGreedy(epsilon=0.02, decay=True),
        "ucb": pb.policies.UCB1(),
        "thompson": pb.Bayes(pb.models.BetaBernoulli(n_arms), pb.Conjugate(), pb.rules.Thompson()),
        "oracle": pb.policies.Oracle(),
    }


def study(options: Options, means: Sequence[float] = MEANS) -> Report:
    env = pb.envs.Bernoulli(means)
    known = policies(env.n_arms)
    chosen = options.chosen(known) | {"oracle": known["oracle"]}
    runs = options.simulate(env, chosen, STEPS, SEEDS)
    steps = runs.attrs["steps"]
    learners = [name for name in chosen if name != "oracle"]

    edges = recorded(runs, [steps - 100])[-2:]
    last = edges[1] - edges[0]
    best = columns(pb.metrics.best_arm_share(runs, edges=edges).squeeze("window"), "best arm")
    table = regret_table(runs).join([best, columns(pb.metrics.stuck(runs, last=last), "stuck")])
    report = Report(
        f"{env.n_arms} Bernoulli arms with means {', '.join(map(given, means))}: "
        f"{counted(len(runs['seed']), 'run')} of {counted(steps, 'step')}. ± is a standard error.",
        findings=ranking(runs, learners),
        data=policy_data(runs),
    )
    title = f"Regret; the best arm's share of the last {counted(last, 'step')}; the share of runs"
    report.table("bernoulli_regret", f"{title} in which that is under half", table)
    for name in learners:
        if (stuck := table.at[name, "stuck"]) >= 0.01:
            mean, se, median = table.loc[name, ["expected", "expected se", "median"]]
            place = last_place(mean, se)
            report.findings.append(
                f"{name} ends on a worse arm in {stuck:.1%} of runs. Over all runs, its mean "
                f"regret is {rounded(mean, place)}, and its median {rounded(median, place)}."
            )

    shown = runs.isel(policy=slice(-1)) if learners and list(chosen)[-1] == "oracle" else runs
    report.figures["fig1_regret_comparison"] = pb.plots.regret(shown)
    report.figures["fig2_optimal_arm_selection"] = pb.plots.best_arm_share(shown)
    if isinstance(thompson := chosen.get("thompson"), pb.Bayes):
        log = options.first_run(env, thompson, steps)
        fit = pb.fit(thompson.model, thompson.inference, log, at=checkpoints(steps, (50, 500)))
        # The runner-up, a poor arm and the best.
        by_mean = np.argsort(means, kind="stable")
        arms = sorted({int(by_mean[at]) for at in (max(-2, -len(means)), len(means) // 4, -1)})
        report.figures["fig3_thompson_posterior"] = beta_posteriors(fit, arms, means)
    return report
