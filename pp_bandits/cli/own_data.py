"""Studies of a user's labelled table or log."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import pp_bandits as pb
from pp_bandits.analyse import estimators
from pp_bandits.analyse.evidence import Evidence
from pp_bandits.analyse.propensities import contradiction
from pp_bandits.cli.options import RULES, Options, announce, recorded
from pp_bandits.cli.report import Report, columns, policy_data, ranking, regret_table, reward_table
from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats, Integers
from pp_bandits.core.contracts import Model
from pp_bandits.core.numerals import measured
from pp_bandits.envs.labelled import Labelled, RewardTable
from pp_bandits.envs.readers import Selection, labelled_from, rewards_from
from pp_bandits.io.tables.features import MAX_CATEGORIES
from pp_bandits.io.tables.numbers import looks_numeric
from pp_bandits.io.tables.table import Table
from pp_bandits.plots.studies import estimates
from pp_bandits.run.replay import propensities

MOST_STEPS = 50_000
TABLE_SEEDS = 16
REPLAY_SEEDS = 20


class _Task(NamedTuple):
    """A table as a bandit problem, and the words in which to report on it."""

    env: Labelled | RewardTable
    learners: dict[str, pb.Policy]
    best_arm: int
    best: str
    about: str
    earned: str
    lost: str


def _of_labels(options: Options, args: Namespace, source: Table, selection: Selection) -> _Task:
    env = labelled_from(source, args.label, args.arms, selection)
    _require_order(options, env.arm_names or (), args.arms)
    return _Task(
        env=env,
        learners=options.learners(options.named_model(env.n_arms, env.n_features)),
        best_arm=int(np.bincount(env.labels).argmax()),
        best="the commonest label",
        about=f"the label in {source.find(args.label)!r}",
        earned="Share right",
        lost="Wrong choices",
    )


def _of_rewards(
    options: Options, rewards: list[str] | None, source: Table, selection: Selection
) -> _Task:
    env = rewards_from(source, rewards, selection)
    model = _model_for(options, env.rewards, env.n_arms, env.n_features, linear={})
    return _Task(
        env=env,
        learners=_learners(options, model, env.rewards, env.n_arms, env.n_features),
        best_arm=int(env.rewards.sum(0).argmax()),
        best="the arm with the highest total",
        about="a reward column for each arm",
        earned="Mean reward",
        lost="Reward short of each row's best",
    )


def table(options: Options, args: Namespace, format: pb.tables.Format) -> Report:
    """With a label, the reward is 1 for naming it. Else each arm has a column of rewards."""
    file = args.file
    label = args.label
    by = args.by
    rewards = None if [name.casefold() for name in args.rewards or ()] == ["all"] else args.rewards
    source = Table(file, [label] if label else rewards or [], format)
    selection = Selection(
        features=args.features, drop=args.drop or (), categorical=args.categorical or ()
    )
    if label:
        task = _of_labels(options, args, source, selection)
    else:
        task = _of_rewards(options, rewards, source, selection)
    env = task.env
    if by is not None:
        advice = "--by needs a column of categories"
        codes, groups = source.labels(source.find(by), MAX_CATEGORIES, advice)
    chosen = options.chosen({"fixed": pb.policies.Fixed(task.best_arm)} | task.learners)
    runs = options.simulate(env, chosen, min(len(env.x), MOST_STEPS), TABLE_SEEDS)

    report = _table_report(task, runs, file.name, list(chosen))
    if by is not None:
        title = f"{task.earned}, by {source.find(by)}"
        report.table("table_groups", title, _by_group(runs, codes, groups))
    return report


def _table_report(task: _Task, runs: xr.Dataset, name: str, policies: list[str]) -> Report:
    env = task.env
    steps = runs.attrs["steps"]
    report = Report(
        f"{name}: {len(env.x):,} rows, with {task.about}. Arms: "
        f"{validate.listing(runs['arm_name'].values.tolist())}. Features: "
        f"{validate.listing(runs['feature'].values.tolist())}. {runs.sizes['seed']:,} shuffles of "
        f"{steps:,} rows; fixed always chooses {task.best}. ± is a standard error.",
        findings=ranking(runs, policies),
        data=policy_data(runs),
    )
    report.data |= {"rows": len(env.x), "arms": env.arm_names, "features": env.feature_names}
    right = reward_table(runs, recorded(runs, (steps // 10, steps // 2)))
    report.table("table_share_right", f"{task.earned}, by rows seen", right)
    report.table("table_regret", f"Regret: {task.lost.lower()}", regret_table(runs))
    by_arm = pb.metrics.arm_shares(runs).rename(arm_name="arm")
    report.table("table_arms", "Share of choices, by arm", columns(by_arm, rows="arm"))
    window = max(20, steps // 25)
    on = f"on {name}"
    report.figures = {
        "table_learning_curves": pb.plots.reward(runs, window=window, title=f"{task.earned} {on}"),
        "table_regret": pb.plots.regret(runs, title=f"{task.lost} {on}"),
        "table_arms": pb.plots.arm_shares(runs, title=f"Arms chosen {on}"),
    }
    return report


def _by_group(runs: xr.Dataset, codes: Integers, groups: list[str]) -> pd.DataFrame:
    """The mean reward in each group of the table's rows."""
    group_of = runs["row"].copy(data=codes[runs["row"].values])
    named = dict(enumerate(groups))
    if (codes < 0).any():
        named[-1] = "(missing)"
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        shares = [runs["reward"].where(group_of == code).mean("step") for code in named]
    by_group = pb.metrics.over_seeds(xr.concat(shares, pd.Index(named.values(), name="group")))
    return columns(by_group, rows="group")


