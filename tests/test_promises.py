"""What releases promise: the public surface, and that stored files keep opening.

Lines are only ever added to public_surface.txt; a call that gains an option gets a second line. No
file in formats/ is ever rewritten: a new format version gets a new folder.
"""

import dataclasses
import inspect
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import assert_posterior

import pp_bandits as pb
from pp_bandits.cli import arguments

HERE = Path(__file__).parent
FORMAT_1 = HERE / "formats" / "1"
TARGET = ["constrain", "draw_prior", "log_density", "log_likelihood", "log_prior", "values"]

NAMES = [getattr(pb, name) for name in pb.__all__]
PUBLIC = NAMES + [getattr(m, n) for m in NAMES if inspect.ismodule(m) for n in m.__all__]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def lines_of(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from lines_of(f"{name}.{member}", getattr(value, member))
    elif value is pb.Target:
        yield from (f"{name}.{member}{signature(getattr(value, member))}" for member in TARGET)
    elif inspect.isclass(value):
        built = inspect.isfunction(value.__init__) and value is not pb.Belief
        yield name + (signature(value.__init__) if built else "")
        fields = value.__dataclass_fields__ if dataclasses.is_dataclass(value) else ()
        bases = [
            base
            for base in value.__mro__[1:]
            if base in PUBLIC or "pp_bandits" not in base.__module__
        ]
        inherited = {member for base in bases for member in dir(base)}
        for member in sorted(set(dir(value)) - inherited - set(fields)):
            if not member.startswith("_"):
                found = getattr(value, member)
                yield f"{name}.{member}" + (signature(found) if callable(found) else "")
    else:
        yield name + signature(value)


def surface():
    commands = [
        f"pp-bandits {name} {flags} {arguments._EVERYWHERE}"
        for name, (_, flags) in arguments._COMMANDS.items()
    ]
    return [*lines_of("pb", pb), *commands]


def test_the_public_surface_is_pinned():
    pinned, now = (HERE / "public_surface.txt").read_text().splitlines(), surface()
    assert not set(now) - set(pinned)
    assert not [old for old in pinned if not any(extends(new, old) for new in now)]


def extends(new, old):
    """Whether all that the old line allowed, the new one does."""
    if old.startswith("pp-bandits"):
        was, now = set(old.split()), set(new.split())
        required = {flag for flag in now if flag.endswith("!")}
        return required <= was and {w.rstrip("!") for w in was} <= {w.rstrip("!") for w in now}
    added = new.removeprefix(old.removesuffix(")"))
    return new == old or (old.endswith(")") and bool(re.fullmatch(r"(, (\*|\w+=.*?))+\)", added)))


def test_a_broken_promise_would_be_noticed():
    assert extends("f(a, *, b=1)", "f(a)") and not extends("f(a, b)", "f(a)")
    assert not extends("f(a=2)", "f(a=1)") and not extends("pp-bandits x --a!", "pp-bandits x --a")


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (HERE.parent / "docs" / "reference.md").read_text()))
    modules = [pb, *filter(inspect.ismodule, (getattr(pb, name) for name in pb.__all__))]
    assert {name for module in modules for name in module.__all__} <= words


def test_format_1_runs_open():
    runs = pb.load(FORMAT_1 / "runs.nc")
    assert pb.metrics.regret(runs)["mean"].values == pytest.approx([0.5 * 20, 0])
    assert runs["arm_name"].values.tolist() == ["0", "1"] and runs.attrs["steps"] == 20


def test_a_format_1_agent_carries_on_and_its_fit_compares_with_a_new_one():
    def policy(alpha):
        model = pb.models.BetaBernoulli(2, alpha=alpha)
        return pb.Bayes(model, pb.Conjugate(), pb.rules.Greedy())

    agent = pb.Agent.load(FORMAT_1 / "agent.nc", policy(2))
    assert agent.log["reward"].values.tolist() == [0, 0, 1, 1, 1]
    assert agent.choose().arm == 1
    new = agent.posterior()
    # Three successes on a Beta(2, 1) prior.
    assert_posterior(new["posterior"]["p"].sel(arm="ü")[..., 0], 5 / 6, np.sqrt(5 / 36 / 7))
    report = pb.compare(pb.load(FORMAT_1 / "fit.nc"), reference=new)
    assert (abs(report["mean_shift"]) < 4 * report["mean_shift_se"]).all()
    with pytest.raises(ValueError, match="another policy, model or prior"):
        pb.Agent.load(FORMAT_1 / "agent.nc", policy(1))


