"""Both errors of `compare`, on fits that plain NumPy draws from known normal posteriors."""

import json
from collections import Counter

import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import pp_bandits as pb


def normals(rng, n_arms, draws=1000, memory=0.0):
    """Four chains of unit normals; `memory` is the correlation of successive draws."""
    noise = rng.normal(size=(4, draws + 200, n_arms))
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=1)[:, 200:]


def as_fit(w, *, chooses=None, path="laplace-glm", attrs=(), **diagnostics):
    """A fit as `pb.fit` lays it out, in which arm `a` is worth `w[a]`, or else `chooses[a]`."""
    n_arms, at = w.shape[-1], {"checkpoint": [10]}
    best = (w if chooses is None else chooses).argmax(-1).ravel()
    p_best = np.bincount(best, minlength=n_arms) / len(best)
    coords = at | {"arm": np.arange(n_arms).astype(str)}
    counts = {name: ("checkpoint", [n]) for name, n in (diagnostics | {"seconds": 1.0}).items()}
    groups = {
        "posterior": {"w": (("chain", "draw", "checkpoint", "arm"), w[:, :, None])},
        "diagnostics": counts | {"pulls": (("checkpoint", "arm"), np.ones((1, n_arms), int))},
        "decisions": {"p_best": (("checkpoint", "row", "arm"), [[p_best]]), "row": [0]},
    }
    if path.startswith("nuts"):
        groups["sample_stats"] = {"acceptance_rate": (("chain", "draw"), np.ones(w.shape[:2]))}
    fit = xr.DataTree.from_dict({k: xr.Dataset(v, coords) for k, v in groups.items()})
    same = ("model", "versions", "device", "dtype", "log_digest", "caveat")
    fit.attrs = dict.fromkeys(same, "") | {"path": path, "compile_seconds": 0.0, "log_rows": 1}
    fit.attrs |= {"model_signature": np.zeros(3), **dict(attrs)}
    return fit


def as_nuts(rng, n_arms):
    # About NUTS's own effective size for p_best on these problems: 3,000 of 4,000 draws.
    return as_fit(normals(rng, n_arms, memory=0.25), path="nuts-glm")


def first_changed(w, change):
    return np.concatenate([change(w[..., :1]), w[..., 1:]], -1)


def heavier_tail(z):
    """15% above the 95% quantile, with the mean and sd still inside their limits."""
    return np.where((z > stats.norm.isf(0.15)) & (z < 1.7), 1.7, z)


def other_choices(rng, n_arms, favoured):
    """Scores whose winner is one of the first `favoured` arms 0.1 more often than is right."""
    first = np.arange(n_arms) < favoured
    chances = 1 / n_arms + np.where(first, 0.1 / favoured, -0.1 / (n_arms - favoured))
    return np.eye(n_arms)[rng.choice(n_arms, (4, 1000), p=chances)]


def wrong_fits(rng, n_arms):
    """Each is off by twice one limit. Errors of a parameter are kept out of the decisions."""
    w = normals(rng, n_arms)
    changes = {
        "shift": lambda z: z + 0.5,
        "wide": lambda z: z * 1.5,
        "narrow": lambda z: z / 1.5,
        "tail": heavier_tail,
    }
    return {name: as_fit(first_changed(w, f), chooses=w) for name, f in changes.items()} | {
        "choices, one arm": as_fit(w, chooses=other_choices(rng, n_arms, 1)),
        "choices, all arms": as_fit(w, chooses=other_choices(rng, n_arms, n_arms // 2)),
    }


def verdict(approx, reference):
    return pb.compare(approx, reference=reference).squeeze("checkpoint")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.long
@pytest.mark.parametrize(("n_arms", "seeds"), [(2, 100), (10, 20), (50, 10)])
def test_both_error_rates(rng, n_arms, seeds):
    counts = Counter()
    for _ in range(seeds):
        wrong = wrong_fits(rng, n_arms)
        fits = wrong | {"exact": as_fit(normals(rng, n_arms))}
        counts.update(zip(fits, verdict(fits, as_nuts(rng, n_arms))["verdict"].values, strict=True))
    print(n_arms, {f"{name}: {said}": n for (name, said), n in counts.items()})
    mistakes = [seeds - counts["exact", "trusted"], *(counts[name, "trusted"] for name in wrong)]
    assert max(mistakes) <= stats.binom.isf(0.01, seeds, 0.05)


def test_each_kind_of_error_is_caught_and_named(rng):
    report = verdict(wrong_fits(rng, 3), as_nuts(rng, 3))
    assert (report["verdict"] == "not trusted").all()
    causes = ["the mean of w[0]", "the sd of w[0]", "the sd of w[0]", "tail of w[0]", "Thompson"]
    assert all(cause in text for cause, text in zip(causes, report["reason"].values, strict=False))
    assert report["trusted_for_decisions"].values.tolist() == [True] * 4 + [False] * 2


def test_noise_is_not_taken_for_disagreement_among_many_arms(rng):
    w = normals(rng, 50)
    fits = {"exact": as_fit(w), "off": as_fit(w, chooses=other_choices(rng, 50, 25))}
    report = verdict(fits, as_nuts(rng, 50))
    assert abs(report["p_best"][0] - report["reference_p_best"]).sum() / 2 > 0.05
    assert report["trusted"].values.tolist() == [True, False]
    assert (abs(report["disagreement"] - [0, 0.1]) < 4 * report["disagreement_se"]).all()


def test_the_error_of_the_disagreement_is_its_spread(rng):
    fits = [as_fit(normals(rng, 2, 250) + np.array([1, 0])) for _ in range(30)]
    names = ["disagreement", "disagreement_se"]
    found = xr.concat([verdict(fit, as_nuts(rng, 2))[names] for fit in fits], "seed")
    errors = (found["disagreement"] - (stats.norm.cdf(0.5**0.5) - 0.5)) / found["disagreement_se"]
    assert 0.001 < stats.chi2.cdf((errors**2).sum(), 30) < 0.999


def test_too_few_draws_give_no_verdict(rng):
    fits = {str(seed): as_fit(normals(rng, 20, 25)) for seed in range(10)}
    report = verdict(fits, as_nuts(rng, 20))
    assert (report["verdict"] == "no verdict").sum() >= 8
    assert not (report["trusted"] | report["trusted_for_decisions"]).any()


def apart(w, by):
    return first_changed(w, lambda z: z + by * np.array([1, 1, -1, -1])[:, None, None])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda w: as_fit(w, divergences=60), "60 divergences"),
        (lambda w: as_fit(w, stuck_chains=1), "1 stuck chains"),
        (lambda w: as_fit(w, failed_fits=1), "did not converge"),
        (lambda w: as_fit(w, own_trouble=2.0), "2 own trouble"),
        (lambda w: as_fit(first_changed(w, lambda z: z * np.nan)), "w[0] are NaN"),
        (lambda w: as_fit(np.where(w == w.max(), np.inf, w)), "NaN or infinite"),
        (lambda w: as_fit(w * np.nan), "NaN"),
        (lambda w: as_fit(apart(w, 0.16)), "R-hat 1.01"),
        (lambda w: as_fit(w[:, :25].repeat(40, 1)), "ESS"),
    ],
)
def test_both_sides_must_be_healthy(rng, spoil, cause):
    ill, well = spoil(normals(rng, 3)), as_nuts(rng, 3)
    for report, said in ((verdict(ill, well), "not trusted"), (verdict(well, ill), "no verdict")):
        assert report["verdict"] == said and not report["trusted_for_decisions"]
        assert "unhealthy" in report["reason"].item() and cause in report["reason"].item()


