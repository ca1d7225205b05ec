"""The command line's grammar."""

import argparse
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
Flag = dict[str, Any]
"""Keyword arguments for `add_argument`, each of its own type."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when another flag is added.
        super().__init__(allow_abbrev=False, **options)
        # Otherwise a list that starts with a negative number is taken for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _whole(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) < 2**32:
            raise ArgumentTypeError(f"needs a whole number of at least {least}, not {text!r}")
        return int(text)

    return convert


def _list_of(convert: Callable[[str], T]) -> Callable[[str], list[T]]:
    def split(text: str) -> list[T]:
        try:
            if items := [convert(item.strip()) for item in text.split(",") if item.strip()]:
                return items
        except ValueError:
            pass
        raise ArgumentTypeError(f"needs values with commas between them, not {text!r}")

    return split


def _looks(text: str) -> list[int]:
    if text.count(":") != 2:
        return _list_of(_whole(1))(text)
    first, last, every = map(_whole(1), text.split(":"))
    if not 0 <= last - first <= 10**5 * every:
        raise ArgumentTypeError(f"needs from 1 to 100,000 looks, not {text!r}")
    return list(range(first, last + 1, every))


def _flag(help: str, metavar: str | None = None, **options: Any) -> Flag:
    """The value's placeholder gives its type, and the help ends with any default."""
    if metavar:
        options = {"metavar": metavar, "type": _TYPES.get(metavar, str)} | options
    if "default" in options:
        help += " (default: %(default)s)"
    return {"help": help, **options}


def _numbers(help: str, **options: Any) -> Flag:
    return _flag(help, "LIST", type=_list_of(float), **options)


_TYPES = {"FILE": Path, "DIR": Path, "LIST": _list_of(str), "N": _whole(1), "P": float}
_ENDS = "exclusive", "inclusive"
_METHODS = "laplace", "ep", "variational", "nested", "svi", "auto", "smc", "nuts"
_FLAGS = {
    "file": _flag("a CSV, TSV, Parquet or xlsx file", "FILE"),
    "--means": _numbers(
        "the arms' means, such as 0.6,0.2,0.9; trial takes several, the null first", action="append"
    ),
    "--data": _flag("the IWPC file, for real patients", "FILE"),
    "--boundary": _flag("inclusive: 21 mg is low, 49 high", choices=_ENDS, default="exclusive"),
    "--log": _flag("your own log of decisions", "FILE"),
    "--at": _flag("numbers of rows at which to compare", "LIST", type=_list_of(_whole(0))),
    "--label": _flag("the label's column: a name, or a position from 1 (-1 is the last)", "COL"),
    "--rewards": _flag("in place of --label: a reward column for each arm, or all", "LIST"),
    "--looks": _flag(
        "outcomes known at each look: 300,600,900 or FIRST:LAST:EVERY (default: ten even looks)",
        "LIST",
        type=_looks,
    ),
    "--delay": _flag("patients enrolled before an outcome comes", "N", type=_whole(0), default=0),
    "--floor": _numbers("an open arm's least share, or each arm's", default="0"),
    "--power": _flag(
        "allocate by the chance of being best to this power; 0 is equal", "P", default=1.0
    ),
    "--superiority": _numbers(
        "an arm wins above this chance, or one for each look (default: 0.99)"
    ),
    "--inferiority": _numbers("an arm is dropped below this chance (default: 0.01)"),
    "--control": _flag(
        "the arm that others are compared with: a name, or a position from 0", "ARM"
    ),
    "--futility": _numbers(
        "MARGIN,P: drop an arm that leads the control by less; P may be one a look"
    ),
    "--equivalence": _numbers("MARGIN,P: drop an arm that is as near as this; P may be one a look"),
    "--success": _numbers(
        "MARGIN,P: in place of --superiority, the lead over the control that an arm must have; "
        "repeat it for more criteria; a negative margin asks for non-inferiority",
        action="append",
    ),
    "--promote": _flag("an arm that beats the control takes its place", action="store_true"),
    "--lower-is-better": _flag("the outcome is a harm or a cost", action="store_true"),
    "--joins": _flag("ARM:N, for each arm that opens after N patients", "LIST", action="extend"),
    "--method": _flag(
        "file.py:name, or a built-in such as laplace; repeat it for more", "LIST", action="extend"
    ),
    "--problems": _flag(
        "such as rare,ordinal,file.py:name (default: all the standard ones)", "LIST"
    ),
    "--judged": _flag("the number of runs to hold against NUTS", "N", default=16),
    "--sds": _numbers("for a normal outcome: its sd, or each arm's"),
    "--calibrate": _flag(
        "find the threshold that gives the first scenario this share of false successes; or "
        "without a control, of winners",
        "P",
    ),
    "--bounds": _numbers("the rewards' least and greatest", default="0,1"),
    "--by": _flag("also report by the groups in this column", "COL"),
    "--arm": _flag("the column of the arm chosen", "COL"),
    "--reward": _flag("the column of the reward", "COL"),
    "--propensity": _flag("the column of the chosen arm's probability", "COL"),
    "--uniform": _flag("declare that arms were chosen uniformly", action="store_true"),
    "--features": _flag("columns to use (default: all others; replay, estimate: none)", "LIST"),
    "--drop": _flag("learn from all other columns but these", "LIST"),
    "--categorical": _flag("columns in which each spelling or number is a category", "LIST"),
    "--arms": _flag("all the labels or arms, in order", "LIST"),
    "--encoding": _flag("the file's text encoding", "NAME", default="utf-8"),
    "--separator": _flag("the character between cells (default: worked out)", "CHAR"),
    "--decimal": _flag("the decimal mark, . or , (default: worked out)", "MARK"),
    "--header": _flag("whether a row names the columns", action=argparse.BooleanOptionalAction),
    "--sheet": _flag("the workbook's sheet", "NAME"),
    "--model": _flag("logistic, ordinal, linear, hierarchical, beta or file.py:function", "M"),
    "--inference": _flag("how to fit (default: laplace)", choices=_METHODS, type=str.lower),
    "--policies": _flag("the policies to run, such as ucb,thompson", "LIST"),
    "--steps": _flag("steps in each run", "N"),
    "--seeds": _flag("the number of runs", "N"),
    "--first-seed": _flag("the first run's seed", "N", type=_whole(0), default=0),
    "--checkpoint": _flag("keep finished batches here, and resume from them", "DIR"),
    "--out": _flag("where tables and figures go", "DIR", default=Path("results")),
    "--device": _flag("default: a GPU if JAX finds one", choices=("cpu", "gpu"), type=str.lower),
    "--x64": _flag("compute in float64", action="store_true"),
    "--json": _flag("print one JSON object in place of the tables", action="store_true"),
    "--quiet": _flag("show no progress", action="store_true"),
}
_FORMAT = "--encoding --separator --decimal --header --sheet"
_COLUMNS = f"--features --drop --categorical --arms {_FORMAT}"
_EVERYWHERE = "--seeds --first-seed --out --device --x64 --json --quiet"
# A flag that ends in ! is required.
_COMMANDS = {
    "demo": ("run the bernoulli, dose and compare studies", "--steps"),
    "bernoulli": ("five policies on Bernoulli arms", "--means --policies --steps --checkpoint"),
    "dose": (
        "choose warfarin doses for simulated or real patients",
        f"--data --boundary --model --inference --policies --steps --checkpoint {_FORMAT}",
    ),
    "compare": (
        "Laplace against NUTS, in posteriors and in decisions",
        f"--data --boundary --log --arm --reward --model --at --steps {_COLUMNS}",
    ),
    "table": (
        "turn a table of labels or of rewards into a bandit problem",
        f"file --label --by --model --inference --policies --steps --checkpoint {_COLUMNS} "
        "--rewards",
    ),
    "replay": (
        "what policies would have earned on a log",
        f"file --arm! --reward! --propensity --uniform --model --inference --policies {_COLUMNS}",
    ),
    "trial": (
        "the operating characteristics of an adaptive trial",
        "--means! --sds --arms --looks --delay --floor --power --superiority --inferiority "
        "--control --success --futility --equivalence --promote --lower-is-better --joins "
        "--calibrate --steps --checkpoint",
    ),
    "scorecard": (
        "where an inference method fails, on standard problems",
        "--method! --problems --judged --checkpoint",
    ),
    "estimate": (
        "each arm's value from a log, with intervals that hold under adaptive allocation",
        f"file --arm! --reward! --propensity --bounds {_COLUMNS}",
    ),
}


