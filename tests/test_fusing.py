"""A program that is rewritten for a CPU computes what the plain one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pp_bandits.execute.compiled import machine_for

pytestmark = pytest.mark.every_python


def plain(a):
    return jnp.tanh(a @ a.T @ a / 400)


def sorting(a):
    return lax.fori_loop(0, 3, lambda _, b: plain(b), jnp.sort(a) + 1)


def scattering(a):
    return a.at[jnp.abs(a[:, 0]).astype(int) % 3].add(a / 40)


def large(a):
    return jnp.tanh(jnp.tile(a, (4, 4)) @ jnp.tile(a, (4, 4)) / 9)[:20, :20]


@pytest.mark.parametrize(
    ("turn", "fused"), [(plain, True), (sorting, True), (large, False), (scattering, None)]
)
@pytest.mark.parametrize("finish", [jnp.exp, jnp.sort])
def test_a_fused_loop_gives_the_plain_loops_result(turn, fused, finish):
    @jax.jit
    def loop(a, turns, unused, empty):
        ends = lax.fori_loop(0, turns, lambda _, s: (turn(s[0]), s[1], s[2]), (a, unused, empty))
        return finish(ends[0] / 9)

    arguments = np.random.default_rng(0).normal(size=(20, 20)).astype("f"), 3, 1.0, np.zeros(0)
    expected, trace = loop(*arguments), loop.trace(*arguments)
    compiled = machine_for(trace, jax.devices("cpu")[0]).ready()[0]
    assert np.allclose(compiled(*arguments), expected, atol=1e-4)
    assert fused is None or ('inlineable="false"' in compiled.as_text()) == fused


@pytest.mark.parametrize(
    "program",
    [
        lambda a: a,
        lambda a: (a, a + 1, a),
        lambda a: [-a] * 2,
        lambda a: (),
        lambda a: jnp.ones(2),
        lambda a: a.astype(int) * 0,
        lambda a: lax.while_loop(lambda b: False, lambda b: b + a, jnp.ones(3)),
        lambda a: jnp.sort(lax.fori_loop(0, 1, lambda _, b: jnp.ones(3), a)),
    ],
)
def test_a_program_that_xla_reduces_to_little_or_nothing_still_runs(program):
    given = np.arange(3, dtype="f")
    compiled = machine_for(jax.jit(program).trace(given), jax.devices("cpu")[0]).ready()[0]
    np.testing.assert_array_equal(compiled(given), program(given))
