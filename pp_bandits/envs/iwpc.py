"""The real patients of the International Warfarin Pharmacogenetics Consortium, and its formulas.

Coefficients and the VKORC1 imputation rule are from the supplement to N Engl J Med 2009;360:753.
Nothing here is dosing advice.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.records import Choice, Problem
from pp_bandits.envs.dose import HIGH_ABOVE_MG, LEVELS, LOW_BELOW_MG
from pp_bandits.envs.labelled import Labelled
from pp_bandits.io.files import PathLike
from pp_bandits.io.tables.grid import note
from pp_bandits.io.tables.table import Format, Table
from pp_bandits.kernels import select

DOSE_COLUMN = "Therapeutic Dose of Warfarin"
# Each term's weight in the clinical and in the pharmacogenetic formula for sqrt(mg a week).
TERMS = {
    "intercept": (4.0376, 5.6044),
    "age": (-0.2546, -0.2614),
    "height": (0.0118, 0.0087),
    "weight": (0.0134, 0.0128),
    "VKORC1 A/G": (0, -0.8677),
    "VKORC1 A/A": (0, -1.6974),
    "VKORC1 unknown": (0, -0.4854),
    "CYP2C9 *1/*2": (0, -0.5211),
    "CYP2C9 *1/*3": (0, -0.9357),
    "CYP2C9 *2/*2": (0, -1.0616),
    "CYP2C9 *2/*3": (0, -1.9206),
    "CYP2C9 *3/*3": (0, -2.3312),
    "CYP2C9 unknown": (0, -0.2188),
    "Asian": (-0.6752, -0.1092),
    "Black": (0.4060, -0.2760),
    "race unknown": (0.0443, -0.1032),
    "enzyme inducer": (1.2799, 1.1816),
    "amiodarone": (-0.5695, -0.5503),
}
_MEASURED = slice(1, 4)
"""Age, height and weight. The later terms are indicators, which are not scaled."""
# Linked SNPs in order of preference: whether the link holds in every race, and the genotypes that
# stand for G/G, A/G and A/A.
_PROXIES = (
    ("VKORC1 2255 consensus", False, ("c/c", "c/t", "t/t")),
    ("VKORC1 1173 consensus", True, ("c/c", "c/t", "t/t")),
    ("VKORC1 1542 consensus", False, ("g/g", "c/g", "c/c")),
)
_VKORC1 = ("g/g", "a/g", "a/a")
_RACES = ("white", "asian", "black or african american", "unknown")
_INDUCERS = ("Carbamazepine (Tegretol)", "Phenytoin (Dilantin)", "Rifampin or Rifampicin")


class IWPC(Labelled):
    """The real patients of the International Warfarin Pharmacogenetics Consortium.

    The arms are a low, a medium and a high dose, and the reward is 1 for the patient's own. The
    context is `[18]`: the terms of the IWPC's pharmacogenetic formula. Patients without a
    therapeutic dose are dropped. It is a research example, not dosing advice.

    Missing ages, heights and weights take the median, and VKORC1 is imputed from linked markers by
    the IWPC's rule. INR is measured after dosing, so it is not used.

    Args:
        path: The IWPC data file, as CSV or a workbook.
        boundary: With "exclusive", low is below 21 mg a week and high is above 49. "inclusive"
            counts exactly 21 as low and 49 as high, as the IWPC's own paper does.
        format: How the file is written, where that cannot be detected.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        boundary: Literal["exclusive", "inclusive"] = "exclusive",
        format: Format | None = None,
    ) -> None:
        if boundary not in ("exclusive", "inclusive"):
            raise ValueError(f"boundary must be 'exclusive' or 'inclusive', not {boundary!r}")
        table = Table(path, [DOSE_COLUMN], format)
        self.n_dropped = table.drop_gaps(table.find(DOSE_COLUMN), "therapeutic dose")
        dose = _measured(table, DOSE_COLUMN, 0.1, 1000).to_numpy()
        if boundary == "inclusive":
            is_low = dose <= LOW_BELOW_MG
            is_high = dose >= HIGH_ABOVE_MG
        else:
            is_low = dose < LOW_BELOW_MG
            is_high = dose > HIGH_ABOVE_MG

        terms = _terms(table)[list(TERMS)].to_numpy(float)
        self._centre = terms.mean(0)
        self._centre[0] = 0  # The intercept stays 1.
        self._scale = np.ones(len(TERMS))
        self._scale[_MEASURED] = np.where(np.ptp(terms, axis=0), terms.std(0), 1)[_MEASURED]
        x = (terms - self._centre) / self._scale
        super().__init__(x, 1 - is_low + is_high, arm_names=LEVELS, feature_names=list(TERMS))

    def formula(self, name: Literal["clinical", "pharmacogenetic"]) -> Policy:
        """Return the policy that follows an IWPC formula. Both were fitted to these patients.

        Args:
            name: "clinical" or "pharmacogenetic".
        """
        if name not in ("clinical", "pharmacogenetic"):
            raise ValueError(f"the formulas are 'clinical' and 'pharmacogenetic', not {name!r}")
        published = np.array(list(TERMS.values()))[:, int(name == "pharmacogenetic")]
        weights = published * self._scale
        weights[0] += published @ self._centre
        return _Formula(tuple(weights.tolist()))