def flags_of(command: str) -> list[str]:
    return f"{_COMMANDS[command][1]} {_EVERYWHERE}".replace("!", "").split()


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Every flag has an attribute, whether or not the command takes it."""
    parser = _Parser(prog="pp-bandits", description="Bayesian bandit studies.")
    parser.add_argument("--version", action="version", version=metadata.version("pp-bandits"))
    for flag, spec in _FLAGS.items():
        parser.set_defaults(**{flag.lstrip("-").replace("-", "_"): spec.get("default")})
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        for flag in f"{flags} {_EVERYWHERE}".split():
            required: Flag = {"required": True} if flag.endswith("!") else {}
            command.add_argument(flag.rstrip("!"), **_FLAGS[flag.rstrip("!")], **required)
    args = parser.parse_args(argv)
    _check_combinations(args)
    return args


def _check_combinations(args: argparse.Namespace) -> None:
    if args.command == "bernoulli" and len(args.means or ()) > 1:
        raise ValueError("bernoulli takes --means once")
    if args.log and (args.data or args.steps or not (args.arm and args.reward)):
        raise ValueError("--log needs --arm and --reward, and does not go with --data or --steps")
    columns = args.arm, args.reward, args.features, args.drop, args.categorical, args.arms
    if args.command == "compare" and any(columns) and not args.log:
        raise ValueError("the options that name columns need --log")
    if args.command == "replay" and bool(args.propensity) == args.uniform:
        raise ValueError(
            "replay needs either --propensity COL, the probability of each logged arm, or "
            "--uniform if the arms were chosen uniformly at random"
        )
    is_muddled = bool(args.label) == bool(args.rewards) or (args.rewards and args.arms)
    if args.command == "table" and is_muddled:
        raise ValueError(
            "table needs either --label COL, with any --arms, or --rewards with a column for each "
            "arm (--rewards all takes every column)"
        )
