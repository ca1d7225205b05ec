"""The operating characteristics of a trial's design, in one scenario or several."""

import argparse
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import pp_bandits as pb
from pp_bandits.cli.options import Options, announce
from pp_bandits.cli.report import Json, Report, columns, policy_data
from pp_bandits.core import validate
from pp_bandits.core.numerals import counted, given, measured
from pp_bandits.decide.protocol import Arm, ByLook, position_of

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
    threshold = None
    if args.calibrate is not None:
        null = next(iter(scenarios.values()))
        calibration = _calibrated(options, args, null, looks, steps)
        threshold = calibration["value"].item()
        findings.append(_about_calibration(calibration, args))
        kept = "value", "rate", "lower", "upper"
        data["calibration"] = {name: calibration[name].item() for name in kept}

    trial = _trial(args, looks, threshold)
    studies = [
        _for_scenario(options, at).simulate(
            env, {"trial": trial}, steps, SEEDS, record_every=steps, delay=args.delay
        )
        for at, env in enumerate(scenarios.values())
    ]
    parts = [one.drop_vars(["x", "best_arm", "lai_robbins"], errors="ignore") for one in studies]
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


def _about_calibration(calibration: xr.Dataset, args: argparse.Namespace) -> str:
    rate = measured(calibration["rate"].item(), calibration["se"].item())
    setting = "A first criterion's probability" if args.success else "A superiority"
    error = "a winner" if args.control is None else "a false success"
    return (
        f"{setting} of {given(calibration['value'].item())} gives {error} in {rate} of fresh "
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
    table = table.dropna(how="all")
    is_of_an_arm = table.index.str.contains(" of ")
    table = table.rename(index=lambda quantity: quantity.replace(" of ", " of arm ", 1))
    is_size = table.index.str.startswith("size")
    is_error = table.index.isin(["bias", "rmse"])
    is_closing = is_of_an_arm & ~is_size & ~table.index.str.startswith("share")
    is_share = ~is_size & ~is_error & ~is_closing
    has_happened = table.fillna(0).any(axis=1).to_numpy() | table.index.str.startswith("success")
    report.table("trial_outcomes", "Shares of trials and of patients", table[is_share])
    if (shown := is_closing & has_happened).any():
        report.table("trial_arms", "Each arm's chance of success, and of each drop", table[shown])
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


def _trial(args: argparse.Namespace, looks: list[int], threshold: float | None) -> pb.Trial:
    """A calibrated `threshold` is the superiority, or the first criterion's probability."""
    n_arms = len(args.means[0])
    model = pb.models.Normal(n_arms) if args.sds else pb.models.BetaBernoulli(n_arms)
    rule = pb.rules.Floored(pb.rules.Proportional(power=args.power), _one_or_each(args.floor))
    superiority = args.superiority and _one_or_each(args.superiority)
    success = args.success and [_margin("success", numbers) for numbers in args.success]
    inferiority = _one_or_each(args.inferiority or [0.01])
    if threshold is not None and success:
        success[0] = args.success[0][0], threshold
    elif threshold is not None:
        superiority = threshold
        # Without a control, an arm also wins when its rivals are dropped.
        if args.control is None and not args.inferiority:
            inferiority = round(1 - threshold, 12)
    return pb.Trial(
        pb.Bayes(model, pb.Conjugate(), rule),
        looks=looks,
        superiority=superiority,
        inferiority=inferiority,
        control=args.control and _arm(args.control, args.arms),
        futility=args.futility and _margin("futility", args.futility),
        equivalence=args.equivalence and _margin("equivalence", args.equivalence),
        success=success,
        promote=bool(args.promote),
        lower_is_better=bool(args.lower_is_better),
        joins=args.joins and _joins(args.joins, args.arms),
    )


def _margin(name: str, numbers: list[float]) -> tuple[float, ByLook]:
    if len(numbers) < 2:
        raise ValueError(f"--{name} needs a margin and a probability, such as 0.05,0.9")
    return numbers[0], _one_or_each(numbers[1:])


def _arm(text: str, names: list[str] | None) -> Arm:
    """A name in any letter case, or else a position."""
    matches = [name for name in names or () if name.casefold() == text.casefold()]
    if len(matches) == 1:
        return matches[0]
    return int(text) if names and text.isdecimal() and not matches else text


def _joins(entries: list[str], names: list[str] | None) -> dict[Arm, int]:
    joins = {}
    for entry in entries:
        parts = re.fullmatch(r"(.+?)\s*[:=]\s*([0-9]+)", entry)
        if not parts:
            raise ValueError(f"--joins needs an arm and a number, such as late:800, not {entry!r}")
        joins[_arm(parts[1], names)] = int(parts[2])
    if len(joins) < len(entries):
        raise ValueError("--joins gives one arm twice")
    return joins


def _require_null(trial: pb.Trial, means: list[float], names: list[str]) -> None:
    merits = np.multiply(means, -1 if trial.lower_is_better else 1)
    problem = pb.Problem(n_arms=len(means), n_features=0, capacity=1, arm_names=tuple(names))
    if trial.control is None:
        if (merits == merits.max()).sum() < 2:
            raise ValueError(
                "--calibrate needs the first --means to be a null, with no one best arm"
            )
        return
    control = position_of("control", trial.control, problem)
    least_margin = min((np.min(size) for size, _ in trial.success), default=0)
    if (np.delete(merits, control) - merits[control] > least_margin + 1e-9).all():
        raise ValueError(
            "--calibrate needs the first --means to be a null: the control is beaten by every "
            "arm, so no success could be false"
        )


def _calibrated(
    options: Options, args: argparse.Namespace, null: pb.Environment, looks: list[int], steps: int
) -> xr.Dataset:
    if args.superiority:
        raise ValueError("--calibrate finds --superiority, so give only one of them")
    _require_null(_trial(args, looks, SEARCHED[1]), args.means[0], list(null.arm_names or ()))
    announce("calibrating")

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
    elif trial.promote:
        text = (
            f"An arm is dropped when its chance of beating the control, arm {trial.control}, is "
            f"under {low}, and takes its place when that chance is over {high}."
        )
    else:
        criteria = " and ".join(
            f"by {_listed(size)} with a chance over {_listed(chance)}"
            for size, chance in trial.success or [(0, trial.superiority)]
        )
        text = (
            f"An arm succeeds when it leads the control, arm {trial.control}, {criteria}. It is "
            f"dropped when its chance of leading at all is under {low}."
        )
    if trial.lower_is_better:
        text += " A lower mean is better."
    for arm, n_patients in (trial.joins or {}).items():
        text += f" Arm {arm} joins after {counted(n_patients, 'patient')}."
    for name in ("futility", "equivalence"):
        if margin := getattr(trial, name):
            size, chance = map(_listed, margin)
            text += f" For {name}, the margin is {size} and the chance {chance}."
    return text


def _one_or_each(numbers: list[float]) -> ByLook:
    return numbers[0] if len(numbers) == 1 else numbers


def _listed(numbers: ArrayLike) -> str:
    return ", ".join(map(given, np.atleast_1d(numbers).tolist()))
