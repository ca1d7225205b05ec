"""Run a command, and show its results, notes and errors."""

import argparse
import atexit
import dataclasses
import gc
import io
import json
import logging
import sys
import warnings
from collections.abc import Callable

import jax
import matplotlib as mpl

import pp_bandits as pb
from pp_bandits.cli import (
    arguments,
    bernoulli,
    card,
    design,
    dose,
    estimates,
    own_data,
    trust,
)
from pp_bandits.cli.options import Options, announce
from pp_bandits.cli.report import Json, Report, plain_json
from pp_bandits.cli.wording import with_flags
from pp_bandits.io.files import writable_folder


def run(argv: list[str] | None) -> int:
    logger = logging.getLogger("pp_bandits")
    handler = logging.StreamHandler()
    flags: list[str] = []

    def reworded(record: logging.LogRecord) -> bool:
        # Lines of progress are the command's own, and may list features such as `arms=True`.
        if record.levelno > logging.INFO:
            record.msg = with_flags(record.getMessage(), flags)
            record.args = ()
        return True

    def show(message: Warning | str, *_: object, **__: object) -> None:
        logger.warning(f"warning: {message}")

    handler.addFilter(reworded)
    logger.addHandler(handler)
    try:
        args = arguments.parse(argv)
        flags += arguments.flags_of(args.command)
        logger.setLevel(logging.WARNING if args.quiet else logging.INFO)
        with warnings.catch_warnings():
            # Libraries address these to each other, and a user can do nothing about them.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.showwarning = show
            _run(args)
    except ValueError as error:
        print(f"pp-bandits: {with_flags(str(error), flags)}", file=sys.stderr)
        return 2
    except MemoryError:
        print("pp-bandits: out of memory; use fewer seeds, steps or rows", file=sys.stderr)
        return 2
    finally:
        logger.removeHandler(handler)
    return 0


def _run(args: argparse.Namespace) -> None:
    _configure(args)
    names = ["bernoulli", "dose", "compare"] if args.command == "demo" else [args.command]
    studies = {name: _study(name, args) for name in names}
    folder = writable_folder(args.out)
    data = {}
    for name, study in studies.items():
        report = study()
        written = False
        data[name] = report.data
        announce(f"writing to {folder}")
        try:
            report.write(folder)
            written = True
        finally:  # A full disk must not cost the results.
            if not args.json:
                print(report.text(), end="\n\n", flush=True)
            elif len(data) == len(studies) or not written:
                print(_json(args.command, data), flush=True)


def _json(command: str, studies: dict[str, Json]) -> str:
    if command != "demo":
        return json.dumps(plain_json(studies[command]), allow_nan=False)
    policies = {
        f"{study}/{name}": facts
        for study, data in studies.items()
        for name, facts in data.get("policies", {}).items()
    }
    return json.dumps(plain_json({"policies": policies, "studies": studies}), allow_nan=False)


def _configure(args: argparse.Namespace) -> None:
    mpl.use("agg")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console may lack a label's script.
    # Tracing and drawing make millions of objects. Collecting often, or at exit, takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if args.x64:
        jax.config.update("jax_enable_x64", True)
    if args.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif args.device == "gpu" and jax.default_backend() == "gpu":
        jax.config.update("jax_default_device", "gpu")
    elif args.device == "gpu":
        raise ValueError(
            "--device gpu, but JAX finds no GPU; on a machine that has one, install the cuda extra "
            "for its driver: cuda12 or cuda13"
        )


def _study(name: str, args: argparse.Namespace) -> Callable[[], Report]:
    """Read the study's input, and return the work left to do."""
    shared = (field.name for field in dataclasses.fields(Options) if field.name != "progress")
    options = Options(progress=not args.quiet, **{name: getattr(args, name) for name in shared})
    stated = {each: getattr(args, each) for each in ("encoding", "decimal", "header", "sheet")}
    separator = "\t" if args.separator in ("\\t", "tab") else args.separator
    format = pb.tables.Format(separator=separator, **stated)
    reading = {"features": args.features, "arms": args.arms, "format": format}
    reading |= {"drop": args.drop or (), "categorical": args.categorical or ()}
    if name == "bernoulli":
        return lambda: bernoulli.study(options, (args.means or [bernoulli.MEANS])[0])
    if name == "table":
        return lambda: own_data.table(options, args, format)
    if name == "scorecard":
        return lambda: card.study(options, args)
    if name == "trial":
        return lambda: design.study(options, args)
    if name in ("dose", "compare") and not args.log:
        people = dose.patients(args.data, args.boundary, format)
        if name == "dose":
            return lambda: dose.study(options, people)
        return lambda: trust.on_patients(options, people, args.at)
    if not (args.log or args.features or args.drop):
        reading["features"] = ()
    reading |= {"arm": args.arm, "reward": args.reward, "propensity": args.propensity}
    log = pb.tables.read_log(args.log or args.file, **reading)
    if name == "estimate":
        return lambda: estimates.study(log, args.file.name, args.bounds)
    if name == "replay":
        return lambda: own_data.replay(options, log, args)
    # With a fixed noise, a linear model would leave Laplace nothing to approximate.
    model = own_data.model_for_log(options, log, args.arms, noise=None)
    announce(f"features: {', '.join(log['feature'].values)}")
    return lambda: trust.on_log(model, log, args.at, "compare_log", args.log.name)
