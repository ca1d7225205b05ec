"""Whole studies, drawn from a seed. Compiling is what costs, so they come in few shapes."""

import pickle
import sys
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from numpyro.infer import BarkerMH

import pp_bandits as pb

N_ARMS, STEPS, EARLIER_ROWS, REFIT_EVERY = 3, 60, 20, 10
NAMES = ("usual", "low", "high")
METHODS = {
    "Conjugate": pb.Conjugate(),
    "Laplace": pb.Laplace(),
    "EP": pb.EP(),
    "Variational": pb.Variational(),
    "Auto": pb.Auto(),
    "SMC": pb.SMC(),
    "NUTS": pb.NUTS(),
    "MCMC": pb.MCMC(BarkerMH),
    "NestedLaplace": pb.NestedLaplace(),
}
SAMPLERS = ("Auto", "SMC", "NUTS", "MCMC")
RULES = {
    "Thompson": pb.rules.Thompson(),
    "UCB": pb.rules.UCB(),
    "EpsilonGreedy": pb.rules.EpsilonGreedy(),
    "BayesUCB": pb.rules.BayesUCB(),
    "TopTwo": pb.rules.TopTwo(),
    "IDS": pb.rules.IDS(),
    "Proportional": pb.rules.Proportional(),
    "Floored": pb.rules.Floored(pb.rules.Thompson(), floor=0.1),
}
SMOOTH_RULES = ("Thompson", "Proportional", "Floored")
"""Their chances move little when a sampler's noise moves the posterior."""


@dataclass(frozen=True)
class Kind:
    model: object
    methods: tuple
    is_binary: bool


KINDS = {
    "beta": Kind(pb.models.BetaBernoulli(3), ("Conjugate", "Auto", "Laplace"), True),
    "normal": Kind(pb.models.Normal(3), ("Conjugate", "Laplace", "SMC", "NUTS"), False),
    "linear": Kind(pb.models.Linear(3, 2), ("Conjugate", "EP", "Auto"), False),
    "logistic": Kind(pb.models.Logistic(3, 2), ("Laplace", "EP", "SMC", "Auto", "MCMC"), True),
    "ordinal": Kind(pb.models.Ordinal(3, 2), ("Laplace", "Variational", "SMC"), True),
    "pooling": Kind(pb.models.Hierarchical(3, 0), ("Laplace", "EP", "NUTS"), True),
    "hierarchy": Kind(pb.models.Hierarchical(3, 0, scale=None), ("NestedLaplace",), True),
}


class Script(pb.Environment):
    """Rounds that were drawn beforehand, so that an agent can meet them too."""

    n_arms = N_ARMS

    def __init__(self, x, rewards, means, available, names):
        self.x, self.rewards, self.means, self.available = x, rewards, means, available
        self.n_features, self.arm_names = x.shape[1], names

    def step(self, state, t, key):
        x, rewards, means = (jnp.asarray(each)[t] for each in (self.x, self.rewards, self.means))
        available = None if self.available is None else jnp.asarray(self.available)[t]
        return state, pb.Round(x=x, rewards=rewards, means=means, available=available)


