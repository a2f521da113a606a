"""Counting, on a CPU, the kernels that each of a trainer's graphs would launch on a card."""

import warnings
from typing import Any

from hotloop.contract import Algorithm
from hotloop.envs import EnvLike
from hotloop.errors import HotloopWarning, MissingExtraError
from hotloop.training.trainer import Trainer


def count_launches(
    algorithm: Algorithm, env: EnvLike, steps: int, *, compile: bool = False, **options: Any
) -> dict[str, int]:
    """The launches of one call of each graph that runs within `steps` steps, by the name of its function.

    Args:
        algorithm: The settings. Let learning start early, since every step is recorded.
        env: As for `Trainer`.
        steps: How many to take. With a dataset, two updates of pretraining come first.
        compile: Count what Inductor generates for an H100, which takes some seconds for each graph.
        options: Further options of the `Trainer`, such as `num_envs` or `dataset`.
    """
    try:
        from hotloop.graphs.launches import Counted, launching_nothing  # which imports Triton and Inductor
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"Counting launches needs {error.name}, but no GPU: pip install triton") from error

    with (
        launching_nothing(),
        warnings.catch_warnings(action="ignore", category=HotloopWarning),  # they would be about meaningless values
        Trainer(env, algorithm, device="cpu", capture=Counted, progress=False, **options) as trainer,
    ):
        if options.get("dataset") is not None and trainer.engine.updater.abilities.pretrains:
            trainer.pretrain(2)
        trainer.train(steps)
        graphs = [graph for graph in trainer.engine.mode.graphs if isinstance(graph, Counted) and graph.tape]
        return {graph.name: graph.launches(compile) for graph in graphs}
