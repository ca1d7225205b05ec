"""The loop keeps one schedule, however much of its timetable is known beforehand."""

import jax.numpy as jnp
import numpy as np
import pytest

import pp_bandits as pb
from pp_bandits.execute.compiled import executable
from pp_bandits.run import timetable
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.tracing import prepare_environment

ARMS = pb.envs.Bernoulli([0.2, 0.7])


class Diary(pb.Policy):
    """Counts its rows, and the refits that it has had at each number of rows."""

    def __init__(self, refit_every):
        self.refit_every = refit_every

    def init(self, problem, key):
        return {"rows": jnp.int32(0), "refits": jnp.zeros(problem.capacity + 1, jnp.int32)}

    def choose(self, state, x, key):
        return pb.Choice(arm=0)

    def update(self, state, observation):
        return state | {"rows": state["rows"] + 1}

    def refit(self, state, key):
        return state | {
            "refits": state["refits"] + (jnp.arange(len(state["refits"])) == state["rows"])
        }

    def quantities(self, state):
        return {"rows_known": state["rows"]}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("every", "delay", "earlier", "stops"),
    [(4, 0, 0, (12,)), (5, 3, 2, (0, 3, 4, 12)), (5, 40, 0, (5, 10, 12)), (30, 1, 7, (6, 12))],
)
def test_refits_and_inspections_fall_where_they_should(
    device, every, delay, earlier, stops, request
):
    if device == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    steps = stops[-1]
    env, _ = prepare_environment(ARMS, steps)
    problem = pb.Problem(n_arms=2, n_features=0, capacity=earlier + steps)
    ones = np.ones(earlier)
    history = {"x": np.zeros((earlier, 0)), "arm": ones, "reward": ones, "prob": ones}
    options = {"history": history if earlier else None, "late": delay > 0}
    learner = prepare(Diary(every), problem, inspect=lambda state, key: state, **options).learner
    loop = Loop(env, learner, Recorder(steps, stops=stops), delay=delay)
    seeds = np.zeros(1, np.uint32)
    run, _ = executable(loop, seeds)(seeds)

    known = earlier + (np.arange(steps) - delay).clip(0)
    assert run.records["policy"]["rows_known"][0].tolist() == known.tolist()
    rows = np.arange(earlier + steps + 1)
    is_due = (rows % every == 0) | (rows == earlier) | (rows == earlier + steps)
    seen = run.inspected.seen
    assert seen["rows"][0].tolist() == [earlier + stop for stop in stops]
    for stop, refits in zip(stops, seen["refits"][0], strict=True):
        assert refits.tolist() == (is_due & (rows <= earlier + stop)).tolist()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_timetable_too_long_to_compile_is_left_open():
    stops = [n * n for n in range(40)]
    (legs,) = timetable.timetable(steps=39**2, delay=0, refit_every=7, earlier_rows=0, stops=stops)
    assert legs.ends.tolist() == stops and legs.leg.blocks == (timetable.Blocks(),)


def test_on_a_cpu_other_refits_and_stops_are_the_same_program():
    def machine(every, stops):
        env, problem = prepare_environment(ARMS, 12)
        learner = prepare(Diary(every), problem, inspect=lambda state, key: state).learner
        loop = Loop(env, learner, Recorder(12, stops=stops))
        return executable(loop, np.zeros(1, np.uint32))._machine

    assert machine(2, (3, 12)) is machine(5, (7, 12))


class Lazy(pb.policies.Wrapper):
    refit_every = 1000


class LazyUCB(pb.policies.UCB1):
    refit_every = 1000


@pytest.mark.parametrize("policy", [Lazy(pb.policies.UCB1()), LazyUCB()])
def test_a_refit_every_that_would_change_nothing_is_refused(policy):
    with pytest.raises(ValueError, match="refit_every is 1,000, which would change nothing"):
        pb.simulate(ARMS, {"lazy": policy}, steps=10, seeds=1)
    with pytest.raises(ValueError, match="would change nothing"):
        pb.Agent(policy, n_arms=2)


def test_a_policy_that_never_learns_or_that_learns_in_refit_may_have_any_refit_every():
    _, problem = prepare_environment(ARMS, 10)
    bayes = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
    for policy in (pb.policies.Fixed(0), bayes):
        assert prepare(Lazy(policy), problem).learner.refit_every == 1000
