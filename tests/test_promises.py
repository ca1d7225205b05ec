"""What releases promise: the public surface, and that stored files keep opening.

A line may be added to public_surface.txt, or gain an option with a default. No file in formats/ is
ever rewritten: a new format version gets a new folder.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_posterior

import pp_bandits as pb
from pp_bandits.cli import arguments

HERE = Path(__file__).parent
FORMAT_1 = HERE / "formats" / "1"
TARGET = ["constrain", "draw_prior", "log_density", "log_likelihood", "log_prior", "values"]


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
        inherited = {member for base in value.__mro__[1:] for member in vars(base)}
        for member in sorted(set(vars(value)) - inherited - set(fields)):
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
    assert surface() == (HERE / "public_surface.txt").read_text().splitlines()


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