@dataclass(frozen=True)
class Study:
    seed: int
    kind: str
    method: str
    rule: str
    world: str
    trial: dict | None
    delay: int
    has_history: bool
    has_mask: bool
    forgetting: dict
    sd: float | None
    batch: int | None
    order: tuple = (0, 1, 2)
    """The arm that stands in each place."""
    names: tuple = NAMES
    unit: float = 1.0
    origin: float = 0.0

    def __str__(self):
        extras = {"delay": self.delay, "history": self.has_history, "mask": self.has_mask}
        extras |= self.forgetting | {"trial": self.trial, "scaled": self.sd, "batched": self.batch}
        parts = self.seed, self.kind, self.method, self.rule, self.world
        return "-".join([*map(str, parts), *(name for name, used in extras.items() if used)])

    @property
    def model(self):
        return KINDS[self.kind].model

    @property
    def arm_names(self):
        return [self.names[arm] for arm in self.order]

    def rounds(self):
        """The features, and each arm's reward, mean and availability; the history's come first."""
        rng, n = np.random.default_rng(self.seed), EARLIER_ROWS + STEPS
        x = np.column_stack([np.ones(n), rng.normal(size=n)])
        x = x[:, : getattr(self.model, "n_features", 0)]
        means = np.tile(rng.uniform(0.25, 0.6, N_ARMS), (n, 1))
        if self.world == "drifting":
            means += np.linspace(-0.2, 0.2, n)[:, None] * [1, -1, 0]
        if self.world == "mostly zero":
            means /= 5
        if KINDS[self.kind].is_binary or self.world == "mostly zero":
            rewards = 1.0 * (rng.random(means.shape) < means)
        else:
            noise = rng.permutation([0.01, 1, 0.3]) if self.world == "quiet and noisy" else 0.5
            rewards = rng.normal(means, noise)
        available = rng.random(means.shape) < 0.7
        available[np.arange(n), rng.integers(N_ARMS, size=n)] = True
        rewards, means = (self.origin + self.unit * each for each in (rewards, means))
        return x, *(each[:, list(self.order)] for each in (rewards, means, available))

    def log(self, n_rows):
        """The first rounds, in which each arm had its turn."""
        x, rewards, _, _ = self.rounds()
        rows = np.arange(n_rows)
        arm = np.argsort(self.order)[rows % N_ARMS]
        names = {"n_arms": N_ARMS, "arm_names": self.arm_names}
        return pb.as_log(x=x[rows], arm=arm, reward=rewards[rows, arm], **names)

    @property
    def history(self):
        return self.log(EARLIER_ROWS) if self.has_history else None

    def env(self):
        x, rewards, means, available = (each[EARLIER_ROWS:] for each in self.rounds())
        return Script(x, rewards, means, available if self.has_mask else None, self.arm_names)

    def policy(self, change=lambda role, part: part):
        """`change` may replace the model, the method, the rule or the whole policy."""
        method = METHODS[self.method]
        bayes = pb.Bayes(
            change("model", self.model),
            change("method", pb.Scaled(method, self.sd) if self.sd else method),
            change("rule", RULES[self.rule]),
            refit_every=REFIT_EVERY,
            **self.forgetting,
        )
        if self.batch:
            bayes = pb.policies.Batched(bayes, self.batch)
        if self.trial is None:
            return change("policy", bayes)
        settings = dict(self.trial)
        if "control" in settings:
            settings["control"] = self.names[settings["control"]]
        for name in settings.keys() & {"futility", "equivalence"}:
            settings[name] = self.unit * settings[name][0], settings[name][1]
        if "success" in settings:
            settings["success"] = [(self.unit * size, p) for size, p in settings["success"]]
        if "joins" in settings:
            settings["joins"] = {self.names[arm]: n for arm, n in settings["joins"].items()}
        return change("policy", pb.Trial(bayes, looks=[20, 40, 60], **settings))

    @property
    def options(self):
        settings = {"steps": STEPS, "seeds": 4, "delay": self.delay, "propensity_draws": 8}
        return settings | {"history": self.history, "recommend": [25, STEPS]}

    def simulate(self, **options):
        return pb.simulate(self.env(), {"p": self.policy()}, **self.options | options)

    def agent(self, policy=None, **options):
        sizes = {"n_arms": N_ARMS, "n_features": self.env().n_features}
        return pb.Agent(policy or self.policy(), arm_names=self.arm_names, **sizes, **options)


def draw_study(seed):
    """The first of each kind has its quickest method, and every other study is a trial."""
    rng = np.random.default_rng([1, seed])

    def one_of(*options):
        return options[rng.integers(len(options))]

    name = list(KINDS)[seed % len(KINDS)]
    methods = KINDS[name].methods
    method = methods[seed // len(KINDS) % len(methods)]
    trial = None
    if seed % 2 == 0:
        margin = one_of(0.3, 0.4), one_of(0.6, 0.7)
        trial = {"superiority": one_of(0.9, 0.99), "inferiority": one_of(0, 0.01, 0.05)}
        if seed % 6 == 4:
            trial |= one_of({}, {"equivalence": margin})
        else:
            trial |= {"control": one_of(0, 1), one_of("futility", "equivalence"): margin}
        if "control" in trial and seed % 6 == 0:
            trial |= {"joins": {2: 25}, "success": [(-0.1, trial.pop("superiority"))]}
        elif "control" in trial:
            trial |= {"promote": seed % 4 == 0}
        trial |= {"lower_is_better": seed % 8 in (0, 6)}
    return Study(
        seed=seed,
        kind=name,
        method=method,
        rule=one_of(*(SMOOTH_RULES if method in SAMPLERS else RULES)),
        world=one_of("tidy", "quiet and noisy", "mostly zero", "drifting"),
        trial=trial,
        delay=one_of(0, 3),
        has_history=one_of(False, True),
        has_mask=trial is None and one_of(False, True),
        forgetting=one_of({}, {}, {"discount": 0.95}, {"window": 30}),
        sd=one_of(0.5, 2) if seed % 5 == 3 else None,
        batch=one_of(5, 20) if seed % 4 == 1 or seed % 12 == 6 else None,
    )


def neighbours(study):
    """Studies that differ only in which setting holds a value, and then in one setting."""
    if study.trial and "control" in study.trial:
        other = {"futility": "equivalence", "equivalence": "futility"}
        yield replace(study, trial={other.get(k, k): v for k, v in study.trial.items()})
    yield replace(study, seed=study.seed + 1000)
    if study.trial:
        yield replace(study, trial=study.trial | {"inferiority": 0.02})
    elif "discount" in study.forgetting:
        yield replace(study, forgetting={"discount": 0.96})
    else:
        yield replace(study, rule="UCB" if study.rule == "EpsilonGreedy" else "EpsilonGreedy")


if __name__ == "__main__":
    with open(sys.argv[2], "wb") as file:  # noqa: PTH123
        pickle.dump(draw_study(int(sys.argv[1])).simulate(), file)
