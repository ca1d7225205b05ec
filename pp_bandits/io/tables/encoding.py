"""How a table's columns became features, kept so that other rows can become the same ones."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats
from pp_bandits.io.tables.grid import key, note
from pp_bandits.io.tables.table import Table

GAP = -1
IMPLAUSIBLE_SDS = 8


@dataclass(frozen=True)
class Feature:
    """A number, or the indicator of a `level` or of `GAP`; less `centre`, over `scale`."""

    name: str
    level: int | None
    centre: float = 0.0
    scale: float = 1.0
    reach: float = 0.0
    """The largest size that it had in the table."""


@dataclass(frozen=True)
class Column:
    """Its raw values are numbers, or positions among `levels`, with NaN in the gaps."""

    name: str
    levels: list[str] | None
    fill: float | None
    features: list[Feature]

    def read(self, table: Table) -> NDArray[np.float64]:
        column = table.find(self.name)
        if self.levels is None:
            return table.numbers(column).to_numpy(float)
        codes = table.declared_labels(column, self.levels)
        if (new := (codes < 0) & ~table.is_gap(column)).any():
            raise ValueError(
                f"{table.where(column, new)}, but the features were made from a table whose only "
                f"categories there were {validate.listing(self.levels)}"
            )
        return np.where(codes < 0, np.nan, codes)

    def encode(self, raw: NDArray[np.float64], feature: Feature) -> NDArray[np.float64]:
        gaps = np.isnan(raw)
        if feature.level is None:
            return (raw - feature.centre) / feature.scale
        indicator = gaps if feature.level == GAP else raw == feature.level
        centred = indicator - feature.centre
        # Where the table had no gaps, one counts as the average row.
        return centred if self._has_gap_feature else np.where(gaps, 0, centred)

    def decode(
        self, features: Mapping[str, Floats], n_rows: int
    ) -> NDArray[np.floating | np.object_]:
        """The cells that gave these features. Where no indicator is set, it is the first level."""
        default = self.fill if self.levels is None else next(iter(self.levels), None)
        cells = np.full(n_rows, default, object if self.levels is not None else float)
        for feature in self.features:
            values = features[feature.name]
            if feature.level is None:
                return values * np.float64(feature.scale) + feature.centre
            is_set = values + feature.centre > 0.999
            if feature.level == GAP or self.levels is None:
                cells[is_set] = None
            else:
                cells[is_set] = self.levels[feature.level]
        return cells

    @property
    def _has_gap_feature(self) -> bool:
        return any(each.level == GAP for each in self.features)


@dataclass(frozen=True)
class Encoding:
    """An intercept, and then the features of each column. A constant column has none.

    A gap in a column of numbers is NaN until `filled`. It then differs from the usual value in one
    bit, so that it stays a gap however logs are cut and joined.
    """

    columns: list[Column]
    has_intercept: bool = True

    @property
    def features(self) -> list[Feature]:
        intercept = [Feature("intercept", level=None)] if self.has_intercept else []
        return intercept + [feature for column in self.columns for feature in column.features]

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.features]

    @property
    def _varying_columns(self) -> list[Column]:
        return [column for column in self.columns if column.features]

    def __str__(self) -> str:
        return json.dumps(asdict(self)["columns"])

    @classmethod
    def parse(cls, text: str) -> "Encoding":
        columns = []
        for stored in json.loads(text):
            features = [Feature(**feature) for feature in stored.pop("features")]
            columns.append(Column(features=features, **stored))
        return cls(columns)

    def among(self, names: list[str]) -> "Encoding | None":
        """For a log cut down to these features, if they are those of whole columns."""
        by_name = {f.name: column for column in self.columns for f in column.features}
        columns = {by_name[name].name: by_name[name] for name in names if name in by_name}
        constant = [column for column in self.columns if not column.features]
        whole = self.names == names
        kept = self if whole else Encoding([*columns.values(), *constant], "intercept" in names)
        return kept if kept.names == names else None

    def filled(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        """In place."""
        for values, fill in self._fills(x):
            values[:] = np.where(np.isnan(values), fill, values + 0.0)
        return x

    def _fills(self, x: NDArray[np.float64]) -> Iterator[tuple[NDArray[np.float64], np.float64]]:
        """Each feature that is a number, and what stands in its gaps.

        That differs from the usual value in one bit, so that another encoding can fill it again.
        """
        pairs = ((column, feature) for column in self.columns for feature in column.features)
        for values, (column, feature) in zip(x.T[int(self.has_intercept) :], pairs, strict=True):
            usual = ((column.fill or 0) - feature.centre) / feature.scale
            if feature.level is None:
                yield values, np.nextafter(usual, 0) if usual else np.float64(-0.0)

    def of_table(self, table: Table) -> NDArray[np.float64]:
        x = [np.ones((len(table.cells), int(self.has_intercept)))]
        for column in self._varying_columns:
            raw = column.read(table)
            if (gaps := np.isnan(raw).sum()) and not column._has_gap_feature:
                typical = "its average" if column.fill is None else f"{column.fill:g}"
                note(f"filled {gaps:,} gaps in {column.name!r} with {typical}")
            x += [column.encode(raw, feature) for feature in column.features]
        return np.column_stack(x)

    def of_frame(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        # A table leaves out empty rows, but here each is a row of gaps.
        return self.filled(self.of_table(Table(frame.assign(**{"(row)": 0}), (), None)))

    def of_features(self, x: Floats, source: "Encoding") -> Floats:
        """Features that another encoding made, as this one would have."""
        if source == self:
            return x
        if not len(x):
            return np.zeros((0, len(self.names)))
        x = x.astype(np.float64)
        for values, fill in source._fills(x):
            values[values.view(np.int64) == fill.view(np.int64)] = np.nan
        features = dict(zip(source.names, x.T, strict=True))
        cells = {}
        known = {key(each.name): each for each in source.columns}
        for column in self._varying_columns:
            if (other := known.get(key(column.name))) is None:
                raise ValueError(f"the log was read without the feature column {column.name!r}")
            raw = other.decode(features, len(x))
            are_codes = other.levels is None and column.levels is not None
            cells[column.name] = raw.round(4) if are_codes else raw
        return self.of_frame(pd.DataFrame(cells, range(len(x))))

    def require_encoded(self, x: NDArray[np.float64]) -> None:
        """Refuse numbers that are mostly absurd as a feature, but ordinary in its column."""
        if np.abs(x).max(initial=0) <= IMPLAUSIBLE_SDS:
            return
        for values, each in zip(x.T, self.features, strict=True):
            as_raw = np.abs(values - each.centre) / each.scale
            odd = np.abs(values) > np.maximum(max(IMPLAUSIBLE_SDS, 1.001 * each.reach), 2 * as_raw)
            if odd.mean() >= 0.5:
                raise ValueError(
                    f"x has {values[odd.argmax()]:g} for {each.name!r}, which here is "
                    "standardised; give raw columns by name, in a DataFrame or a dict"
                )
