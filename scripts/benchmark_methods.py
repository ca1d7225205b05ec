"""Measure what each inference method costs, and its regret, for the tables of docs/compare.md.

Times are once compiled, and the best of a few. They are CPU seconds, but for the inference alone.
The real patients and German credit are measured if PP_BANDITS_DATA names their folder.
"""

import argparse
import functools
import json
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoMultivariateNormal

import pp_bandits as pb

Row = dict[str, Any]
DATA = Path(os.environ.get("PP_BANDITS_DATA", "."))
FILES = {"real patients": "warfarin.csv", "German credit": "german_credit.json"}
METHODS = {
    "Laplace": pb.Laplace(),
    "EP": pb.EP(),
    "Variational": pb.Variational(),
    "NestedLaplace": pb.NestedLaplace(),
    "SVI": pb.SVI(AutoMultivariateNormal),
    "Auto": pb.Auto(),
    "NUTS": pb.NUTS(),
}


def eight_arms(x: Any, arm: Any, reward: Any = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(-2, 1.5))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    logit: Any = numpyro.sample("logit", dist.Normal(mu, tau).expand((8,)))
    numpyro.sample("reward", dist.Bernoulli(logits=logit[arm]), obs=reward)


def problem(name: str) -> tuple[pb.Environment, Any, int]:
    """An environment, a model and a horizon."""
    if name == "real patients":
        return pb.envs.IWPC(DATA / FILES[name]), pb.models.Logistic(3, 18), 5528
    if name == "eight arms":
        return pb.envs.Bernoulli([0.08, 0.09, 0.08, 0.11, 0.13, 0.1, 0.17, 0.11]), eight_arms, 2000
    kind = pb.models.Ordinal if name == "ordinal dose" else pb.models.Logistic
    return pb.envs.Dose(), kind(3, 6), 2000 if name == "ordinal dose" else 5000


def play(name: str, method: str, seeds: int, **options: Any) -> Any:
    env, model, steps = problem(name)
    policy = pb.Bayes(model, METHODS[method], pb.rules.Thompson(), refit_every=10)
    return pb.simulate(env, {method: policy}, steps=steps, seeds=seeds, **options)


@functools.cache
def model_and_log(name: str) -> tuple[Any, Any]:
    if name != "German credit":
        return problem(name)[1], play(name, "Laplace", 1)
    data = json.loads((DATA / FILES[name]).read_text())["data"]
    raw = np.array(data["X_raw"])
    x = np.column_stack([(raw - raw.mean(0)) / raw.std(0), np.ones(len(raw))])
    return pb.models.Logistic(1, 25), pb.as_log(x=x, arm=[0] * len(x), reward=data["y"], n_arms=1)


def cpu_seconds(job: Callable[[], Any]) -> tuple[float, Any]:
    """The first call compiles, so it is rarely the best."""
    times = []
    for _ in range(3):
        started = time.process_time()
        result = job()
        times.append(time.process_time() - started)
        if len(times) == 2 and times[-1] > 5:
            break
    return min(times), result


@functools.cache
def fitted(name: str, method: str, rows: int) -> tuple[float, float]:
    """The seconds of all of `pb.fit`, and of the inference within it."""
    model, log = model_and_log(name)
    seconds, fit = cpu_seconds(lambda: pb.fit(model, METHODS[method], log, at=[rows]))
    return seconds, fit["diagnostics"]["seconds"].item()


@functools.cache
def looped(name: str, method: str) -> tuple[float, Any]:
    seconds, runs = cpu_seconds(lambda: play(name, method, 16, record_every=problem(name)[2]))
    return seconds, runs["regret"].values[0, :, -1]


def fit_cost(name: str, method: str, rows: int) -> Row:
    (whole, own), (nuts_whole, nuts) = fitted(name, method, rows), fitted(name, "NUTS", rows)
    return {
        "Problem": f"{name}, {rows:,} rows",
        "Method": method,
        "Inference, s": f"{own:.3f}",
        "Share of NUTS's": f"{own / nuts:.3f}",
        "All of pb.fit, s": f"{whole:.2f}",
        "Share of NUTS's, in all": f"{whole / nuts_whole:.3f}",
    }


def loop_cost(name: str, method: str, baseline: str) -> Row:
    seconds, regret = looped(name, method)
    return {
        "Problem": name,
        "Method": method,
        "Regret, 16 runs": f"{regret.mean():.1f} ± {regret.std(ddof=1) / 4:.1f}",
        "Seconds": f"{seconds:.2f}",
        "Against": f"{seconds / looped(name, baseline)[0]:.2f} × {baseline}",
    }


_FITS = [*(("dose", n) for n in (50, 1000, 5000)), ("real patients", 5528), ("German credit", 1000)]
SECTIONS: dict[str, list[tuple[Any, ...]]] = {
    "fits": [
        *((fit_cost, name, method, n) for name, n in _FITS for method in ("EP", "Auto")),
        *((fit_cost, "ordinal dose", "Variational", n) for n in (50, 2000)),
    ],
    "loops": [
        *((loop_cost, "dose", method, "Laplace") for method in METHODS if "Nested" not in method),
        *((loop_cost, "ordinal dose", each, "Laplace") for each in ("Laplace", "Variational")),
        *((loop_cost, "eight arms", each, "NUTS") for each in ("NestedLaplace", "NUTS")),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    warnings.simplefilter("ignore")
    for section in parser.parse_args().only:
        print(f"\n## {section}\n")
        cases = [c for c in SECTIONS[section] if c[1] not in FILES or (DATA / FILES[c[1]]).exists()]
        for number, (function, *arguments) in enumerate(cases):
            row = function(*arguments)
            if not number:
                print("|", " | ".join(row), "|\n|" + "---|" * len(row))
            print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
