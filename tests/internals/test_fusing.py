"""A program that is rewritten for a CPU computes what the plain one does."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pp_bandits.execute.compiled import machine_for
from pp_bandits.internals import compiling

pytestmark = pytest.mark.every_python
NEEDS_FUSING = pytest.mark.skipif(not compiling.may_fuse(), reason="this JAX is not in TESTED_WITH")


@pytest.fixture(autouse=True)
def no_fallback_hides_a_fault(caplog):
    yield
    assert not caplog.get_records("call")


def compile_(trace):
    return machine_for(trace, jax.devices("cpu")[0]).compiled()


def is_marked(compiled):
    return 'inlineable="false"' in compiled.as_text()


def plain(a):
    return jnp.tanh(a @ a.T @ a / 400)


def sorting(a):
    return lax.fori_loop(0, 3, lambda _, b: plain(b), jnp.sort(a) + 1)


def scattering(a):
    return a.at[jnp.abs(a[:, 0]).astype(int) % 3].add(a / 40)


def large(a):
    return jnp.tanh(jnp.tile(a, (4, 4)) @ jnp.tile(a, (4, 4)) / 9)[:20, :20]


@NEEDS_FUSING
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
    compiled = compile_(trace)
    assert np.allclose(compiled(*arguments), expected, atol=1e-4)
    assert fused is None or is_marked(compiled) == fused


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
    compiled = compile_(jax.jit(program).trace(given))
    np.testing.assert_array_equal(compiled(given), program(given))


@pytest.mark.parametrize(
    ("formula", "left", "right"),
    [
        ("km,nk->nm", (5, 7), (6, 5)),
        ("mk,kn->mn", (6, 5), (5, 1001)),
        ("mk,kn->mn", (3, 301), (301, 4)),
        ("mk,kn->mn", (131, 3), (3, 35)),
        ("mbk,knb->bmn", (35, 2, 3), (3, 131, 2)),
        ("aijm,jnia->amn", (2, 13, 11, 5), (11, 4, 13, 2)),
        ("k,kn->n", (18,), (18, 130)),
        ("km,k->m", (301, 3), (301,)),
        ("bk,bnk->bn", (1, 40), (1, 7, 40)),
        ("bmk,bkn->bmn", (0, 3, 3), (0, 3, 3)),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fused_product_is_the_product(formula, left, right, dtype):
    generator = np.random.default_rng(0)
    factors = [generator.integers(-9, 9, shape).astype(dtype) for shape in (left, right)]
    with jax.enable_x64(dtype == "float64"):
        compiled = compile_(jax.jit(lambda *each: jnp.einsum(formula, *each)).trace(*factors))
        np.testing.assert_array_equal(compiled(*factors), np.einsum(formula, *factors))


def many_small_steps(a, turns):
    """With a product of transposes, and one that is too long for a tile."""

    def turn(_, b):
        b = jnp.tanh(b.T @ b.T).T
        for _ in range(12):
            b = b / (1 + b.max(0)[:, None] ** 2) + 0.25
        return b

    def block(_, b):
        wide = jnp.tile(lax.fori_loop(0, 20, turn, b), (1, 50))
        return jnp.tanh(wide @ wide.T)

    return lax.fori_loop(0, turns, block, a)


SMALL = np.eye(4, dtype="f"), 3


def new_trace():
    return jax.jit(lambda *arguments: many_small_steps(*arguments)).trace(*SMALL)


def with_large_buffers(a, turns):
    def turn(t, state):
        b, firsts, seconds = state
        b = many_small_steps(b, 1)
        return b, firsts.at[t].set(b[0]), seconds.at[t].set(b[1])

    buffer = jnp.zeros((20_000, 4))
    return jnp.stack(lax.fori_loop(0, turns, turn, (a, buffer, buffer + 1))[1:])


@NEEDS_FUSING
@pytest.mark.parametrize("program", [many_small_steps, with_large_buffers])
def test_fusing_pays(program, monkeypatch):
    """XLA leaves the mark on a call that it declines to fuse, so only the time tells."""
    results = []

    def seconds():
        compiled = compile_(jax.jit(program).trace(*SMALL))
        start = time.process_time()
        results.append(np.asarray(compiled(SMALL[0], 2000)))
        return time.process_time() - start

    fused = seconds()
    monkeypatch.setenv("PP_BANDITS_FUSE", "0")
    assert fused < seconds() / 1.5
    assert np.allclose(*results, atol=1e-5)


def assert_plain(trace):
    compiled = compile_(trace)
    assert not is_marked(compiled)
    assert np.allclose(compiled(*SMALL), many_small_steps(*SMALL), atol=1e-5)


def test_fusing_can_be_switched_off_even_for_a_program_that_was_fused(monkeypatch):
    trace = new_trace()
    assert is_marked(compile_(trace)) == compiling.may_fuse()
    monkeypatch.setenv("PP_BANDITS_FUSE", "0")
    assert_plain(trace)


def test_an_untested_jax_runs_the_plain_program(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    assert_plain(new_trace())


def fail_halfway(module):
    raise AttributeError("renamed since")


def spoil(module):
    *_, last = module.body.operations
    last.operation.erase()


@NEEDS_FUSING
@pytest.mark.parametrize("mishap", [fail_halfway, spoil])
def test_a_module_that_cannot_be_rewritten_or_compiled_runs_plain(mishap, monkeypatch, caplog):
    fuse_loops = compiling.fuse_loops

    def rewrite(module, **options):
        fuse_loops(module, **options)
        mishap(module)

    monkeypatch.setattr(compiling, "fuse_loops", rewrite)
    assert_plain(new_trace())
    assert "could not be fused" in caplog.text
    caplog.clear()
