"""An engine's state, into an archive's groups and back."""

from typing import Any

from torch import Tensor

from hotloop.errors import warn
from hotloop.training.archive import Archive
from hotloop.training.engine import Engine, scaled_defaults, with_defaults
from hotloop.training.records import Task, pack, unpack

_CONTROLLER = "agent.controller."


def engine_state(engine: Engine, env_is_open: bool) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """This rank's JSON values and groups of tensors. The policy's group is the same everywhere, so rank 0 has it."""
    rank, env_tensors = engine.ranks.index, dict[str, Tensor]()
    env_state = engine.env.state_dict() if engine.env and env_is_open and not engine.mid_step else None
    record = {"totals": engine.drain_meters(), "dataset": engine.shard_size, "env": pack(env_state, env_tensors)}
    policy = {} if rank else {"policy": engine.agent.controller.state_dict()}
    return record, policy | {f"rank{rank}": _own_tensors(engine), f"env{rank}": env_tensors}


def restore_engine(engine: Engine, archive: Archive, device_type: str) -> None:
    saved, rank = archive.record["trainer"], engine.ranks.index
    record, own = saved["ranks"][rank], _own_tensors(engine)
    # A run that had only a dataset can be given an environment, whose side of the state then starts afresh.
    first_env = engine.env is not None and not saved["options"]["num_envs"]
    kept = {name: own[name] for name in own if not first_env or name in archive.names(f"rank{rank}")}
    policy = archive.read("policy", into=engine.agent.controller.state_dict())
    state = own | archive.read(f"rank{rank}", into=kept) | {_CONTROLLER + name: x for name, x in policy.items()}
    for owner, module in engine.modules().items():
        module.load_state_dict({k.partition(".")[2]: x for k, x in state.items() if k.partition(".")[0] == owner})
    engine.updates, engine.totals = saved["updates"], record["totals"]

    gaps = []
    if saved["device"] != device_type:
        gaps.append(f"Random state does not carry from {saved['device']} to {device_type}, so it was reseeded.")
    env_state = unpack(record["env"], archive.read(f"env{rank}"))
    if engine.env and not first_env and (env_state is None or not engine.env.load_state_dict(env_state)):
        engine.restart_episodes(saved["online"]["done"])
        gaps.append(
            "The environments' state could not be saved, so their episodes restart. Nothing is learned across "
            "the gap. For an exact resume, give the environment state_dict() and load_state_dict()."
        )
    if gaps:
        warn(" ".join(["This run will not repeat the unbroken one exactly.", *gaps]))


def with_saved_defaults(algorithm: Any, task: Task, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What is not given stays as the run had it. A file without "defaults" had those for one environment."""
    defaults = scaled_defaults(algorithm, task.spec(), 1, has_dataset=bool(saved["ranks"][0]["dataset"]))
    defaults = {name: saved.get("defaults", defaults).get(name, value) for name, value in defaults.items()}
    return with_defaults(algorithm, defaults, saved["options"]["num_envs"] or 0), defaults


def _own_tensors(engine: Engine) -> dict[str, Tensor]:
    states = (module.state_dict(prefix=f"{owner}.") for owner, module in engine.modules().items())
    return {name: x for state in states for name, x in state.items() if not name.startswith(_CONTROLLER)}
