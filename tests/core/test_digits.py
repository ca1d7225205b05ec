"""The signs on which work moves to float64."""

import numpy as np
import pytest

from pp_bandits.core import digits
from pp_bandits.core.digits import Precision
from pp_bandits.core.runtime import precision

NOISE = np.random.default_rng(0).normal(size=(1, 2, 50, 1))


@pytest.mark.parametrize(
    ("theta", "failed", "is_convex", "has_formula", "expected"),
    [
        (NOISE, 0, True, False, "float32"),
        (1e7 + NOISE, 0, False, False, "float64"),
        (NOISE, 1, True, False, "float64"),
        (NOISE, 1, False, False, "float32"),
        (1 + 0 * NOISE, 0, False, False, "float32"),
        (1 + 0 * NOISE, 0, False, True, "float64"),
    ],
)
def test_a_fit_moves_when_its_draws_are_coarse(theta, failed, is_convex, has_formula, expected):
    def fit():
        options = {"is_convex": is_convex, "has_formula": has_formula}
        digits.require_fine_draws(theta.astype("f"), {"failed_fits": failed}, **options)
        return precision()

    assert digits.precisely(fit) == expected


def test_an_agent_tries_float64_once_after_a_failed_fit():
    failed = {"failed_fits": 1}
    assert Precision.USUAL.attempt_after(failed, "float32") is Precision.FLOAT64
    assert Precision.USUAL.attempt_after({"failed_fits": 0}, "float32") is Precision.USUAL
    assert Precision.USUAL.attempt_after(failed, "float64") is Precision.USUAL
    assert Precision.HELD.attempt_after(failed, "float32") is Precision.HELD


def test_an_agents_rows_are_read_when_they_double_or_a_feature_is_large():
    x = np.ones((40, 1))
    far = 1e7 + np.arange(40.0)
    assert digits.has_outgrown("float32", x, far, n_before=31)
    assert not digits.has_outgrown("float32", x, far, n_before=39)
    assert digits.has_outgrown("float32", far[:, None], x[:, 0], n_before=39)
    assert not digits.has_outgrown("float64", x, far, n_before=31)
