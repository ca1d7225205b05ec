"""Score the built-in methods on the standard problems, for the figure in docs/laplace.md."""

import argparse
from pathlib import Path

import xarray as xr

import pp_bandits as pb

METHODS = {
    "conjugate": pb.Conjugate(),
    "laplace": pb.Laplace(),
    "ep": pb.EP(),
    "variational": pb.Variational(),
    "nested": pb.NestedLaplace(),
    "auto": pb.Auto(),
    "nuts": pb.NUTS(),
}
RUNS = {
    "rare": 400,
    "dose": 96,
    "correlated": 96,
    "ordinal": 160,
    "outliers": 1024,
    "hierarchy": 256,
    "sparse": 400,
    "wide": 96,
}
"""More where regret varies more."""
JUDGED = 8


def card_on(problem: str, folder: Path) -> xr.Dataset:
    card = pb.scorecard(
        METHODS, problems=[problem], seeds=RUNS[problem], judged=JUDGED, checkpoint=folder / "kept"
    )
    pb.save(card, folder / f"{problem}.nc")
    print(pb.metrics.table(card, wide=True).to_string())
    print(card[["regret", "regret_se", "health"]].to_dataframe().to_string(), flush=True)
    return card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/standard_card"))
    folder = parser.parse_args().out
    cards = [card_on(problem, folder) for problem in RUNS]
    whole = xr.concat(cards, "problem").assign_attrs(seeds=min(RUNS.values()))
    pb.save(whole, folder / "scorecard.nc")
    pb.plots.save(pb.plots.scorecard(whole), folder / "scorecard")


if __name__ == "__main__":
    main()
