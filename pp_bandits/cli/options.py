"""The options that studies share, and the models and policies that they name."""

import logging
import runpy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr
from numpyro.infer.autoguide import AutoMultivariateNormal

import pp_bandits as pb
from pp_bandits.core import validate
from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained
from pp_bandits.io.files import existing_file

announce = logging.getLogger("pp_bandits").info
Policies = Mapping[str, pb.Policy]
REFIT_EVERY = 10
MOST_RECORDS = 2_000_000
RULES = {
    "greedy": pb.rules.Greedy(),
    "epsilon": pb.rules.EpsilonGreedy(),
    "ucb": pb.rules.UCB(),
    "thompson": pb.rules.Thompson(),
}
METHODS = {
    "laplace": pb.Laplace(),
    "ep": pb.EP(),
    "variational": pb.Variational(),
    "nested": pb.NestedLaplace(),
    "svi": pb.SVI(AutoMultivariateNormal),
    "auto": pb.Auto(),
    "smc": pb.SMC(),
    "nuts": pb.NUTS(),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What is None takes the study's default."""

    steps: int | None = None
    seeds: int | None = None
    first_seed: int = 0
    policies: list[str] | None = None
    model: str | None = None
    inference: str | None = None
    checkpoint: Path | None = None
    progress: bool = False

    def seed_range(self, default: int) -> range:
        return range(self.first_seed, self.first_seed + (self.seeds or default))

    def chosen(self, known: Policies, default: Iterable[str] = ()) -> dict[str, pb.Policy]:
        by_key = {name.casefold(): name for name in known}
        names = self.policies or list(default or known)
        if unknown := [name for name in names if name.casefold() not in by_key]:
            choices = validate.listing(list(known))
            raise ValueError(f"unknown policy {unknown[0]!r}; choose from {choices}")
        return {by_key[name.casefold()]: known[by_key[name.casefold()]] for name in names}

    def learners(self, model: Model) -> dict[str, pb.Policy]:
        """The model under each rule."""
        method = METHODS[self.inference or "laplace"]
        every = REFIT_EVERY
        return {name: pb.Bayes(model, method, RULES[name], refit_every=every) for name in RULES}

    def simulate(
        self, env: pb.Environment, policies: Policies, steps: int, seeds: int, **more: Any
    ) -> xr.Dataset:
        """Run with the given defaults."""
        steps = self.steps or steps
        seed_range = self.seed_range(seeds)
        announce(f"simulating {', '.join(policies)}")
        more = {"record_every": spacing(env, steps, len(seed_range))} | more
        more |= {"checkpoint": self.checkpoint, "progress": self.progress}
        return pb.simulate(env, policies, steps=steps, seeds=seed_range, **more)

    def first_run(self, env: pb.Environment, policy: pb.Policy, steps: int) -> xr.Dataset:
        """Every step of a policy's first run."""
        runs = pb.simulate(env, {"first": policy}, steps=steps, seeds=[self.first_seed])
        return runs.squeeze(["policy", "seed"])

    def named_model(
        self,
        n_arms: int,
        n_features: int,
        default: str = "logistic",
        **settings: Mapping[str, object],
    ) -> Model:
        """The model that --model names. `settings` holds any built-in's priors for this problem."""
        spec = self.model or default
        file, _, function = spec.rpartition(":")
        if file:
            if not callable(model := defined_in(file, function)):
                raise ValueError(f"{file} defines no function {function!r}")
            return model  # type: ignore[no-any-return]
        name = spec.casefold()
        if name == "beta":
            return pb.models.BetaBernoulli(n_arms)
        if name not in ("logistic", "ordinal", "linear", "hierarchical"):
            raise ValueError(
                f"unknown model {spec!r}; choose logistic, ordinal, linear, hierarchical or beta, "
                "or give file.py:function"
            )
        learns_scales = self.inference in ("nested", "auto", "smc", "nuts")
        settings = {"hierarchical": {"scale": None} if learns_scales else {}} | settings
        return getattr(pb.models, name.title())(n_arms, n_features, **settings.get(name, {}))  # type: ignore[no-any-return]


def defined_in(file: str, name: str) -> Any:
    """What a user's script binds to this name."""
    with explained(file):
        defined = runpy.run_path(str(existing_file(file)))
    if name not in defined:
        raise ValueError(f"{file} defines no function or object {name!r}")
    return defined[name]


def spacing(env: pb.Environment, steps: int, n_seeds: int) -> int:
    """The `record_every` that records as densely as a modest memory allows."""
    spacings = (factor * 10**power for power in range(10) for factor in (1, 2, 5))
    budget = MOST_RECORDS / max(1, env.n_features / 20)
    return next(n for n in spacings if n_seeds * steps / n <= budget or n >= steps / 20)


def recorded(runs: xr.Dataset, wanted: Iterable[int]) -> list[int]:
    """Window edges: 0, the recorded step at or before each one wanted, and the last step."""
    steps = runs["step"].values
    edges = (int(steps[steps <= edge].max(initial=0)) for edge in wanted)
    return sorted({0, int(steps[-1]), *edges})


def checkpoints(n_rows: int, wanted: Iterable[int] = (50, 200, 1000)) -> list[int]:
    return [*(count for count in wanted if count < n_rows), n_rows]
