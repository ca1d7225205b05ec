"""What is read off a trace, on each JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pp_bandits.internals.halves import cut_at_linear_scalar
from pp_bandits.internals.programs import traced
from pp_bandits.internals.reading import keeps_first_argument, largest_intermediate, reads_argument
from pp_bandits.internals.sigmoid import logits_behind

pytestmark = pytest.mark.every_python
THREE = np.arange(3, dtype="f")


def test_an_argument_is_read_only_if_a_result_needs_it():
    assert reads_argument(lambda pair: (1.0, pair[1] * THREE), (THREE, THREE))
    assert not reads_argument(lambda a: (jnp.sin(a), jnp.cos(THREE))[1], THREE)
    assert not reads_argument(lambda nothing: jnp.cos(THREE), None)


def test_the_largest_intermediate_is_found_within_calls_and_only_for_the_part_asked():
    outer = jax.jit(lambda a: jnp.outer(a, a).sum())
    program = traced(lambda a: {"wide": outer(a), "narrow": (2 * a).sum()}, THREE)
    assert [largest_intermediate(p) for p in (program, program["narrow"])] == [9, 3]


def test_a_program_keeps_its_first_argument_only_in_order_and_untouched():
    def keeps(function):
        return keeps_first_argument(traced(function, [THREE, THREE], THREE))

    assert keeps(lambda state, other: (2.0 * other, state)[1])
    assert not keeps(lambda state, other: state[::-1])
    assert not keeps(lambda state, other: [state[0], other])


def test_logits_are_found_behind_a_sigmoid_and_nothing_else():
    assert logits_behind(lambda: jax.nn.sigmoid(40 * jnp.asarray(THREE))[::1]).tolist() == [
        0,
        40,
        80,
    ]
    assert logits_behind(lambda: jax.nn.sigmoid(THREE) / 2) is None
    assert logits_behind(lambda: THREE) is None


def test_a_function_is_cut_only_where_one_linear_scalar_crosses():
    head, tail, shape = cut_at_linear_scalar(lambda w, x: jnp.sin(w @ (x + THREE)), THREE, THREE)
    assert head(THREE, THREE) == 10
    assert tail(jnp.full(shape, 2.0), THREE, THREE) == pytest.approx(np.sin(2))
    assert cut_at_linear_scalar(lambda w, x: jnp.sin(w @ x) * jnp.cos(w[0]), THREE, THREE) is None
