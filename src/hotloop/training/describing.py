"""What a run says of itself: as it begins, and in its run.toml."""

from collections.abc import Iterator
from typing import Any

from hotloop.data import OfflineDataset
from hotloop.data.fit import has_bounds
from hotloop.io.descriptions import recorded_name
from hotloop.io.run_folder import OWN_CODE, versions
from hotloop.policies import Policy
from hotloop.settings import given
from hotloop.system.devices import describe_device
from hotloop.training.engine import Engine
from hotloop.training.options import LOCAL_OPTIONS, PYTHON_OBJECT
from hotloop.training.streaming import StreamingUpdater


def opening_lines(engine: Engine, dataset: object) -> Iterator[str]:
    task, ranks = engine.task, engine.ranks.count
    envs = f"{engine.copies * ranks} x {task.env_id or 'your environment'}" + f" with {task.setup}" * bool(task.setup)
    where = describe_device(engine.mode.device) + f" in each of {ranks} ranks" * (ranks > 1)
    envs += ", with action masks" * task.masked
    yield f"{type(engine.updater.algorithm).__name__} on {envs if engine.env else 'a dataset'}, using {where}"
    if not isinstance(dataset, OfflineDataset):
        return
    space = task.action_space
    if engine.env is None and dataset.infers_bounds and space == dataset.action_space and has_bounds(space):
        yield f"The action bounds were inferred from the dataset, and the policy will stay within them: {space}"
    if isinstance(engine.updater, StreamingUpdater):
        for stream in engine.updater.streams:
            yield f"Streaming the images: {stream.capacity / stream.schedule.frames:.0%} of them are at hand at a time"


def run_config(
    engine: Engine,
    policy: Policy,
    options: dict[str, Any],
    origin: dict[str, str],
    is_validated: bool,
    extra: dict[str, Any],
) -> dict[str, Any]:
    """`options` are the trainer's, as a checkpoint keeps them. The entries of `extra` take their place."""
    options = {name: value for name, value in options.items() if name not in LOCAL_OPTIONS}
    algorithm = policy.to_json()["algorithm"]
    return {
        "algorithm": recorded_name(algorithm),
        "env": engine.task.env_id,
        "steps": options.pop("total_steps"),
        **options,
        **({"dataset": PYTHON_OBJECT} if engine.shard_size else {}),
        **({"validation": PYTHON_OBJECT} if is_validated else {}),
        **given(start_from=origin.get("start_from")),
        **extra,
        "settings": algorithm["settings"] | dict.fromkeys(algorithm["objects"], OWN_CODE),
        "origin": origin,
        "machine": {"device": describe_device(engine.mode.device), "ranks": engine.ranks.count, **versions()},
    }
