"""Choosing a warfarin dose, for simulated or real patients."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import xarray as xr
from jax import Array

import pp_bandits as pb
from pp_bandits.cli.options import Options, checkpoints, recorded
from pp_bandits.cli.report import Report, columns, policy_data, ranking, regret_table, reward_table
from pp_bandits.core.arrays import Floats
from pp_bandits.core.contracts import Model
from pp_bandits.core.numerals import counted
from pp_bandits.model import sites
from pp_bandits.plots.palette import words
from pp_bandits.plots.studies import calibration

MEDIUM = 1
HIGH = 2
SEEDS = 128
NUTS_SEEDS = 16


@dataclass(frozen=True)
class Patients:
    env: pb.Environment
    stem: str
    label: str
    about: str
    steps: int
    ordinal_prior: dict[str, float]

    def model(self, options: Options) -> Model:
        return options.named_model(3, self.env.n_features, ordinal=self.ordinal_prior)


def patients(
    data: Path | None,
    boundary: Literal["exclusive", "inclusive"] = "exclusive",
    format: pb.tables.Format | None = None,
) -> Patients:
    if data is None:
        about = "The patients are simulated, and nothing here is dosing advice."
        return Patients(
            env=pb.envs.Dose(),
            stem="dose",
            label="simulated patients",
            about=about,
            steps=5000,
            ordinal_prior={},
        )
    env = pb.envs.IWPC(data, boundary=boundary, format=format)
    low, medium, high = np.bincount(env.labels, minlength=3)
    about = (
        f"The {len(env.labels):,} patients are the IWPC's ({env.n_dropped:,} without a dose were "
        f"dropped): {low:,} low, {medium:,} medium and {high:,} high. "
        "Nothing here is dosing advice."
    )
    prior = {"prior_scale": 1.0, "log_h_loc": 0.4}
    return Patients(
        env=env,
        stem="iwpc",
        label="IWPC patients",
        about=about,
        steps=len(env.labels),
        ordinal_prior=prior,
    )


def policies(options: Options, people: Patients) -> dict[str, pb.Policy]:
    known: dict[str, pb.Policy] = {"fixed": pb.policies.Fixed(MEDIUM)}
    if isinstance(env := people.env, pb.envs.IWPC):
        known |= {name: env.formula(name) for name in ("clinical", "pharmacogenetic")}
    known |= options.learners(people.model(options))
    # The ordinal model has neither one linear predictor nor a learned scale.
    inference = "variational" if options.inference in ("ep", "nested") else options.inference
    ordinal = replace(options, model="ordinal", inference=inference)
    by_rule = ordinal.learners(people.model(ordinal))
    known |= {"ordinal": by_rule["thompson"], "ordinal-greedy": by_rule["greedy"]}
    return known | {"oracle": pb.policies.Oracle()}


def study(options: Options, people: Patients) -> Report:
    env = people.env
    stem = people.stem
    known = policies(options, people)
    default = [name for name in known if "ordinal" not in name or options.model is None]
    chosen = options.chosen(known, default) | {"oracle": known["oracle"]}
    seeds = NUTS_SEEDS if options.inference in ("nested", "svi", "smc", "nuts") else SEEDS
    runs = options.simulate(env, chosen, people.steps, seeds)
    steps = runs.attrs["steps"]
    edges = recorded(runs, (200, 1000, 3000))
    minority = (runs["best_arm"] == HIGH) & (runs["step"] > edges[-2])
    whom = f"patients {edges[-2] + 1}-{steps} whom the oracle gives the high dose"

    regret = regret_table(runs).join(columns(pb.metrics.regret(runs, realised=True), "realised"))
    regret["worst run"] = runs["regret"].isel(step=-1).max("seed").to_pandas().astype(float)
    doses = columns(pb.metrics.arm_shares(runs, where=minority))
    report = Report(
        f"Warfarin dose: {counted(runs.sizes['seed'], 'run')} of {counted(steps, 'patient')}. "
        f"{people.about} ± is a standard error.",
        findings=ranking(runs, [name for name in chosen if name != "oracle"]),
        data=policy_data(runs),
    )
    report.table(f"{stem}_share_right", "Share right, by patients seen", reward_table(runs, edges))
    report.table(f"{stem}_regret", "Regret", regret)
    report.table(f"{stem}_minority", f"Doses given to {whom}", doses)
    learners = {name: policy for name, policy in chosen.items() if isinstance(policy, pb.Bayes)}
    if len(served := doses.loc[list(learners), "high"].dropna().sort_values()) > 1:
        report.findings.append(
            f"Of the {whom}, {served.iloc[-1]:.0%} get it from {served.index[-1]}, and "
            f"{served.iloc[0]:.0%} from {served.index[0]}."
        )

    on = f"on {people.label}"
    # On real patients the oracle is always right, which would flatten every other curve.
    curves = runs.drop_sel(policy="oracle") if stem == "iwpc" and len(chosen) > 1 else runs
    title = f"Doses for {people.label}{whom.removeprefix('patients')}"
    report.figures = {
        f"{stem}_learning_curves": pb.plots.reward(curves, title=f"Share of right doses {on}"),
        f"{stem}_regret": pb.plots.regret(runs, title=f"Cumulative regret {on}"),
        f"{stem}_minority": pb.plots.arm_shares(runs, where=minority, title=title),
    }
    _add_beliefs(report, options, people, learners, steps)
    return report


def _add_beliefs(
    report: Report, options: Options, people: Patients, learners: dict[str, pb.Bayes], steps: int
) -> None:
    """Figures of what the models come to believe in their first runs."""
    env = people.env
    stem = people.stem
    shown = [name for name in ("thompson", "ordinal") if name in learners] or list(learners)[:1]
    logs = {}
    fits = {}
    for name in shown:
        policy = learners[name]
        at = checkpoints(steps)
        logs[name] = options.first_run(env, policy, steps)
        fits[name] = pb.fit(policy.model, policy.inference, logs[name], at=at, draws=500)
    if shown:
        title = f"The posterior in one {words(shown[0])} run of {steps:,} {people.label}"
        report.figures[f"{stem}_posterior"] = pb.plots.evolution(fits[shown[0]], title=title)
    models = {name: learners[name].model for name in shown}
    if len(set(map(_name, models.values()))) == 2 and steps >= 200:
        x = logs["thompson"]["x"].values
        chances = {_name(model): _chances(model, fits[name], x) for name, model in models.items()}
        always = [options.first_run(env, pb.policies.Fixed(arm), steps) for arm in range(3)]
        right = np.array([run["reward"] for run in always])
        title = f"What each model believes, after one Thompson run of {steps:,} {people.label}"
        report.figures[f"{stem}_calibration"] = calibration(x, right, chances, title)


def _name(model: Model) -> str:
    return getattr(model, "__name__", type(model).__name__.lower())


def _chances(model: Model, fit: xr.DataTree, x: Floats) -> Floats:
    """The posterior mean reward of each arm for each row, `[arm, row]`."""
    last = fit["posterior"].to_dataset().isel(chain=0, draw=slice(100), checkpoint=-1)
    arm = np.repeat(np.arange(3), len(x))

    def mean_reward(latents: dict[str, Array]) -> Array:
        rows = np.tile(x, (3, 1)), arm, np.ones(len(arm))
        with sites.as_numpyro_expects():
            trace = sites.run(model, rows, lambda site: latents[sites.stored_name(site["name"])])
            return sites.mean(trace["reward"]["fn"])

    means = jax.jit(jax.vmap(mean_reward))({name: site.values for name, site in last.items()})
    return np.asarray(means).mean(0).reshape(3, -1)
