"""Can Laplace be trusted here, and if not, what can? Fits on one log, then many runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.analyse.fit import checked_checkpoints
from pp_bandits.cli import races
from pp_bandits.cli.dose import Patients
from pp_bandits.cli.options import METHODS, Options, announce, checkpoints
from pp_bandits.cli.report import Report
from pp_bandits.core.contracts import Model
from pp_bandits.inference.nested import obstacle
from pp_bandits.model.reading import target_for
from pp_bandits.model.target import Target
from pp_bandits.plots.digits import counted
from pp_bandits.plots.reports import cost


def on_patients(options: Options, people: Patients, at: Sequence[int] | None) -> Report:
    env, model, steps = people.env, people.model(options), options.steps or people.steps
    at = checked_checkpoints(at or checkpoints(steps), steps)
    target = target_for(model, env.n_arms, env.n_features)
    names = ["laplace"] * (not target.scales) + _between(target)[:1] + ["smc"]
    racers = {name: replace(options, inference=name).learners(model)["thompson"] for name in names}
    announce("simulating a log")
    log = options.first_run(env, racers[names[0]], steps)
    groups = np.char.add("oracle: ", log["arm_name"].values.astype(str))[log["best_arm"].values]
    stem = "compare" if people.stem == "dose" else f"compare_{people.stem}"
    report = on_log(model, log, at, stem, f"one Thompson run of {steps:,} {people.label}", groups)
    report.heading += f" {people.about} ± is a standard error over runs."

    races.add_errors(report, options, people, {names[0]: racers[names[0]]}, at, stem)
    races.add_race(report, options, people, racers, stem)
    if stem == "compare":
        races.add_rare_rewards(report, options)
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
    owners = found["parameter_arm"].values[ranked]
    if len(own := ranked[owners == owners[0]]) > 1:
        title = f"Where Laplace shifts most: two weights of one arm\non {source}"
        title = title if owners[0] else f"The two parameters that Laplace shifts most\non {source}"
        pair = {"checkpoint": worst_at, "parameters": names[own[:2]].tolist()}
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
