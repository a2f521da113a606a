"""Printing how well policies play."""

import re
from collections.abc import Sequence

from hotloop.envs import EnvLike
from hotloop.policies import Evaluation, Policy, evaluate
from hotloop.policies.evaluation import MAX_EPISODE_STEPS
from hotloop.reports.results import FINAL
from hotloop.reports.statistics import bootstrap_interval, interquartile_mean
from hotloop.settings import given


def print_scores(
    policies: dict[int, Policy], env: EnvLike, episodes: int, seed: int = 0, max_steps: int = MAX_EPISODE_STEPS
) -> dict[int, dict[str, float]]:
    """Evaluate each seed's policy and print its score, with a table if there are several. Gives the scores."""
    records: dict[int, dict[str, float]] = {}
    figures: dict[str, list[float]] = {}
    for own_seed, policy in policies.items():
        record = records[own_seed] = {}
        for name, player in _players(policy).items():
            score = evaluate(player, env, episodes, seed=seed, max_steps=max_steps)
            record |= _for_the_record(score, way=name if record else "")  # the first is the policy's own
            label = ", ".join(filter(None, [f"seed {own_seed}" * (len(policies) > 1), name]))
            print(f"{label}: {score}" if label else score, flush=True)
            for figure, value in _figures(score).items():
                figures.setdefault(f"{name} {figure}".strip(), []).append(value)
    if len(policies) > 1:
        print()
        print_table([(f"{len(policies)} seeds", "IQM", "95% interval"), *map(_summary, figures.items())])
    return records


def print_table(rows: Sequence[Sequence[str]]) -> None:
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, rest), sep="   ")


def _players(policy: Policy) -> dict[str, Policy]:
    return {name: policy.with_options(**options) for name, options in policy.controller.ways_to_score().items()}


def _figures(score: Evaluation) -> dict[str, float]:
    rates = {"success %": score.success_rate, "success at any step %": score.success_once_rate}
    return {"return": score.mean_return} | {name: 100 * rate for name, rate in rates.items() if rate is not None}


def _for_the_record(score: Evaluation, way: str) -> dict[str, float]:
    figures = {"return": score.mean_return, "length": float(score.lengths.mean())}
    figures |= given(success_rate=score.success_rate, success_once_rate=score.success_once_rate)
    ending = re.sub(r"\W+", "_", f" {way}") if way else ""
    return {f"{FINAL}{name}{ending}": value for name, value in figures.items()}


def _summary(figure: tuple[str, list[float]]) -> tuple[str, str, str]:
    name, values = figure
    low, high = bootstrap_interval(values)
    return name, f"{interquartile_mean(values):.1f}", f"{low:.1f} to {high:.1f}"
