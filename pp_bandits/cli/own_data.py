"""Studies of a user's labelled table or log."""

import warnings
from argparse import Namespace
from typing import Any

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
from pp_bandits.core.contracts import Model
from pp_bandits.envs.readers import Selection, labelled_from, rewards_from
from pp_bandits.io.tables.features import MAX_CATEGORIES
from pp_bandits.io.tables.numbers import looks_numeric
from pp_bandits.io.tables.table import Table
from pp_bandits.plots.digits import measured
from pp_bandits.plots.studies import estimates
from pp_bandits.run.replay import propensities

MOST_STEPS, TABLE_SEEDS, REPLAY_SEEDS = 50_000, 16, 20


def table(options: Options, args: Namespace, format: pb.tables.Format) -> Report:
    """With a label, the reward is 1 for naming it. Else each arm has a column of rewards."""
    file, label, by, order = args.file, args.label, args.by, args.arms
    rewards = None if [name.casefold() for name in args.rewards or ()] == ["all"] else args.rewards
    source = Table(file, [label] if label else rewards or [], format)
    selection = Selection(args.features, args.drop or (), args.categorical or ())
    env: Any
    if label:
        env = labelled_from(source, label, order, selection)
        payouts, best = np.bincount(env.labels), "the commonest label"
        about, earned = f"the label in {source.find(label)!r}", "Share right"
        lost = "Wrong choices"
        _require_order(options, env.arm_names, order)
        learners = options.learners(options.named_model(env.n_arms, env.n_features))
    else:
        env = rewards_from(source, rewards, selection)
        payouts, best = env.rewards.sum(0), "the arm with the highest total"
        about, earned = "a reward column for each arm", "Mean reward"
        lost = "Reward short of each row's best"
        model = _model_for(options, env.rewards, env.n_arms, env.n_features)
        learners = _learners(options, model, env.rewards, env.n_arms, env.n_features)
    if by is not None:
        advice = "--by needs a column of categories"
        codes, groups = source.labels(source.find(by), MAX_CATEGORIES, advice)
    chosen = options.chosen({"fixed": pb.policies.Fixed(int(payouts.argmax()))} | learners)
    runs = options.simulate(env, chosen, min(len(env.x), MOST_STEPS), TABLE_SEEDS)
    steps = runs.attrs["steps"]

    report = Report(
        f"{file.name}: {len(env.x):,} rows, with {about}. Arms: "
        f"{validate.listing(runs['arm_name'].values.tolist())}. Features: "
        f"{validate.listing(runs['feature'].values.tolist())}. {runs.sizes['seed']:,} shuffles of "
        f"{steps:,} rows; fixed always chooses {best}. ± is a standard error.",
        findings=ranking(runs, list(chosen)),
        data=policy_data(runs),
    )
    report.data |= {"rows": len(env.x), "arms": env.arm_names, "features": env.feature_names}
    right = reward_table(runs, recorded(runs, (steps // 10, steps // 2)))
    report.table("table_share_right", f"{earned}, by rows seen", right)
    report.table("table_regret", f"Regret: {lost.lower()}", regret_table(runs))
    by_arm = pb.metrics.arm_shares(runs).rename(arm_name="arm")
    report.table("table_arms", "Share of choices, by arm", columns(by_arm, rows="arm"))
    window, on = max(20, steps // 25), f"on {file.name}"
    report.figures = {
        "table_learning_curves": pb.plots.reward(runs, window=window, title=f"{earned} {on}"),
        "table_regret": pb.plots.regret(runs, title=f"{lost} {on}"),
        "table_arms": pb.plots.arm_shares(runs, title=f"Arms chosen {on}"),
    }
    if by is not None:
        group_of = runs["row"].copy(data=codes[runs["row"].values])
        named = dict(enumerate(groups)) | ({-1: "(missing)"} if (codes < 0).any() else {})
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            shares = [runs["reward"].where(group_of == code).mean("step") for code in named]
        by_group = pb.metrics.over_seeds(xr.concat(shares, pd.Index(named.values(), name="group")))
        title = f"{earned}, by {source.find(by)}"
        report.table("table_groups", title, columns(by_group, rows="group"))
    return report


def _require_order(options: Options, names: Any, order: list[str] | None) -> None:
    is_ordinal = (options.model or "").casefold() == "ordinal"
    if is_ordinal and order is None and not looks_numeric(pd.Series(names, dtype="string")).all():
        raise ValueError(
            f"the ordinal model needs the order of {validate.listing(names)}; give it with --arms"
        )


def model_for_log(options: Options, log: xr.Dataset, order: Any, **linear: Any) -> Model:
    _require_order(options, log["arm_name"].values.tolist(), order)
    sizes = log.sizes["arm_name"], log.sizes["feature"]
    return _model_for(options, log["reward"].values, *sizes, **linear)


def _model_for(options: Options, reward: Any, n_arms: int, n_features: int, **linear: Any) -> Model:
    default = "logistic" if np.isin(reward, (0, 1)).all() else "linear"
    return options.named_model(n_arms, n_features, default, linear=linear)


def _learners(
    options: Options, model: Model, reward: Any, n_arms: int, n_features: int
) -> dict[str, pb.Policy]:
    """With 0/1 rewards and only an intercept, the exact Beta posterior is the default."""
    is_plain = n_features == 1 and not (options.model or options.inference)
    if is_plain and np.isin(reward, (0, 1)).all():
        beta = pb.models.BetaBernoulli(n_arms)
        return {name: pb.Bayes(beta, pb.Conjugate(), rule) for name, rule in RULES.items()}
    return options.learners(model)


def replay(options: Options, log: xr.Dataset, args: Namespace) -> Report:
    source, uniform = args.file.name, args.uniform
    arms, reward = log["arm_name"].values.tolist(), log["reward"].values
    model = model_for_log(options, log, args.arms)
    known = _learners(options, model, reward, len(arms), log.sizes["feature"])
    known["uniform"] = pb.policies.Uniform()
    fixed = {f"fixed:{name}": pb.policies.Fixed(at) for at, name in enumerate(arms)}
    chosen = options.chosen(known | fixed, known)
    announce(f"replaying {', '.join(chosen)}")
    with warnings.catch_warnings():
        # The report says these.
        warnings.filterwarnings("ignore", "this log is too small|no value is reliable")
        found = pb.replay(log, chosen, seeds=options.seed_range(REPLAY_SEEDS), uniform=uniform)

    shown = found[["value", "se", "lower", "upper", "ess", "accepted"]].drop_vars("settings")
    plain = shown.to_dataframe().dropna(subset="ess")
    rows = plain.rename(columns={"se": "value se", "lower": "95% from", "upper": "to"})
    rows.loc[rows.index.get_level_values("estimator") != "replay", "accepted"] = np.nan
    alone, prob = [], propensities(log, uniform)
    evidence = Evidence(log["arm"].values, prob, reward, len(arms))
    contradicted = contradiction(log["arm"].values, prob, arms)
    for arm in range(len(arms)):
        weights = (log["arm"].values == arm) / prob
        valued, fault = evidence.of_weights({"snips": estimators.snips(weights, reward)}, weights)
        value, se, ess, lower, upper = valued["snips"]
        alone.append([value, se, lower, upper, ess, "no" if fault or contradicted else "yes"])
    remarks = {"Warning": found.attrs["warning"], "Note": found.attrs["note"]}
    features, error = log["feature"].values.tolist()[1:], reward.std() / len(reward) ** 0.5
    report = Report(
        f"{source}: {len(reward):,} decisions among {len(arms)} arms, with a mean reward of "
        f"{measured(reward.mean(), error)}. Features: "
        f"{validate.listing(features) or 'none (see --features)'}. ± is a standard error.",
        findings=[f"{kind}: {text}." for kind, text in remarks.items() if text],
        data={"policies": {}, "rows": len(reward), "warning": found.attrs["warning"]},
    )
    report.table("replay_policies", "Mean reward a step", rows)
    by_arm = pd.DataFrame(alone, pd.Index(arms, name="arm"), [*rows.columns[:5], "reliable"])
    report.table("replay_arms", "Always choosing one arm, by the self-normalised estimate", by_arm)
    title = f"Policies valued on {source}, {len(reward):,} rows"
    report.figures["replay_policies"] = estimates(found, title)
    plain = plain.drop(columns="accepted").rename(columns={"value": "mean"})
    for name, policy in chosen.items():
        own = plain.loc[name].to_dict("index")
        facts = {key: found[key].sel(policy=name).values for key in ("accepted", "reliable")}
        first = own["replay" if policy.learns else "snips"]
        report.data["policies"][name] = {"reward": first, "estimates": own, **facts}
    return report
