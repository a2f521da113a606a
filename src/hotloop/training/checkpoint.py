"""An engine's state, into an archive's groups and back."""

from typing import Any

from torch import Tensor

from hotloop.contract import declared
from hotloop.errors import warn
from hotloop.graphs.state import require_same_layout
from hotloop.io.archive import Archive
from hotloop.io.descriptions import Task, pack, unpack
from hotloop.module import upgraded_state
from hotloop.settings import fill_defaults
from hotloop.training.engine import Engine

_CONTROLLER = "agent.controller."


def engine_state(engine: Engine, env_is_open: bool) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """This rank's JSON values and groups of tensors. Rank 0 holds the policy's weights, which all ranks share."""
    rank, env_tensors = engine.ranks.index, dict[str, Tensor]()
    env_state = engine.env.state_dict() if engine.env and env_is_open and not engine.mid_step else None
    values = {
        "totals": engine.learner.drain_meters(),
        "dataset": engine.shard_size,
        "env": pack(env_state, env_tensors),
    }
    policy = {} if rank else {"policy": engine.agent.controller.state_dict()}
    # A buffer, such as BatchNorm's statistics, may differ between ranks.
    buffers = {_CONTROLLER + name for name, _ in engine.agent.controller.named_buffers()} if rank else set()
    state = engine.modules().state_dict()
    own = {name: x for name, x in state.items() if name in buffers or not name.startswith(_CONTROLLER)}
    return values, policy | {f"rank{rank}": own, f"env{rank}": env_tensors}


def restore_engine(engine: Engine, archive: Archive) -> None:
    saved, rank, modules = archive.manifest["trainer"], engine.ranks.index, engine.modules()
    policy = archive.read_state("policy", engine.agent.controller)
    state = {_CONTROLLER + name: x for name, x in policy.items()} | archive.read_state(f"rank{rank}", modules)
    state = upgraded_state(modules, state)
    # A run that had only a dataset can be given an environment, whose side of the state then starts afresh.
    first_env = engine.env is not None and not saved["options"]["num_envs"]
    if first_env:
        state = modules.state_dict() | state
    require_same_layout(modules.state_dict(), {name: x.shape for name, x in state.items()})
    modules.load_state_dict(state)
    engine.learner.updates, engine.learner.totals = saved["updates"], saved["ranks"][rank]["totals"]

    gaps, device_type = [], engine.mode.device.type
    if saved["device"] != device_type:
        gaps.append(f"Random state does not carry from {saved['device']} to {device_type}, so it was reseeded.")
    env_state = unpack(saved["ranks"][rank]["env"], archive.read(f"env{rank}"))
    if engine.env and not first_env and (env_state is None or not engine.env.load_state_dict(env_state)):
        engine.restart_episodes(saved["online"]["done"])
        gaps.append(
            "The environments' state could not be saved, so their episodes restart. Nothing is learned across "
            "the gap. For an exact resume, give the environment state_dict() and load_state_dict()."
        )
    if gaps:
        warn(" ".join(["This run will not repeat the unbroken one exactly.", *gaps]))


def with_saved_defaults(algorithm: Any, task: Task, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What is not given stays as the run had it. Gives the algorithm, and those defaults.

    A run that had no environment has none for its number of environments yet, so nothing is filled in for it.
    """
    if not saved["options"]["num_envs"]:
        return algorithm, {}
    for_one = declared(algorithm, "defaults_for")(task.spec(), 1, bool(saved["ranks"][0]["dataset"]))
    defaults = {name: saved["defaults"].get(name, value) for name, value in for_one.items()}
    return fill_defaults(algorithm, defaults), defaults
