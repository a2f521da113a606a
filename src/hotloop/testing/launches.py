"""Counting, on a CPU, the kernels that each of a trainer's graphs would launch on a GPU."""

import warnings
from typing import Any

from hotloop.contract import Algorithm
from hotloop.envs import EnvLike
from hotloop.errors import HotloopWarning, MissingExtraError
from hotloop.training.trainer import Trainer


def count_launches(
    algorithm: Algorithm, env: EnvLike, steps: int, *, compile: bool = False, **options: Any
) -> dict[str, int]:
    """Count, on a CPU, the kernels that each of a run's CUDA graphs would launch on a GPU. It needs Triton.

    Args:
        algorithm: The settings. Let learning start early, since every step is recorded.
        env: The environment, in any form that `hl.Trainer` takes.
        steps: How many steps to take. With a dataset, two updates of pretraining come first. An agent that only
            imitates takes no steps.
        compile: Whether to count the kernels that torch's compiler generates for an H100, which takes some seconds for
            each graph.
        **options: Further keywords of `hl.Trainer`, such as `num_envs` or `dataset`, but not `device`, `capture` or
            `progress`.

    Returns:
        The launches in one call of each graph that has run, by the name of its function.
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
        abilities = trainer.engine.updater.abilities
        if options.get("dataset") is not None and abilities.pretrains:
            trainer.pretrain(2)
        if abilities.learns_online:
            trainer.train(steps)
        graphs = [graph for graph in trainer.engine.mode.graphs if isinstance(graph, Counted) and graph.tape]
        return {graph.name: graph.launches(compile) for graph in graphs}
