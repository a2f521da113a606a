"""An engine's state, into an archive's groups and back."""

import math
from typing import Any

from torch import Tensor, nn

from hotloop.errors import ChangeError, CheckpointError, warn
from hotloop.graphs.state import EXTRA_STATE, require_same_layout
from hotloop.io.descriptions import pack, unpack
from hotloop.module import current_names, upgraded_state
from hotloop.optim import Optimizer
from hotloop.replay.store import FrozenStore
from hotloop.system.seeds import Rng
from hotloop.training.engine import Engine
from hotloop.training.resuming import SavedRun

_CONTROLLER, _NOW = "agent.controller.", "collector.now."


def engine_state(engine: Engine, env_is_open: bool) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """This rank's JSON values and groups of tensors. Rank 0 holds the policy's weights, which all ranks share."""
    rank, env_tensors = engine.ranks.index, dict[str, Tensor]()
    env_state = None
    if engine.collector and engine.hold and env_is_open:
        with engine.hold.unwatched():
            if engine.episodes_are_whole and not engine.collector.border.tainted.any():
                env_state = engine.collector.env.state_dict()
    values = {
        "totals": engine.drain_meters(),
        "dataset": engine.shard_size,
        "named_dataset": engine.named_dataset.to_json() if engine.named_dataset and not rank else None,
        "env": pack(env_state, env_tensors),
        "env_statistics": pack(engine.statistics.state_dict(), env_tensors),
        "clock_lag": engine.clock_lag,
        "first_rates": _first_rates(engine),
    }
    policy = {} if rank else {"policy": engine.agent.controller.state_dict()}
    # A buffer, such as BatchNorm's statistics, may differ between ranks.
    buffers = {_CONTROLLER + name for name, _ in engine.agent.controller.named_buffers()} if rank else set()
    state = engine.modules().state_dict()
    left_out = (_CONTROLLER, *(f"{path}fields." for path in dataset_prefixes(engine.modules()) if engine.named_dataset))
    own = {name: x for name, x in state.items() if name in buffers or not name.startswith(left_out)}
    return values, policy | {f"rank{rank}": own, f"env{rank}": env_tensors}


def restore_engine(engine: Engine, saved: SavedRun) -> None:
    """Give a new engine the saved state, but for the parts that the user's changes replace."""
    own_values, steps = saved.state["ranks"][engine.ranks.index], saved.state["online"]["done"] // engine.ranks.count
    resized = _restore_tensors(engine, saved)
    engine.updater.updates, engine.updater.totals = saved.state["updates"], own_values["totals"]
    (engine.clock_lag,) = saved.archive.counts([own_values["clock_lag"]])
    if engine.env is None or not saved.had_env:
        return
    env_tensors = saved.archive.read(f"env{engine.ranks.index}")
    statistics = unpack(own_values["env_statistics"], env_tensors)
    engine.statistics.load_state_dict(statistics)
    has_other_envs = engine.num_envs != saved.num_envs
    if resized or has_other_envs:
        engine.begin_round(steps)
        changes = [f"num_envs from {saved.num_envs} to {engine.num_envs}"] * has_other_envs
        warn(
            f"The run goes on with its weights and optimiser after a change of "
            f"{' and '.join([*changes, *map(str, saved.changes)]) or 'size'}. {' '.join(resized)} Its episodes restart."
        )
    if saved.changes and saved.state["updates"] == saved.state["offline"]["done"]:
        engine.repeat_warm_up_if_missed(steps)
    if resized or has_other_envs or saved.changes_option("seed") or saved.is_of_another_task(engine):
        engine.restart_episodes(steps)
    else:
        _restore_episodes(engine, saved, steps, unpack(own_values["env"], env_tensors))
        engine.statistics.load_state_dict(statistics)  # again, since a reset has moved them


def _restore_tensors(engine: Engine, saved: SavedRun) -> list[str]:
    """Gives a sentence for each memory that has changed its size, on what is kept of it."""
    archive, modules, group = saved.archive, engine.modules(), f"rank{engine.ranks.index}"
    own, entries = modules.state_dict(), archive.manifest["groups"][group]["tensors"]
    names = current_names(modules, entries)
    shapes = {now: tuple(entries[name]["shape"]) for name, now in names.items()}
    misfits = [name for name in own if shapes.get(name, own[name].shape) != own[name].shape]
    misfits = [name for name in misfits if not name.endswith(EXTRA_STATE)]
    resized = _memories_holding(misfits, modules)
    replaced, notes = (*resized, *_replaced_modules(modules, saved)), []
    if saved.changes and _under(_NOW, shapes) != _under(_NOW, {name: x.shape for name, x in own.items()}):
        replaced, notes = (*replaced, _NOW), ["What the policy remembers of its running episodes is dropped."]
    fresh = {name for name in own if name.startswith(replaced)}
    fresh |= {name for name in misfits if name.startswith("collector.") and engine.num_envs != saved.num_envs}
    fresh |= {name for name in misfits if _follows_num_envs(shapes[name], own[name].shape, engine, saved)}
    may_differ = fresh | {"collector.tally.table"}  # which format 1 had shorter
    refused = [name for name in misfits if name not in may_differ]
    _require_fit({name: own[name] for name in refused}, {name: shapes[name] for name in refused}, saved)

    as_built = {name: x.clone() for name, x in own.items() if x.dim() == 0 and x.is_floating_point()}
    policy = archive.read_state("policy", engine.agent.controller)
    in_place = own.keys() - fresh - set(misfits)
    into = {name: own[now] for name, now in names.items() if now in in_place and not now.endswith(EXTRA_STATE)}
    found = {names[name]: x for name, x in archive.read(group, into).items()}
    state = {_CONTROLLER + name: x for name, x in policy.items()}
    state |= {name: x for name, x in found.items() if not name.startswith(replaced)}
    state = upgraded_state(modules, state | {name: own[name] for name in fresh})
    if engine.env is not None and not saved.had_env:  # the environment's side of the state starts afresh
        state = own | state
    state |= _changed_scalars(as_built, state, engine, saved)
    _require_fit(own, {name: x.shape for name, x in state.items()}, saved)
    modules.load_state_dict(state)
    parts = ({name.removeprefix(path): x for name, x in found.items() if name.startswith(path)} for path in resized)
    notes += [memory.load_resized(part) for memory, part in zip(resized.values(), parts, strict=True)]
    return [note for note in notes if note]


