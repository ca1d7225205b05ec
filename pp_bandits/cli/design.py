"""The operating characteristics of a trial's design, in one scenario or several."""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.cli.options import Options, announce
from pp_bandits.cli.report import Report, columns, policy_data
from pp_bandits.core import validate
from pp_bandits.plots.digits import counted, given, measured

STEPS, SEEDS, LOOKS = 2000, 10_000, 10
SEARCHED = (0.6, 0.99999)


def study(options: Options, args: argparse.Namespace) -> Report:
    steps = options.steps or (args.looks[-1] if args.looks else STEPS)
    looks = args.looks or sorted({-(-steps * look // LOOKS) for look in range(1, LOOKS + 1)})
    scenarios, findings, data = _scenarios(args), [], {}
    superiority = _one_or_each(args.superiority or [0.99])
    if args.calibrate is not None:
        found = _calibrated(options, args, next(iter(scenarios.values())), looks, steps)
        superiority, rate = (
            found["value"].item(),
            measured(found["rate"].item(), found["se"].item()),
        )
        findings.append(
            f"A superiority of {given(superiority)} gives a winner in {rate} of fresh trials of "
            f"the first scenario (95% interval {found['lower']:.4f} to {found['upper']:.4f})."
        )
        data["calibration"] = {
            name: found[name].item() for name in ("value", "rate", "lower", "upper")
        }
    trial, each = _trial(args, looks, superiority), []
    for at, env in enumerate(scenarios.values()):
        folder = options.checkpoint
        own = replace(options, checkpoint=folder / f"scenario-{at}" if folder and at else folder)
        each.append(
            own.simulate(env, {"trial": trial}, steps, SEEDS, record_every=steps, delay=args.delay)
        )
    parts = [one.drop_vars(["x", "best_arm"]) for one in each]
    runs = xr.concat(parts, "policy").assign_coords(policy=list(scenarios))
    found = pb.metrics.trial(runs).reset_coords(drop=True)
    by_scenario = {name: found.sel(policy=name, drop=True).to_dataframe() for name in scenarios}
    data["scenarios"] = {name: own.to_dict("index") for name, own in by_scenario.items()}
    data |= policy_data(each[0]) | {"trial": next(iter(data["scenarios"].values()))}

    table = columns(found, rows="quantity")
    if len(scenarios) == 1:
        names = {"se": "mean se", "lower": "95% from", "upper": "to"}
        table = pd.concat(by_scenario.values()).rename(columns=names)
    table = table.rename(index=lambda quantity: quantity.replace("share of", "share of arm"))
    is_size, is_error = table.index.str.startswith("size"), table.index.isin(["bias", "rmse"])
    report = Report(
        f"{counted(runs.sizes['seed'], 'trial')} of arms with means {'; '.join(scenarios)}: at "
        f"most {counted(steps, 'patient')}, {counted(sum(n <= steps for n in looks), 'look')} from "
        f"{counted(looks[0], 'outcome')} on, a delay of {counted(args.delay, 'patient')}, a power "
        f"of {given(args.power)} and a floor of {_listed(args.floor)}. {_rules(trial)} ± is a "
        "standard error.",
        figures={"trial_outcomes": pb.plots.trial(runs)},
        findings=findings,
        data=data,
    )
    report.table("trial_outcomes", "Shares of trials and of patients", table[~is_size & ~is_error])
    report.table("trial_size", "Patients enrolled: the mean, and percentiles", table[is_size])
    report.table("trial_estimate", "The error of the chosen arm's estimate", table[is_error])
    return report


def _scenarios(args: argparse.Namespace) -> dict[str, pb.Environment]:
    n_arms, found = len(args.means[0]), dict[str, pb.Environment]()
    if any(len(means) != n_arms for means in args.means):
        raise ValueError(f"every --means needs {n_arms} entries, as the first has")
    if not args.sds and (np.min(args.means) < 0 or np.max(args.means) > 1):
        raise ValueError("--means must be from 0 to 1; for a continuous outcome, give --sds")
    names = validate.names("--arms", args.arms, n_arms, "")
    for means in args.means:
        named, noise = dict(zip(names, means, strict=True)), _one_or_each(args.sds or [1])
        env = pb.envs.Gaussian(named, noise=noise) if args.sds else pb.envs.Bernoulli(named)
        found[_listed(means)] = env
    return found


def _trial(args: argparse.Namespace, looks: list[int], superiority: Any) -> pb.Trial:
    n_arms, control = len(args.means[0]), args.control
    model = pb.models.Normal(n_arms) if args.sds else pb.models.BetaBernoulli(n_arms)
    rule = pb.rules.Floored(pb.rules.Proportional(power=args.power), _one_or_each(args.floor))
    if control and args.arms:
        matches = [name for name in args.arms if name.casefold() == control.casefold()]
        by_position = int(control) if control.isdecimal() else control
        control = matches[0] if len(matches) == 1 else by_position
    margins = {}
    for name in ("futility", "equivalence"):
        if numbers := getattr(args, name):
            if len(numbers) < 2:
                raise ValueError(f"--{name} needs a margin and a probability, such as 0.05,0.9")
            margins[name] = numbers[0], _one_or_each(numbers[1:])
    # A control wins when its rivals are dropped, so a calibration must move both thresholds.
    usual = 0.01 if args.calibrate is None else round(1 - superiority, 12)
    limits = {"superiority": superiority, "inferiority": _one_or_each(args.inferiority or [usual])}
    policy = pb.Bayes(model, pb.Conjugate(), rule)
    return pb.Trial(policy, looks=looks, control=control, **limits, **margins)


def _calibrated(
    options: Options, args: argparse.Namespace, null: pb.Environment, looks: list[int], steps: int
) -> xr.Dataset:
    if args.superiority:
        raise ValueError("--calibrate finds --superiority, so give only one of them")
    means, control = args.means[0], _trial(args, looks, SEARCHED[1]).control
    if means.count(max(means)) < 2:
        raise ValueError("--calibrate needs the first --means to be a null, with no one best arm")
    by_arm: dict[Any, float] = dict(zip(null.arm_names or (), means, strict=True)) | dict(
        enumerate(means)
    )
    if by_arm.get(control, np.inf) < max(means):
        raise ValueError("--calibrate needs the first --means to be a null: the control is beaten")
    announce("calibrating superiority")

    def design(value: float) -> tuple[pb.Environment, dict[str, pb.Policy]]:
        return null, {"trial": _trial(args, looks, value)}

    sizes: dict[str, Any] = {"steps": steps, "seeds": options.seeds or SEEDS, "delay": args.delay}
    return pb.calibrate(design, between=SEARCHED, target=args.calibrate, **sizes)


def _rules(trial: pb.Trial) -> str:
    low, high = _listed(trial.inferiority), _listed(trial.superiority)
    if trial.control is None:
        text = (
            f"An arm is dropped when its chance of being best is under {low}, and wins when that "
            f"chance is over {high}. Its last rivals are dropped only when each is under 1 "
            "minus that."
        )
    else:
        text = (
            f"An arm is dropped when its chance of beating the control, arm {trial.control}, is "
            f"under {low}, and takes its place when that chance is over {high}."
        )
    for name in ("futility", "equivalence"):
        if margin := getattr(trial, name):
            size, chance = map(_listed, margin)
            text += f" For {name}, the margin is {size} and the chance {chance}."
    return text


def _one_or_each(numbers: list[float]) -> Any:
    return numbers[0] if len(numbers) == 1 else numbers


def _listed(numbers: Any) -> str:
    return ", ".join(map(given, np.atleast_1d(numbers).tolist()))
