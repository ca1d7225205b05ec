import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import special, stats

from pp_bandits.kernels import beta, linalg, random, select
from pp_bandits.kernels.linalg import eigen
from pp_bandits.kernels.sums import Sum

pytestmark = pytest.mark.every_python

words = st.integers(0, 2**32 - 1)


def over_keys(function, n):
    return np.asarray(
        jax.jit(jax.vmap(lambda i: function(random.fork(random.seed_key(i), 0))))(jnp.arange(n))
    )


@given(words, words, words)
def test_threefry_is_the_cipher_that_jax_uses(first, second, counter):
    data = np.array([first, second], np.uint32)
    ours = random.threefry(jax.random.wrap_key_data(data), np.uint32(counter))
    assert np.array_equal(ours, threefry_2x32(tuple(data), np.array([0, counter], np.uint32)))


@pytest.mark.parametrize("n", [0, 1, 3, 8, 9, 50])
def test_a_lone_run_draws_the_numbers_that_it_would_among_others(n):
    def draws(key):
        return jnp.concatenate([random.uniforms(key, n), random.normals(key, n)])

    alone = [jax.jit(draws)(random.fork(random.seed_key(i), 0)) for i in range(3)]
    np.testing.assert_allclose(alone, over_keys(draws, 3), 1e-5)


def test_forked_streams_are_distinct_normal_and_uncorrelated():
    def paths(key):
        keys = [random.fork(random.fork(key, a), b) for a in range(3) for b in range(3)]
        return jnp.concatenate([random.normals(each, 3) for each in [key, *keys]])

    draws = over_keys(paths, 40_000)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-4
    across_streams = np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(60)
    assert np.abs(across_streams).max() < 5 / np.sqrt(len(draws))


def test_gamma_quantiles_are_accurate_for_all_shapes():
    """A Beta draw is a monotone function of two of these, so their errors add to bound its own."""
    shape = np.geomspace(1, 1e5, 120)[:, None]
    z = np.linspace(-5.3, 5.3, 425)
    quantile = np.asarray(beta.gamma_quantile(jnp.float32(shape), jnp.float32(z)), float)
    assert (np.diff(quantile) > 0).all()
    assert np.abs(special.gammainc(shape, quantile) - special.ndtr(z)).max() < 5e-5
    tail = np.where(z < 0, special.gammainc(shape, quantile), special.gammaincc(shape, quantile))
    relative = tail / special.ndtr(-np.abs(z)) - 1
    assert np.abs(relative[:, special.ndtr(-np.abs(z)) > 2e-6]).max() < 0.025


@pytest.mark.parametrize("a", [1, 1.5, 3, 30, 3000, 1e6])
@pytest.mark.parametrize("b", [1, 2, 20, 1e4, 1e6])
def test_beta_cdf_is_within_1e_4_and_its_tails_within_5_percent(a, b):
    """The draw's CDF is an integral over its two normals, done here by quadrature."""
    z = np.linspace(-5.3, 5.3, 4001)
    narrow, wide = max(a, b), min(a, b)
    top, bottom = (
        np.asarray(beta.gamma_quantile(jnp.float32(s), jnp.float32(z)), float)
        for s in (wide, narrow)
    )
    levels = np.array([1e-5, 1e-4, 1e-2, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1 - 1e-4, 1 - 1e-5])
    odds = stats.betaprime.ppf(levels, wide, narrow)
    below = special.ndtr(np.interp(odds[:, None] * bottom, top, z, left=-np.inf, right=np.inf))
    cdf = np.average(below, axis=1, weights=stats.norm.pdf(z))
    assert np.abs(cdf - levels).max() < 1e-4
    assert (np.abs(cdf - levels) < 0.05 * np.minimum(levels, 1 - levels)).all()


@pytest.mark.parametrize("small", [False, True])
def test_beta_draws_follow_their_distribution(small):
    a, b = (
        np.array([[0.05, 0.5, 1, 300], [2, 0.5, 0.2, 40]])
        if small
        else np.array([[1, 2, 900], [1, 7, 80]])
    )
    logits = over_keys(
        lambda key: beta.beta_logits(
            key, jnp.float32(a), jnp.float32(b), small_shapes=bool(a.min() < 1)
        ),
        100_000,
    )
    for column, shapes in zip(logits.T.astype(float), zip(a, b, strict=True), strict=True):
        assert stats.kstest(np.exp(column), stats.betaprime(*shapes).cdf).pvalue > 1e-4


def test_ties_are_fair_and_nan_never_wins():
    arms = over_keys(lambda key: select.any_best(jnp.array([jnp.nan, 5.0, 1.0, 5.0]), key), 10_000)
    assert set(arms) == {1, 3}
    assert abs((arms == 1).mean() - 0.5) < 4 * 0.005


def test_a_million_tenths_add_up():
    total = jax.lax.fori_loop(0, 10**6, lambda _, s: s.add(jnp.float32(0.1)), Sum.zeros())
    assert total.value == pytest.approx(1e5, rel=1e-6)


@pytest.mark.parametrize("size", [1, 6, linalg.SMALL, linalg.SMALL + 1])
def test_factors_and_inverses_match_numpy(size):
    tall = np.random.default_rng(size).normal(size=(2, 3, 4 * size, size))
    matrices = tall.mT @ tall
    expected = np.linalg.cholesky(matrices, upper=True)
    factor, inverse = jax.jit(jax.vmap(linalg.factorise))(matrices)
    assert np.allclose(factor, expected, atol=1e-4)
    for found in (inverse, linalg.invert_upper(factor)):
        assert np.allclose(found, np.linalg.inv(expected), atol=1e-4)
    assert np.isnan(linalg.factorise(jnp.asarray(-matrices[0, 0]))[0]).any()


@pytest.mark.parametrize("size", [1, 2, 7, 24, 30])
def test_eigenvalues_and_vectors_are_lapacks(size):
    halves = np.random.default_rng(size).normal(size=(4, size, size))
    matrices = halves + halves.mT
    matrices[0], matrices[1] = 0, np.ones((size, size))
    values, vectors = map(np.asarray, jax.jit(eigen)(jnp.asarray(matrices)))
    assert np.allclose(np.sort(values), np.linalg.eigvalsh(matrices), atol=2e-4)
    assert np.allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=2e-4)