def test_a_format_1_agent_with_features_carries_on():
    policy = pb.Bayes(pb.models.Linear(2, 2), pb.Laplace(), pb.rules.Greedy())
    agent = pb.Agent.load(FORMAT_1 / "linear_agent.nc", policy)
    assert agent.choose([[1, 2], [1, -2]]).arm.tolist() == [0, 1]


def test_format_1_agents_of_built_in_policies_load_without_a_warning():
    with warnings.catch_warnings(action="error", category=pb.HealthWarning):
        policy = pb.Bayes(pb.models.Linear(2, 2), pb.Laplace(), pb.rules.Greedy())
        assert pb.Agent.load(FORMAT_1 / "linear_agent.nc", policy).log.sizes["step"]


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_checkpoint_folder_opens_as_the_runs_that_it_gave(version):
    folder = HERE / "formats" / version
    opened, given = pb.load(folder / "checkpoint"), pb.load(folder / "checkpoint_runs.nc")
    xr.testing.assert_equal(opened.drop_vars("path"), given.drop_vars("path"))


def test_the_defaults_give_the_runs_of_the_first_release():
    given = pb.load(FORMAT_1 / "checkpoint_runs.nc").sel(policy=["ts"])
    env = pb.envs.Labelled(
        np.arange(12.0)[:, None], ["a: b", "it's", "ü"] * 4, feature_names=["size"]
    )
    policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Thompson())
    runs = pb.simulate(env, {"ts": policy}, steps=12, seeds=range(7, 31))
    xr.testing.assert_equal(runs.drop_vars("settings"), given.drop_vars("settings"))


def test_format_2_files_open_and_carry_on():
    folder = HERE / "formats" / "2"
    trials = pb.metrics.trial(pb.load(folder / "checkpoint_runs.nc"))["mean"]
    assert trials.sel(quantity="size").values.ravel().tolist() == [22, 30]
    policy = pb.Bayes(
        pb.models.Linear(3, 2, pooled=True), pb.Conjugate(), pb.rules.Greedy(), window=4
    )
    with warnings.catch_warnings(action="error", category=pb.HealthWarning):
        agent = pb.Agent.load(folder / "agent.nc", policy)
    assert agent.log.sizes["step"] == 5
    assert agent.choose([1], available=[1, 1, 0], arm_x=[[0], [1], [2]]).arm == 1
    report = pb.compare(pb.load(folder / "fit.nc"), reference=agent.posterior())
    assert (abs(report["mean_shift"]) < 4 * report["mean_shift_se"]).all()


def test_a_subclass_keeps_its_own_setting_under_a_name_that_bayes_now_uses():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class AsField(pb.Bayes):
        discount: float = 0.5

    class AsAttribute(pb.Bayes):
        window = 1

    class Told(pb.Rule):
        def choose(self, belief, key):
            return pb.Choice(arm=0, probs=belief.mean)

    parts = pb.models.BetaBernoulli(1), pb.Conjugate(), Told()
    assert (AsField(*parts).discount, AsAttribute(*parts).window) == (0.5, 1)
    for kind in (AsField, AsAttribute):
        agent = pb.Agent(
            kind(*parts), n_arms=1, history=pb.as_log(arm=[0] * 8, reward=[0] * 8, n_arms=1)
        )
        assert agent.choose().probs == pytest.approx([0.1])


def test_a_rule_takes_a_belief_with_only_the_first_releases_members():
    belief = SimpleNamespace(n_arms=2, mean=np.array([0.0, 1.0]), sd=np.array([3.0, 1.0]))
    assert pb.rules.UCB().choose(belief, jax.random.key(0)).arm == 0