def _under(prefix: str, shapes: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items() if name.startswith(prefix)}


def _require_fit(own: dict[str, Tensor], shapes: dict[str, Any], saved: SavedRun) -> None:
    try:
        require_same_layout(own, shapes)
    except CheckpointError as error:
        if not saved.changes:
            raise
        raise ChangeError(
            f"The run cannot go on with a change of {' and '.join(map(str, saved.changes))}: what it has stored does "
            "not fit. Leave that as it was, or begin a new run with start_from=."
        ) from error


def _memories_holding(names: list[str], modules: nn.Module) -> dict[str, Any]:
    """The outermost modules that hold these tensors and can load a state of another size, by their prefixes."""
    memories: dict[str, Any] = {}
    for path, module in modules.named_modules():
        is_outermost = hasattr(module, "load_resized") and not path.startswith(tuple(memories))
        if is_outermost and not isinstance(module, FrozenStore) and any(x.startswith(f"{path}.") for x in names):
            memories[f"{path}."] = module
    return memories


def _replaced_modules(modules: nn.Module, saved: SavedRun) -> list[str]:
    """The prefixes of what a new seed replaces, and a dataset that is new or was not copied."""
    seeds = [f"{path}." for path, x in modules.named_modules() if isinstance(x, Rng) and saved.changes_option("seed")]
    return seeds + (dataset_prefixes(modules) if saved.names_dataset or saved.given.get("dataset") is not None else [])


def dataset_prefixes(modules: nn.Module) -> list[str]:
    return [f"{path}." for path, module in modules.named_modules() if isinstance(module, FrozenStore)]


def _follows_num_envs(before: tuple[int, ...], now: tuple[int, ...], engine: Engine, saved: SavedRun) -> bool:
    counts = saved.num_envs, engine.num_envs
    return len(before) == len(now) and all(x == y or (x, y) == counts for x, y in zip(before, now, strict=True))


def _changed_scalars(
    as_built: dict[str, Tensor], state: dict[str, Tensor], engine: Engine, saved: SavedRun
) -> dict[str, Tensor]:
    """A setting that lives in a tensor, as a learning rate does, must not be overwritten by its old value."""
    before = saved.state["ranks"][engine.ranks.index]["first_rates"]  # None in format 1
    rates = _first_rates(engine)
    names = [name for name in rates if (saved.changes if before is None else before.get(name) != rates[name])]
    for change in saved.changes:
        for name in as_built.keys() & state.keys():
            holds_it = _holds(state[name], change.before) and _holds(as_built[name], change.now) and change.now
            if holds_it or (name.endswith(f".{change.name}") and _holds(as_built[name], change.now)):
                names.append(name)
    return {name: as_built[name] for name in names}


def _holds(scalar: Tensor, value: Any) -> bool:
    return isinstance(value, int | float) and math.isclose(float(scalar), value, rel_tol=1e-6)


def _first_rates(engine: Engine) -> dict[str, float]:
    optimizers = ((path, x) for path, x in engine.modules().named_modules() if isinstance(x, Optimizer))
    return {f"{path}.lr": optimizer.first_lr for path, optimizer in optimizers}


def _restore_episodes(engine: Engine, saved: SavedRun, steps: int, env_state: Any) -> None:
    assert engine.env is not None
    gaps, device_type = [], engine.mode.device.type
    if saved.state["device"] != device_type:
        gaps.append(f"Random state does not carry from {saved.state['device']} to {device_type}, so it was reseeded.")
    if env_state is None or not engine.env.load_state_dict(env_state):
        engine.restart_episodes(steps)
        gaps.append(
            "The environments' state could not be saved, so their episodes restart, as do the statistics of any "
            "wrapper in another process. Nothing is learned across "
            "the gap. An exact resume needs a save between two steps, and state_dict() and load_state_dict() in a "
            "Gymnasium or tensor environment and in each of its wrappers."
        )
    if gaps:
        warn(" ".join(["This run will not repeat the unbroken one exactly.", *gaps]))
