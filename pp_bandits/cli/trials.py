"""Design an adaptive trial, and estimate the arms' values from the log of one."""

import argparse

import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.cli.options import Options
from pp_bandits.cli.report import Report, policy_data
from pp_bandits.core import validate
from pp_bandits.plots.digits import counted, given
from pp_bandits.plots.studies import arm_values

STEPS, SEEDS, LOOKS = 2000, 10_000, 10


def design(options: Options, args: argparse.Namespace) -> Report:
    env = pb.envs.Bernoulli(args.means)
    steps = options.steps or (args.looks[-1] if args.looks else STEPS)
    looks = args.looks or sorted({-(-steps * look // LOOKS) for look in range(1, LOOKS + 1)})
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=args.floor)
    policy = pb.Bayes(pb.models.BetaBernoulli(env.n_arms), pb.Conjugate(), rule)
    thresholds = {"superiority": args.superiority, "inferiority": args.inferiority}
    trial = {"trial": pb.Trial(policy, looks=looks, **thresholds)}
    runs = options.simulate(env, trial, steps, SEEDS, record_every=steps, delay=args.delay)
    found = pb.metrics.trial(runs).sel(policy="trial", drop=True).reset_coords(drop=True)
    names = {"se": "mean se", "lower": "95% from", "upper": "to"}
    table = found.to_dataframe().rename(columns=names)
    table = table.rename(index=lambda quantity: quantity.replace("share of", "share of arm"))
    means = ", ".join(map(given, args.means))
    data = policy_data(runs) | {"trial": found.to_dataframe().to_dict("index")}
    return Report(
        f"{counted(runs.sizes['seed'], 'trial')} of arms with means {means}: at most "
        f"{counted(steps, 'patient')}, {counted(len(looks), 'look')} from "
        f"{counted(looks[0], 'outcome')} on, a delay of {counted(args.delay, 'patient')} and a "
        f"floor of {given(args.floor)}. An arm is dropped when its chance of being best is under "
        f"{given(args.inferiority)}, and wins when that chance is over {given(args.superiority)}. "
        "Its last rivals are dropped only when each is under 1 minus that. ± is a standard error.",
        tables={
            "trial_outcomes": ("Shares of trials and of patients", table.drop(index="size")),
            "trial_size": ("Patients enrolled", table.loc[["size"]]),
        },
        figures={"trial_outcomes": pb.plots.trial(runs)},
        data=data,
    )


def estimates(log: xr.Dataset, source: str, bounds: list[float]) -> Report:
    found = pb.estimate(log, bounds=tuple(bounds))  # type: ignore[arg-type]
    interval = {"lower": "95% from", "upper": "to"}
    arms = found[["pulls", "value", "lower", "upper"]].to_dataframe()
    leader = str(arms["value"].idxmax())
    lead = found.sel(arm=leader, drop=True).drop_sel(versus=leader)
    ends = {"difference": "", "lower": "_lower", "upper": "_upper"}
    leads = pd.DataFrame({name: lead[f"difference{end}"].to_pandas() for name, end in ends.items()})
    beaten = leads["lower"] > 0
    findings, ahead = [], f"Arm {leader!r} is clearly ahead of"
    level = f"This log does not separate arm {leader!r} from"
    for start, which in ((ahead, beaten), (level, ~beaten)):
        if others := leads.index[which].tolist():
            findings.append(f"{start} arm{'s' * (len(others) > 1)} {validate.listing(others)}.")
    findings += ["Each interval is at 95% by itself, with no allowance for the number of them."]
    report = Report(
        f"{source}: {counted(found.attrs['rows'], 'decision')}. Each interval holds under adaptive "
        f"allocation and at any stopping time, provided that {found.attrs['assumes']}.",
        figures={"estimate_arms": arm_values(found, f"Arms valued on {source}")},
        results={"estimate": found},
        findings=findings,
        data={"arms": arms.to_dict("index"), "leader": leader, "leads": leads.to_dict("index")},
    )
    report.data["assumes"] = found.attrs["assumes"]
    report.table("estimate_arms", "Mean reward", arms.rename(columns=interval))
    title = f"The lead of arm {leader!r} over each other arm"
    report.table("estimate_differences", title, leads.rename(columns=interval))
    return report
