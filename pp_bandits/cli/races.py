"""Does the method change the regret? Thompson with each, over many seeds."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

import pp_bandits as pb
from pp_bandits.cli.dose import NUTS_SEEDS, SEEDS, Patients
from pp_bandits.cli.options import METHODS, Options, announce, spacing
from pp_bandits.cli.report import Report, columns, policy_data, ranking, regret_table
from pp_bandits.core.numerals import counted
from pp_bandits.plots.curves import setting
from pp_bandits.plots.studies import headline, race

RARE_MEANS = [0.1] + [0.01] * 9
RARE_STEPS = 2000
RARE_SEEDS = 48
PRIOR_SDS = (1, 2, 5, 10)


def add_race(
    report: Report, options: Options, people: Patients, racers: dict[str, pb.Policy], stem: str
) -> None:
    """The last of the racers is exact."""
    announce("racing Thompson with each method")
    env = people.env
    steps = options.steps or people.steps
    exact = list(racers)[-1]
    seeds = options.seed_range(SEEDS if stem == "compare" and not options.model else NUTS_SEEDS)
    every = spacing(env, steps, len(seeds))
    # One run of each compiles them side by side, and outside the race's times.
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        pb.simulate(env, racers, steps=steps, seeds=seeds[:1], record_every=every)
    seconds = {}
    each = []
    for name, policy in racers.items():
        started = time.perf_counter()
        runs = pb.simulate(
            env,
            {name: policy},
            steps=steps,
            seeds=seeds,
            record_every=every,
            progress=options.progress,
        )
        seconds[name] = time.perf_counter() - started
        each.append(runs)
    both = xr.merge(each, join="outer", compat="no_conflicts").sel(policy=list(racers))
    extra = columns(pb.metrics.paired_regret(both, baseline=exact), f"over {exact}")
    table = regret_table(both).join(extra).assign(seconds=pd.Series(seconds))
    title = f"Regret of Thompson with each method: {counted(len(seeds), 'paired run')}"
    report.table(f"{stem}_race", title, table)
    title = f"Thompson with each method, on {people.label}"
    report.figures[f"{stem}_race"] = race(both, seconds, title)
    report.findings += ranking(both, list(racers))
    report.data |= policy_data(both) | {"race_seconds": seconds}


def add_errors(
    report: Report,
    options: Options,
    people: Patients,
    policy: dict[str, pb.Policy],
    at: Sequence[int],
    stem: str,
) -> None:
    (name,) = policy
    steps = options.steps or people.steps
    seeds = options.seed_range(NUTS_SEEDS)
    announce(f"holding {name} in each run against NUTS")
    runs = pb.assess(
        people.env,
        policy,
        seeds=seeds,
        at=at,
        steps=steps,
        record_every=steps,
        progress=options.progress,
    )
    shifts = pb.metrics.errors(runs, by_arm=True).sel(policy=name, quantity="worst shift")
    whole = pb.metrics.errors(runs).sel(policy=name, quantity=["choices changed", "trusted"])
    table = columns(shifts, "shift", "checkpoint").join(columns(whole, rows="checkpoint"))
    title = f"The posterior that {name} acted on, against NUTS: {counted(len(seeds), 'run')}"
    report.table(f"{stem}_seeds", title, table)
    title = f"The error of the posterior that was acted on, for {people.label}"
    report.figures[f"{stem}_seeds"] = pb.plots.errors(runs, title=title)
    report.results[f"{stem}_seeds"] = runs
    report.data["over_seeds"] = pb.metrics.table(runs).to_dict("records")


def add_rare_rewards(report: Report, options: Options) -> None:
    def study(prior_sd: float) -> tuple[pb.Environment, dict[str, pb.Policy]]:
        model = pb.models.Logistic(len(RARE_MEANS), 0, prior_scale=prior_sd)
        policies = {
            name: replace(options, inference=name).learners(model)["thompson"]
            for name in ("laplace", "ep", "smc")
        }
        return pb.envs.Bernoulli(RARE_MEANS), policies

    announce("racing them on rare rewards")
    steps = min(options.steps or RARE_STEPS, RARE_STEPS)
    seeds = options.seed_range(RARE_SEEDS)
    runs = pb.sweep(
        study,
        {"prior_sd": PRIOR_SDS},
        seeds=seeds,
        steps=steps,
        record_every=steps,
        progress=options.progress,
    )
    regret = pb.metrics.regret(runs)
    about = f"{setting(runs)}; the best pays 10%, the rest 1%"
    report.table(
        "compare_rare", f"Regret with rare rewards: {about}", columns(regret, rows="prior_sd")
    )
    report.data["rare_rewards"] = pb.metrics.table(runs, baseline="smc").to_dict("records")
    ratio = regret["mean"].sel(policy="laplace") / regret["mean"].sel(policy="smc")
    report.findings.append(
        f"With rare rewards, laplace has {ratio.values[0]:.1f} times the regret of smc at a prior "
        f"sd of {PRIOR_SDS[0]}, and {ratio.values[-1]:.1f} times at {PRIOR_SDS[-1]}."
    )
    model = pb.models.Logistic(1, 0, prior_scale=5)
    log = pb.as_log(arm=np.zeros(20), reward=np.zeros(20), n_arms=1)
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        fits = {name: pb.fit(model, METHODS[name], log, draws=4000) for name in ("laplace", "smc")}
    report.figures["compare_rare"] = headline(regret, fits, special.logit(RARE_MEANS[0]), about)
