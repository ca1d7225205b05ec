"""Read a model's outline from its shapes, and refuse one that breaks the model contract."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.constraints import Constraint

from pp_bandits.core.contracts import Model
from pp_bandits.core.errors import explained
from pp_bandits.internals.epochs import trace_epoch
from pp_bandits.model import sites
from pp_bandits.model.sites import Message, Outline, Site, Trace

USUAL_REWARDS = (1.0, 0.0, 0.5, 2.0)


def read_outline(model: Model, n_arms: int, n_features: int) -> Outline:
    survey = _Survey(model, n_arms, n_features)
    with explained(f"the model, given x with {n_features} features,"), sites.as_numpyro_expects():
        jax.eval_shape(lambda: survey.run())
    if not survey.n_parameters:
        raise ValueError("the model has no latent site, so it has nothing to learn")
    return Outline(
        sites=tuple(survey.latents),
        per_row=tuple(survey.per_row),
        rewards=_rewards_in(survey.support),
        undrawable=survey.undrawable,
        by_chances=survey.by_chances,
    )


class _Survey:
    """Notes from one run of the model. No array may leave that run, so only facts are kept."""

    support: Constraint
    by_chances: bool

    def __init__(self, model: Model, n_arms: int, n_features: int) -> None:
        self.model = model
        self.n_features = n_features
        # A row count unlike any other size shows which shapes follow the rows.
        self.n_rows = 2 * (n_arms + n_features) + 1009
        self.latents: list[Site] = []
        self.per_row: list[str] = []
        self.undrawable: str | None = None

    @property
    def n_parameters(self) -> int:
        return self.latents[-1].span.stop if self.latents else 0

    def run(self) -> None:
        x = jnp.ones((self.n_rows, self.n_features))
        arm = jnp.zeros(self.n_rows, jnp.int32)
        reward = jnp.ones(self.n_rows)
        trace = sites.run(self.model, (x, arm, reward), self._note_latent, jax.random.key(0))
        _require_one_reward_a_row(trace, self.n_rows)
        self.support = sites.static_support(trace["reward"]["fn"])
        self.by_chances = sites.is_given_by_chances(trace["reward"]["fn"])
        for name, site in trace.items():
            self._note_site(name, site)

    def _note_latent(self, site: Message) -> Array:
        """Give it the next place in `theta`, and a value for the model to go on with."""
        name = site["name"]
        shape = sites.shape_of(site)
        if site["fn"].support.is_discrete:
            raise ValueError(f"the model's site {name!r} is discrete; sum it out of the model")
        latent = Site(
            name=name,
            offset=self.n_parameters,
            free_shape=dist.biject_to(site["fn"].support).inverse_shape(shape),
            dims=_axis_names(site, len(shape)),
            role=site["infer"].get("role", ""),
        )
        self.latents.append(latent)
        return jnp.ones(shape)

    def _note_site(self, name: str, site: Message) -> None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"the model's plate {name!r} subsamples; drop subsample_size")
        if site["type"] == "deterministic" and self.n_rows in jnp.shape(site["value"]):
            self.per_row.append(name)
        if site["type"] != "sample" or name == "reward":
            return
        if site["is_observed"]:
            self.undrawable = self.undrawable or f"the term {name!r} changes it"
            if self.n_rows in sites.log_prob(site).shape:
                self.per_row.append(name)
        elif sites.is_improper(site["fn"]) or site["scale"] is not None:
            self.undrawable = self.undrawable or f"that of {name!r} is improper, masked or scaled"


def _axis_names(site: Message, n_axes: int) -> tuple[str, ...]:
    """Its plates and its `event_dims` if they name every axis, and otherwise numbered names."""
    plates = sorted(site["cond_indep_stack"], key=lambda plate: plate.dim)
    names = (*(plate.name for plate in plates), *site["infer"].get("event_dims", ()))
    if len(names) == n_axes:
        return names
    return tuple(f"{site['name']}_dim_{axis}" for axis in range(n_axes))


def _require_one_reward_a_row(trace: Trace, n_rows: int) -> None:
    if not trace.get("reward", {}).get("is_observed"):
        raise ValueError("the model needs numpyro.sample('reward', ..., obs=reward)")
    shapes = {"reward": sites.log_prob(trace["reward"]).shape}
    if sites.states_value(trace):
        shapes["value"] = sites.value(trace).shape
    for name, shape in shapes.items():
        if shape != (n_rows,):
            raise ValueError(
                f"the model's site {name!r} must have one entry a row, but has shape {shape} "
                f"for {n_rows} rows"
            )


def _rewards_in(support: Constraint) -> tuple[float, ...]:
    with jax.core.eval_context(), trace_epoch(None), sites.as_numpyro_expects():
        usual = tuple(reward for reward in USUAL_REWARDS if support(np.float32(reward)))
        return usual or (float(support.feasible_like(np.ones(()))),)