def test_measurements_and_constants_are_no_trouble(rng):
    def fit():
        w = normals(rng, 3)
        return as_fit(first_changed(w, np.ones_like), chooses=w, divergences=3, own_shift=0.07)

    assert verdict(fit(), fit())["trusted"]
    assert "the sd of w[0] is 0.00" in verdict(fit(), as_nuts(rng, 3))["reason"].item()


@pytest.mark.parametrize(
    ("draws", "k", "trusted"), [(1000, 0.69, True), (1000, 0.71, False), (250, 0.68, False)]
)
def test_the_limit_of_k_depends_on_the_draws(rng, draws, k, trusted):
    report = verdict(as_fit(normals(rng, 2, draws), pareto_k=k), as_nuts(rng, 2))
    assert report["trusted"] == trusted and ("Pareto k" in report["reason"].item()) != trusted


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"attrs": {"try_next": "EP()"}}, "try EP()"),
        ({"attrs": {"try_next": ""}}, "try NUTS()"),
        ({"path": "nuts-generic"}, "more warm-up and draws"),
    ],
)
def test_the_reason_says_what_to_try(rng, options, advice):
    w, reference = normals(rng, 2), as_nuts(rng, 2)
    assert advice in verdict(as_fit(w + 1, **options), reference)["reason"].item()
    assert advice not in verdict(as_fit(w, **options), reference)["reason"].item()


def test_only_latent_sites_are_compared_in_whatever_order(rng):
    approx, reference = as_fit(normals(rng, 2)), as_nuts(rng, 2)
    w, theirs = approx["posterior"].dataset["w"], reference["posterior"].dataset["w"]
    approx["posterior"] = xr.Dataset({"derived": w * np.nan, "b": w + 9, "w": w})
    reference["posterior"] = xr.Dataset({"w": theirs, "b": theirs + 9})
    approx.attrs["latent_sites"] = json.dumps(["b", "w"])
    report = verdict(approx, reference)
    assert report["trusted"] and report.sizes["parameter"] == 4


def test_a_dict_of_fits_adds_the_dimension_method(rng, tmp_path):
    w, reference = normals(rng, 3), as_nuts(rng, 3)
    fits = {"good": as_fit(w, pareto_k=0.1), "reference": as_fit(w + 1, path="own")}
    pb.save(pb.compare(fits, reference=reference), tmp_path / "report.nc")
    report = pb.load(tmp_path / "report.nc")
    assert report["trusted"].dims == ("method", "checkpoint") and "method" not in report["ess"].dims
    for name, fit in fits.items():
        alone = pb.compare(fit, reference=reference)
        assert alone["method"].values.tolist() == ["approx", "reference"]
        for variable, values in alone.sel({"method": "approx"}).data_vars.items():
            np.testing.assert_array_equal(report.sel({"method": name})[variable], values)
        np.testing.assert_array_equal(report["reference_p_best"], alone["p_best"][1])
    with pytest.raises(ValueError, match="dict of them"):
        pb.compare({}, reference=reference)
    with pytest.raises(ValueError, match="other: the two fits are of different logs"):
        pb.compare({"other": as_fit(w, attrs={"log_digest": "x"})}, reference=reference)
