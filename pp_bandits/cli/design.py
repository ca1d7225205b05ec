"""The operating characteristics of a trial's design, in one scenario or several."""

import argparse
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import pp_bandits as pb
from pp_bandits.cli.options import Options, announce
from pp_bandits.cli.report import Json, Report, columns, policy_data
from pp_bandits.core import validate
from pp_bandits.decide.protocol import ByLook
from pp_bandits.plots.digits import counted, given, measured

STEPS = 2000
SEEDS = 10_000
LOOKS = 10
SEARCHED = (0.6, 0.99999)


def study(options: Options, args: argparse.Namespace) -> Report:
    steps = options.steps or (args.looks[-1] if args.looks else STEPS)
    looks = args.looks or sorted({-(-steps * look // LOOKS) for look in range(1, LOOKS + 1)})
    scenarios = _scenarios(args)
    findings = []
    data: Json = {}
    superiority = _one_or_each(args.superiority or [0.99])
    if args.calibrate is not None:
        null = next(iter(scenarios.values()))
        calibration = _calibrated(options, args, null, looks, steps)
        superiority = calibration["value"].item()
        findings.append(_about_calibration(calibration))
        kept = "value", "rate", "lower", "upper"
        data["calibration"] = {name: calibration[name].item() for name in kept}

    trial = _trial(args, looks, superiority)
    studies = [
        _for_scenario(options, at).simulate(
            env, {"trial": trial}, steps, SEEDS, record_every=steps, delay=args.delay
        )
        for at, env in enumerate(scenarios.values())
    ]
    parts = [one.drop_vars(["x", "best_arm"]) for one in studies]
    runs = xr.concat(parts, "policy").assign_coords(policy=list(scenarios))
    summary = pb.metrics.trial(runs).reset_coords(drop=True)
    by_scenario = {name: summary.sel(policy=name, drop=True).to_dataframe() for name in scenarios}
    data["scenarios"] = {name: frame.to_dict("index") for name, frame in by_scenario.items()}
    data |= policy_data(studies[0]) | {"trial": next(iter(data["scenarios"].values()))}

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
    _add_tables(report, summary, by_scenario)
    return report


def _about_calibration(calibration: xr.Dataset) -> str:
    rate = measured(calibration["rate"].item(), calibration["se"].item())
    return (
        f"A superiority of {given(calibration['value'].item())} gives a winner in {rate} of fresh "
        f"trials of the first scenario (95% interval {calibration['lower']:.4f} to "
        f"{calibration['upper']:.4f})."
    )


def _for_scenario(options: Options, position: int) -> Options:
    """A checkpoint folder holds one study, so each scenario after the first has its own."""
    if options.checkpoint and position:
        return replace(options, checkpoint=options.checkpoint / f"scenario-{position}")
    return options


def _add_tables(report: Report, summary: xr.Dataset, by_scenario: dict[str, pd.DataFrame]) -> None:
    if len(by_scenario) == 1:
        names = {"se": "mean se", "lower": "95% from", "upper": "to"}
        table = pd.concat(by_scenario.values()).rename(columns=names)
    else:
        table = columns(summary, rows="quantity")
    table = table.rename(index=lambda quantity: quantity.replace("share of", "share of arm"))
    is_size = table.index.str.startswith("size")
    is_error = table.index.isin(["bias", "rmse"])
    report.table("trial_outcomes", "Shares of trials and of patients", table[~is_size & ~is_error])
    report.table("trial_size", "Patients enrolled: the mean, and percentiles", table[is_size])
    report.table("trial_estimate", "The error of the chosen arm's estimate", table[is_error])


def _scenarios(args: argparse.Namespace) -> dict[str, pb.Environment]:
    n_arms = len(args.means[0])
    scenarios: dict[str, pb.Environment] = {}
    if any(len(means) != n_arms for means in args.means):
        raise ValueError(f"every --means needs {n_arms} entries, as the first has")
    if not args.sds and (np.min(args.means) < 0 or np.max(args.means) > 1):
        raise ValueError("--means must be from 0 to 1; for a continuous outcome, give --sds")
    names = validate.names("--arms", args.arms, n_arms, "")
    for means in args.means:
        named = dict(zip(names, means, strict=True))
        noise = _one_or_each(args.sds or [1])
        env = pb.envs.Gaussian(named, noise=noise) if args.sds else pb.envs.Bernoulli(named)
        scenarios[_listed(means)] = env
    return scenarios


def _trial(args: argparse.Namespace, looks: list[int], superiority: ByLook) -> pb.Trial:
    n_arms = len(args.means[0])
    control = args.control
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
    usual = 0.01 if args.calibrate is None else round(1 - cast(float, superiority), 12)
    inferiority = _one_or_each(args.inferiority or [usual])
    policy = pb.Bayes(model, pb.Conjugate(), rule)
    return pb.Trial(
        policy,
        looks=looks,
        control=control,
        superiority=superiority,
        inferiority=inferiority,
        **margins,
    )


def _calibrated(
    options: Options, args: argparse.Namespace, null: pb.Environment, looks: list[int], steps: int
) -> xr.Dataset:
    if args.superiority:
        raise ValueError("--calibrate finds --superiority, so give only one of them")
    means = args.means[0]
    control = _trial(args, looks, SEARCHED[1]).control
    if means.count(max(means)) < 2:
        raise ValueError("--calibrate needs the first --means to be a null, with no one best arm")
    # A control is given by its position or by its name.
    by_arm: dict[int | str | None, float] = dict(enumerate(means))
    by_arm.update(zip(null.arm_names or (), means, strict=True))
    if by_arm.get(control, np.inf) < max(means):
        raise ValueError("--calibrate needs the first --means to be a null: the control is beaten")
    announce("calibrating superiority")

    def design(value: float) -> tuple[pb.Environment, dict[str, pb.Policy]]:
        return null, {"trial": _trial(args, looks, value)}

    seeds = options.seeds or SEEDS
    return pb.calibrate(
        design, between=SEARCHED, target=args.calibrate, steps=steps, seeds=seeds, delay=args.delay
    )


def _rules(trial: pb.Trial) -> str:
    low = _listed(trial.inferiority)
    high = _listed(trial.superiority)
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


def _one_or_each(numbers: list[float]) -> ByLook:
    return numbers[0] if len(numbers) == 1 else numbers


def _listed(numbers: ArrayLike) -> str:
    return ", ".join(map(given, np.atleast_1d(numbers).tolist()))