@dataclass(frozen=True)
class _Formula(Policy):
    weights: tuple[float, ...]
    learns: ClassVar[bool] = False

    def init(self, problem: Problem, key: Array) -> State:
        if (problem.n_arms, problem.n_features) != (len(LEVELS), len(TERMS)):
            raise ValueError("an IWPC formula runs only on the IWPC patients")
        return None

    def choose(self, state: State, x: Array, key: Array) -> Choice:
        root_mg = (jnp.array(self.weights) * x).sum()
        level = jnp.array([root_mg >= LOW_BELOW_MG**0.5, root_mg > HIGH_ABOVE_MG**0.5])
        return select.certain(level.sum(dtype=jnp.int32), len(LEVELS))


def _measured(table: Table, name: str, low: float, high: float) -> pd.Series:
    column = table.find(name)
    values = table.numbers(column)
    if (outside := (values < low) | (values > high)).any():
        raise ValueError(f"{table.where(column, outside)}, which is not from {low} to {high}")
    return values


def _text(table: Table, name: str, pattern: str, example: str) -> pd.Series:
    """A column in lower case, with "" in its gaps. Cells must match the pattern."""
    column = table.find(name)
    text = table.text(column).str.lower().str.replace(r"\s+", " ", regex=True)
    text = text.where(~table.is_gap(column), "")
    if (odd := (text != "") & ~text.str.fullmatch(pattern)).any():
        raise ValueError(f"{table.where(column, odd)}, where something like {example!r} belongs")
    return text


def _genotype(table: Table, name: str, allele: str, example: str) -> pd.Series:
    text = _text(table, name, f"{allele} ?/ ?{allele}", example)
    return text.map(lambda pair: "/".join(sorted(pair.replace(" ", "").split("/"))))


def _terms(table: Table) -> pd.DataFrame:
    age = _text(table, "Age", r"[1-9]0 ?([-–] ?[1-9]9|\+)", "60 - 69")
    measured = {
        "age": pd.to_numeric(age.str[:1], errors="coerce").astype(float),
        "height": _measured(table, "Height (cm)", 50, 260),
        "weight": _measured(table, "Weight (kg)", 5, 500),
    }
    if empty := [name for name, values in measured.items() if values.isna().all()]:
        raise ValueError(f"{table.name} gives no patient's {empty[0]}")
    n_gaps = {name: values.isna().sum() for name, values in measured.items()}
    if gaps := [f"{count:,} in {name}" for name, count in n_gaps.items() if count]:
        note(f"filled gaps with the median: {', '.join(gaps)}")
    terms: dict[str, pd.Series | int] = {"intercept": 1}
    terms |= {name: values.fillna(values.median()) for name, values in measured.items()}

    in_workbook = any(column.lower() == "race (omb)" for column in table.cells)
    race = _text(table, "Race (OMB)" if in_workbook else "Race", "|".join(_RACES), "Asian")
    terms |= {"Asian": race == "asian", "Black": race == _RACES[2]}
    terms["race unknown"] = race.isin(["unknown", ""])

    vkorc1 = _genotype(table, "VKORC1 -1639 consensus", "[ag]", "A/G")
    for column, in_every_race, genotypes in _PROXIES:
        stands_for = dict(zip(genotypes, _VKORC1, strict=True))
        implied = _genotype(table, column, "[acgt]", "C/T").map(stands_for)
        usable = implied.notna() & (in_every_race | race.isin(["white", "asian"]))
        vkorc1 = vkorc1.mask((vkorc1 == "") & usable, implied)
    terms |= {f"VKORC1 {g.upper() or 'unknown'}": vkorc1 == g for g in ("a/g", "a/a", "")}

    cyp2c9 = _genotype(table, "CYP2C9 consensus", r"\*[0-9]+", "*1/*2")
    known = ["*1/*1", "*1/*2", "*1/*3", "*2/*2", "*2/*3", "*3/*3"]
    terms |= {f"CYP2C9 {genotype}": cyp2c9 == genotype for genotype in known}
    terms["CYP2C9 unknown"] = ~cyp2c9.isin(known)

    terms["enzyme inducer"] = sum(_measured(table, drug, 0, 1) == 1 for drug in _INDUCERS) > 0
    terms["amiodarone"] = _measured(table, "Amiodarone (Cordarone)", 0, 1) == 1
    return pd.DataFrame(terms)
