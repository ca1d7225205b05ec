"""The ordinal model beside the published warfarin bandits, on the published features.

The table is Figure 4d of Bastani, Bayati and Khosravi, Management Science 67(3), 2021.
"""

import argparse
from pathlib import Path

import xarray as xr

import pp_bandits as pb

PATIENTS = 5520
PUBLISHED = {
    "least squares in hindsight": 0.3148,
    "greedy": 0.3546,
    "OLS bandit": 0.3850,
    "Greedy-First": 0.3869,
    "linear Thompson": 0.4145,
    "always medium": 0.4587,
    "OFUL": 0.4997,
}


def run(path: Path, seeds: int) -> xr.Dataset:
    env = pb.tables.read_labelled(path, label=-1, format=pb.tables.Format(header=False))
    model = pb.models.Ordinal(3, env.n_features, prior_scale=0.5, log_h_loc=0.4)
    policies = {
        "ordinal Thompson": pb.Bayes(model, pb.Laplace(), pb.rules.Thompson(), refit_every=10),
        "ordinal greedy": pb.Bayes(model, pb.Laplace(), pb.rules.Greedy(), refit_every=10),
        "always medium": pb.policies.Fixed(1),
    }
    return pb.simulate(
        env, policies, steps=PATIENTS, seeds=seeds, record_every=PATIENTS, progress=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="93 features and then the dose level, with no header"
    )
    parser.add_argument("--seeds", type=int, default=32, help="the number of shuffles")
    args = parser.parse_args()
    try:
        right = pb.metrics.reward(run(args.file, args.seeds))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(f"Share of wrong doses after {PATIENTS:,} patients. Nothing here is dosing advice.")
    print(f"Measured here, over {args.seeds} shuffles:")
    for name, row in right.to_dataframe().iterrows():
        print(f"  {name:28}{1 - row['mean']:.4f} ± {row['se']:.4f}")
    print("Published, for learners that do not use the order of the doses:")
    for name, wrong in PUBLISHED.items():
        print(f"  {name:28}{wrong:.4f}")


if __name__ == "__main__":
    main()
