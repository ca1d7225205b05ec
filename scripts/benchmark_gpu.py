"""The benchmark's rows on what a GPU would be asked to do, which are found without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from gpu_waits import count_waits, in_a_gpus_form
from numpyro.infer import BarkerMH
from numpyro.infer.autoguide import AutoNormal
from timing import Row

import pp_bandits as pb
from pp_bandits.core.trees import Packed
from pp_bandits.execute.compiled import call
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.tracing import prepare_environment

REFIT_EVERY = 10
LOGISTIC = pb.models.Logistic(3, 6)
ORDINAL = pb.models.Ordinal(3, 6)
STUDIES = {
    "Beta Conjugate": (pb.models.BetaBernoulli(3), pb.Conjugate()),
    "Normal Conjugate": (pb.models.Normal(3), pb.Conjugate()),
    "Linear Conjugate": (pb.models.Linear(3, 6), pb.Conjugate()),
    "Laplace": (LOGISTIC, pb.Laplace()),
    "EP": (LOGISTIC, pb.EP()),
    "Variational": (LOGISTIC, pb.Variational()),
    "Ordinal Laplace": (ORDINAL, pb.Laplace()),
    "SMC": (LOGISTIC, pb.SMC()),
    "SMC, one block": (pb.models.Hierarchical(3, 6), pb.SMC()),
    "Ordinal SMC": (ORDINAL, pb.SMC()),
    "Auto": (LOGISTIC, pb.Auto()),
    "Scaled": (LOGISTIC, pb.Scaled(pb.Laplace(), sd=0.5)),
    "NestedLaplace": (pb.models.Hierarchical(3, 0, scale=None), pb.NestedLaplace()),
    "NUTS": (LOGISTIC, pb.NUTS()),
    "MCMC": (LOGISTIC, pb.MCMC(BarkerMH, thin=5)),
    "SVI": (LOGISTIC, pb.SVI(AutoNormal, steps_per_refit=10)),
}


class _Arms(pb.envs.Dose):
    """The dose's rewards without its features."""

    n_features = 0
    feature_names = None

    def step(self, state: None, t: np.int32, key: object) -> tuple[None, pb.Round]:
        _, now = super().step(state, t, key)
        return state, pb.Round(x=now.x[:0], rewards=now.rewards, means=now.means)


def study(name: str, steps: int, seeds: int) -> tuple[Packed, np.ndarray]:
    """The arguments of a batch of Thompson's runs on the dose."""
    model, method = STUDIES[name]
    env = pb.envs.Dose() if getattr(model, "n_features", 0) else _Arms()
    traced_env, problem = prepare_environment(env, steps)
    policy = pb.Bayes(model, method, pb.rules.Thompson(), refit_every=REFIT_EVERY)
    loop = Loop(traced_env, prepare(policy, problem).learner, Recorder(steps, steps))
    return Packed.of(loop), np.arange(seeds, dtype=np.uint32)


def waits_a_refit(name: str, steps: int = 1000, seeds: int = 16) -> float:
    with in_a_gpus_form():
        waits = count_waits(call, *study(name, steps, seeds))
    return waits.total() * REFIT_EVERY / steps


def compiled(name: str, steps: int = 5000, seeds: int = 2048) -> dict:
    """`memory`; and a refit's kernels and bytes, `always` and with `one turn` of each loop."""
    script = Path(__file__).with_name("gpu_compile.py")
    command = [sys.executable, script, name, str(steps), str(seeds)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} does not compile for an H100:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def costs(name: str) -> Row:
    row = {"work": name, "waits a refit": f"{waits_a_refit(name):.1f}"}
    if "CUDA_WHEELS" not in os.environ:
        return row | {"kernels a refit": "needs CUDA_WHEELS"}
    figures = compiled(name)
    kernels, written = figures["always"]
    more_kernels, more_written = figures["one turn"]
    return row | {
        "kernels a refit": f"{kernels:,.0f}",
        "MB written": f"{written / 1e6:,.0f}",
        "kernels, with one turn of each loop": f"{more_kernels:,.0f}",
        "MB, likewise": f"{more_written / 1e6:,.0f}",
        "memory GB": f"{figures['memory'] / 1e9:.2f}",
    }


ROWS = [(costs, name) for name in STUDIES]
