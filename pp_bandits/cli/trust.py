"""Can Laplace be trusted here, and if not, what can? Fits on one log, then a race in the loop."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.analyse.fit import checked_checkpoints
from pp_bandits.cli.dose import NUTS_SEEDS, Patients
from pp_bandits.cli.options import METHODS, Options, announce, checkpoints, spacing
from pp_bandits.cli.report import Report, policy_data, ranking, regret_table
from pp_bandits.core.contracts import Model
from pp_bandits.inference.nested import obstacle
from pp_bandits.model.reading import target_for
from pp_bandits.model.target import Target
from pp_bandits.plots.digits import counted
from pp_bandits.plots.reports import cost
from pp_bandits.plots.studies import race


def on_patients(options: Options, people: Patients, at: Sequence[int] | None) -> Report:
    env, model, steps = people.env, people.model(options), options.steps or people.steps
    at = checked_checkpoints(at or checkpoints(steps), steps)
    target = target_for(model, env.n_arms, env.n_features)
    names = ["laplace"] * (not target.scales) + _between(target)[:1] + ["nuts"]
    racers = {name: replace(options, inference=name).learners(model)["thompson"] for name in names}
    announce("simulating a log")
    log = options.first_run(env, racers[names[0]], steps)
    groups = np.char.add("oracle: ", log["arm_name"].values.astype(str))[log["best_arm"].values]
    stem = "compare" if people.stem == "dose" else f"compare_{people.stem}"
    report = on_log(model, log, at, stem, f"one Thompson run of {steps:,} {people.label}", groups)
    report.heading += f" {people.about}"

    announce("racing Thompson with each method")
    seeds = options.seed_range(NUTS_SEEDS)
    course: dict[str, Any] = {"steps": steps, "record_every": spacing(env, steps, len(seeds))}
    # One run of each compiles them side by side, and outside the race's times.
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        pb.simulate(env, racers, seeds=seeds[:1], **course)
    seconds, each = {}, []
    for name, policy in racers.items():
        started = time.perf_counter()
        runs = pb.simulate(env, {name: policy}, seeds=seeds, progress=options.progress, **course)
        seconds[name] = time.perf_counter() - started
        each.append(runs)
    both = xr.merge(each, join="outer", compat="no_conflicts")
    title = f"Regret of Thompson with each method: {counted(both.sizes['seed'], 'paired run')}"
    report.table(f"{stem}_race", title, regret_table(both).assign(seconds=pd.Series(seconds)))
    title = f"Thompson with each method, on {people.label}"
    report.figures[f"{stem}_race"] = race(both, seconds, title)
    report.findings += ranking(both, list(racers))
    report.data |= policy_data(both) | {"race_seconds": seconds}
    return report


def on_log(
    model: Model, log: xr.Dataset, at: Any, stem: str, source: str, groups: Any = None
) -> Report:
    at = checked_checkpoints(at or checkpoints(log.sizes["step"]), log.sizes["step"])
    others = _between(target_for(model, log.sizes["arm_name"], log.sizes["feature"]))
    every = {}
    for method in (METHODS[name] for name in ("laplace", *others, "nuts")):
        announce(f"fitting with {type(method).__name__}")
        every[type(method).__name__] = pb.fit(model, method, log, at=at)
    fits = {name: every[name] for name in ("Laplace", "NUTS")}
    found = pb.compare(fits["Laplace"], reference=fits["NUTS"], by=groups)
    compiling = " and ".join(f"{seconds:.1f} s" for seconds in found["compile_seconds"].values)
    shift = abs(found["mean_shift"])
    by_arm: Any = shift.groupby("parameter_arm").max().to_pandas()
    pulls = found["pulls"].to_pandas()
    arms = {
        "pulls": pulls.stack(),
        "worst shift": by_arm.reindex(columns=pulls.columns).rename_axis(columns="arm").stack(),
        "P(best) Laplace": found["p_best"][0].to_pandas().stack(),
        "P(best) NUTS": found["p_best"][1].to_pandas().stack(),
    }
    summary = {
        "worst shift": shift.max("parameter"),
        "sd ratio from": found["sd_ratio"].min("parameter"),
        "to": found["sd_ratio"].max("parameter"),
        "tail error": abs(found["tail_error"]).max("parameter"),
        "Pareto k": found["pareto_k"],
        "verdict": found["verdict"],
    }
    health = {
        "R-hat": found["r_hat"].max("parameter"),
        "ESS": found["ess"].min("parameter").fillna(0).astype(int),
        "divergences": found["divergences"],
        "Laplace s": found["seconds"][0],
        "NUTS s": found["seconds"][1],
    }
    differs = found["disagreement_by_group"].transpose("checkpoint", ...).to_pandas()
    differs.insert(0, "all rows", found["disagreement"].values)
    meaning = "A shift is an error of the mean, in NUTS's sds."
    report = Report(f"Laplace against NUTS on {source}. {meaning}")
    report.table(f"{stem}_summary", "Laplace's error after each number of rows", _frame(summary))
    report.table(f"{stem}_arms", "By arm", pd.DataFrame(arms).dropna(axis=1, how="all"))
    report.table(f"{stem}_decisions", "How often Thompson would choose differently", differs)
    title = f"NUTS's health, and each fit's time (compiling took {compiling})"
    report.table(f"{stem}_health", title, _frame(health))
    report.results = {f"{stem}_{name.lower()}": fit for name, fit in every.items()}
    report.results[f"{stem}_report"] = found
    verdicts = zip(at, found["verdict"].values, found["reason"].values, strict=True)
    report.findings = [f"At {counted(n, 'row')}, {verdict}: {why}." for n, verdict, why in verdicts]
    kept = "checkpoint", "trusted", "verdict", "reason", "pareto_k", "disagreement"
    facts = {"worst_mean_shift": summary["worst shift"]} | {name: found[name] for name in kept}
    report.data = {"comparison": {name: values.values for name, values in facts.items()}}

    worst_at = at[int(summary["worst shift"].fillna(0).values.argmax())]
    names = found["parameter"].values
    ranked = np.argsort(-shift.sel(checkpoint=worst_at).values, kind="stable")
    title = f"Both posteriors, on {source}"
    report.figures[f"{stem}_evolution"] = pb.plots.evolution(fits, title=title)
    report.figures[f"{stem}_forest"] = pb.plots.forest(fits, checkpoint=worst_at, title=title)
    title = f"Laplace's error against NUTS, on {source}"
    report.figures[f"{stem}_errors"] = pb.plots.errors(found, title=title)
    if len(names) > 1:
        title = f"The two of {len(names):,} parameters that Laplace shifts most\non {source}"
        pair = {"checkpoint": worst_at, "parameters": names[ranked[:2]].tolist()}
        report.figures[f"{stem}_pair"] = pb.plots.pair(fits, title=title, **pair)
    if others:
        _add_methods(report, every, stem, source)
    return report


def _between(target: Target) -> list[str]:
    """The methods between Laplace and NUTS that suit the model, the most accurate first."""
    if target.scales:
        return [] if obstacle(target) else ["nested"]
    return ["ep"] * target.structure.has_one_predictor + ["variational"]


def _add_methods(report: Report, fits: dict[str, xr.DataTree], stem: str, source: str) -> None:
    approximations = {name: fit for name, fit in fits.items() if name != "NUTS"}
    found = pb.compare(approximations, reference=fits["NUTS"])
    columns = {
        "worst shift": abs(found["mean_shift"]).max("parameter"),
        "worst sd error": abs(found["sd_ratio"] - 1).max("parameter"),
        "Pareto k": found["pareto_k"],
        "seconds": found["seconds"],
        "verdict": found["verdict"],
        "same choices": found["trusted_for_decisions"],
    }
    title = "Every method that suits the model, against NUTS"
    report.table(f"{stem}_methods", title, _frame(columns))
    report.results[f"{stem}_methods_report"] = found
    report.figures[f"{stem}_cost"] = cost(found, f"Error against time, on {source}")
    kept = "trusted", "trusted_for_decisions", "verdict", "seconds"
    facts = {"worst_mean_shift": columns["worst shift"]} | {name: found[name] for name in kept}
    report.data["methods"] = {
        name.lower(): {fact: values.values[row] for fact, values in facts.items()}
        for row, name in enumerate(approximations)
    }
    trusted = found["method"].values[found["trusted"].all("checkpoint").values]
    none = "No method short of NUTS is trusted at every checkpoint."
    some = f"Trusted at every checkpoint: {', '.join(trusted)}."
    report.findings.append(some if len(trusted) else none)


def _frame(columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    return pd.DataFrame({name: values.to_series() for name, values in columns.items()})