def _require_order(options: Options, names: Sequence[str], order: list[str] | None) -> None:
    is_ordinal = (options.model or "").casefold() == "ordinal"
    if is_ordinal and order is None and not looks_numeric(pd.Series(names, dtype="string")).all():
        raise ValueError(
            f"the ordinal model needs the order of {validate.listing(names)}; give it with --arms"
        )


def model_for_log(
    options: Options, log: xr.Dataset, order: list[str] | None, **linear: object
) -> Model:
    _require_order(options, log["arm_name"].values.tolist(), order)
    sizes = log.sizes["arm_name"], log.sizes["feature"]
    return _model_for(options, log["reward"].values, *sizes, linear)


def _model_for(
    options: Options, reward: Floats, n_arms: int, n_features: int, linear: dict[str, object]
) -> Model:
    default = "logistic" if np.isin(reward, (0, 1)).all() else "linear"
    return options.named_model(n_arms, n_features, default, linear=linear)


def _learners(
    options: Options, model: Model, reward: Floats, n_arms: int, n_features: int
) -> dict[str, pb.Policy]:
    """With 0/1 rewards and only an intercept, the exact Beta posterior is the default."""
    is_plain = n_features == 1 and not (options.model or options.inference)
    if is_plain and np.isin(reward, (0, 1)).all():
        beta = pb.models.BetaBernoulli(n_arms)
        return {name: pb.Bayes(beta, pb.Conjugate(), rule) for name, rule in RULES.items()}
    return options.learners(model)


def _each_arm_alone(log: xr.Dataset, prob: Floats) -> list[list[float | str]]:
    """A row for each arm: what always choosing it would earn, and whether that is reliable."""
    names = log["arm_name"].values.tolist()
    chosen = log["arm"].values
    reward = log["reward"].values
    evidence = Evidence(chosen, prob, reward, len(names))
    contradicted = contradiction(chosen, prob, names)
    rows: list[list[float | str]] = []
    for arm in range(len(names)):
        weights = (chosen == arm) / prob
        judged = evidence.of_weights({"snips": estimators.snips(weights, reward)}, weights)
        snips = judged.valued["snips"]
        reliable = "no" if judged.fault or contradicted else "yes"
        rows.append([snips.value, snips.se, snips.lower, snips.upper, snips.ess, reliable])
    return rows


def replay(options: Options, log: xr.Dataset, args: Namespace) -> Report:
    source = args.file.name
    uniform = args.uniform
    arms = log["arm_name"].values.tolist()
    reward = log["reward"].values
    model = model_for_log(options, log, args.arms)
    known = _learners(options, model, reward, len(arms), log.sizes["feature"])
    known["uniform"] = pb.policies.Uniform()
    fixed = {f"fixed:{name}": pb.policies.Fixed(at) for at, name in enumerate(arms)}
    chosen = options.chosen(known | fixed, known)
    announce(f"replaying {', '.join(chosen)}")
    with warnings.catch_warnings():
        # The report says these.
        warnings.filterwarnings("ignore", "this log is too small|no value is reliable")
        result = pb.replay(log, chosen, seeds=options.seed_range(REPLAY_SEEDS), uniform=uniform)

    shown = result[["value", "se", "lower", "upper", "ess", "accepted"]].drop_vars("settings")
    plain = shown.to_dataframe().dropna(subset="ess")
    rows = plain.rename(columns={"se": "value se", "lower": "95% from", "upper": "to"})
    rows.loc[rows.index.get_level_values("estimator") != "replay", "accepted"] = np.nan
    alone = _each_arm_alone(log, propensities(log, uniform))
    remarks = {"Warning": result.attrs["warning"], "Note": result.attrs["note"]}
    features = log["feature"].values.tolist()[1:]
    error = reward.std() / len(reward) ** 0.5
    report = Report(
        f"{source}: {len(reward):,} decisions among {len(arms)} arms, with a mean reward of "
        f"{measured(reward.mean(), error)}. Features: "
        f"{validate.listing(features) or 'none (see --features)'}. ± is a standard error.",
        findings=[f"{kind}: {text}." for kind, text in remarks.items() if text],
        data={"policies": {}, "rows": len(reward), "warning": result.attrs["warning"]},
    )
    report.table("replay_policies", "Mean reward a step", rows)
    by_arm = pd.DataFrame(alone, pd.Index(arms, name="arm"), [*rows.columns[:5], "reliable"])
    report.table("replay_arms", "Always choosing one arm, by the self-normalised estimate", by_arm)
    title = f"Policies valued on {source}, {len(reward):,} rows"
    report.figures["replay_policies"] = estimates(result, title)
    plain = plain.drop(columns="accepted").rename(columns={"value": "mean"})
    for name, policy in chosen.items():
        by_estimator = plain.loc[name].to_dict("index")
        facts = {key: result[key].sel(policy=name).values for key in ("accepted", "reliable")}
        first = by_estimator["replay" if policy.learns else "snips"]
        report.data["policies"][name] = {"reward": first, "estimates": by_estimator, **facts}
    return report
