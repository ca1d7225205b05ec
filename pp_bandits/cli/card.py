"""Score inference methods, built in or from a file, on the standard problems."""

import argparse
import textwrap

import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.analyse.card import CLEAR_GAP, EXACT
from pp_bandits.cli.options import METHODS, Options, defined_in
from pp_bandits.cli.report import Report
from pp_bandits.core import validate
from pp_bandits.core.errors import explained
from pp_bandits.core.numerals import counted

SEEDS = 128
BUILT_IN = {"conjugate": pb.Conjugate()} | METHODS
WIDTH = 80
NAME_WIDTH = 13


def study(options: Options, args: argparse.Namespace) -> Report:
    card = pb.scorecard(
        _methods(args.method),
        problems=args.problems and list(map(_problem, args.problems)),
        seeds=options.seed_range(SEEDS),
        judged=args.judged,
        checkpoint=options.checkpoint,
        progress=options.progress,
    )
    wide = pb.metrics.table(card, wide=True)
    rows = card.drop_vars("settings").to_dataframe(["problem", "method", "quantity"])
    return Report(
        f"Thompson on problem set {card.attrs['problem_set']}: "
        f"{counted(card.attrs['seeds'], 'run')}, of which {card.attrs['judged']} are held against "
        f"NUTS. ± is a standard error, and * marks an error over {CLEAR_GAP} of them above that "
        f"of {EXACT}, which is SMC. Choices are the share changed, and seconds are for 16 runs.",
        width=WIDTH,
        passages=[
            _passage(card.sel(problem=name), wide.loc[name]) for name in card["problem"].values
        ],
        unshown_tables={"scorecard": rows},
        texts={"scorecard.tex": str(wide.to_latex())},
        figures={"scorecard": pb.plots.scorecard(card)},
        results={"scorecard": card},
        data={"scorecard": rows.reset_index().to_dict("records"), **card.attrs},
    )


def _passage(card: xr.Dataset, cells: pd.DataFrame) -> str:
    """One problem's rows, and then whatever went wrong."""
    marks = card["caught"].to_pandas().replace({True: "*", False: " "})
    marked = (cells.replace(" ± ", "±", regex=True) + marks).rename(
        columns={"choices changed": "choices"}
    )
    marked.index = pd.Index([name[:NAME_WIDTH] for name in marked.index])
    titled = marked.rename_axis(columns=card["problem"].item()[:NAME_WIDTH])
    # A small standard error gives a cell many digits, and then the last columns move down.
    lines = [titled.to_string(line_width=WIDTH)]
    for method, *notes in zip(
        card["method"].values, card["reason"].values, card["health"].values, strict=True
    ):
        for note in filter(None, notes):
            lines.append(textwrap.fill(f"- {method}: {note}", WIDTH, subsequent_indent="  "))
    return "\n".join(lines)


def _methods(specs: list[str]) -> dict[str, pb.Inference]:
    methods: dict[str, pb.Inference] = {}
    for spec in specs:
        file, _, name = spec.rpartition(":")
        if not file and name.casefold() not in BUILT_IN:
            choices = validate.listing(list(BUILT_IN))
            raise ValueError(
                f"unknown method {spec!r}; choose from {choices}, or give file.py:name"
            )
        method = defined_in(file, name) if file else BUILT_IN[name.casefold()]
        if callable(method) and not isinstance(method, pb.Inference):
            with explained(spec):
                method = method()
        validate.instance(spec, method, pb.Inference)
        label = name if file else name.casefold()
        methods[spec if label in (*methods, EXACT) else label] = method
    return methods


def _problem(spec: str) -> str | dict[str, object]:
    file, _, name = spec.rpartition(":")
    return {name: defined_in(file, name)} if file else name
