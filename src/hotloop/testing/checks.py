"""Four checks that together find what would break a CUDA graph. None of them is enough alone."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.contract import Algorithm, Clock, Run
from hotloop.envs import EnvLike, Outcome, TensorEnv
from hotloop.envs.make import can_rebuild
from hotloop.errors import CaptureError, SettingError
from hotloop.runtime.graphs import WARM_UP_CALLS, Captured
from hotloop.runtime.guard import Guard
from hotloop.runtime.seeds import seeded
from hotloop.testing.recorded import Recorded
from hotloop.training import Trainer
from hotloop.training.collector import Collector
from hotloop.training.engine import Mode
from hotloop.trees import Tree, tree_items, tree_map


def check_agent(algorithm: Algorithm, env: EnvLike, *, steps: int = 3000) -> None:
    """Train for `steps` on the CPU under each of `CHECKS`, and raise `CaptureError` at the first failure.

    `env` is an id or a factory. Choose settings with which every kind of update comes early and often.
    """
    if not can_rebuild(env):
        raise SettingError("check_agent builds several trainers, so env must be an id or a factory.")
    for check in CHECKS.values():
        check(algorithm, env, steps)


def check_guard(algorithm: Algorithm, env: EnvLike, steps: int) -> None:
    """Finds host reads and host data."""
    with _trainer(algorithm, env, steps, Captured) as trainer:
        trainer.train()
    if trainer.updates <= WARM_UP_CALLS + 1:
        raise SettingError(f"{steps} steps gave {trainer.updates} updates, too few to check. Raise steps.")


def check_host_state(algorithm: Algorithm, env: EnvLike, steps: int) -> None:
    """Finds Python counters and rebound tensors, which also betrays rare branches."""

    class Watched(Captured):
        def __call__(self, *args: Tree) -> Tree:
            before = _host_state(trainer.agent)
            outputs = self.fn(*args)
            for name, value in _host_state(trainer.agent).items():
                if before.get(name) != value:
                    raise CaptureError(
                        f"{self.name} changes {name} on the host, which a graph would not repeat. "
                        "Keep it in a buffer, and change that in place."
                    )
            return outputs

    with _trainer(algorithm, env, steps, Watched) as trainer:
        trainer.train()


def check_replay(algorithm: Algorithm, env: EnvLike, steps: int) -> None:
    """Finds frozen Python values: a run on recorded operations must equal an eager one, bit for bit."""
    states = []
    for capture in (False, Recorded):
        with _trainer(algorithm, env, steps, capture) as trainer:
            trainer.train()
        states.append(trainer.agent.state_dict())
    for name, eager in states[0].items():
        if not torch.allclose(eager, states[1][name], rtol=0, atol=0, equal_nan=True):
            raise CaptureError(
                f"{name} comes out differently when the steps are replayed as a graph. Something that changes "
                "is a Python value or is rebound: keep it in a tensor, and change that in place."
            )


def check_meta(algorithm: Algorithm, env: EnvLike, steps: int) -> None:
    """Finds stray CPU tensors, by running everything once on the meta device."""
    meta = torch.device("meta")
    with _trainer(algorithm, env, steps, False) as trainer:
        collector: Any = trainer.engine.collector
        still = _StillEnv(tree_map(lambda x: x.to(meta), collector.env.step(collector.decide()[1])))
    task, start = trainer.policy.task, still.reset(0)
    with seeded(0):
        agent = algorithm.build(task.spec(), Run(meta, still.num_envs, 0)).eval()
    agent.anneal(Clock(0, 0, steps))
    Collector(still, agent, task, start, 0, meta, Mode(_OnMeta)).step()
    clocks = (Clock(now, now + still.num_envs, steps) for now in range(0, steps, still.num_envs))
    for work in dict.fromkeys(work for clock in clocks for work in agent.due(clock)):
        _OnMeta(work)()


CHECKS: dict[str, Callable[[Algorithm, EnvLike, int], None]] = {
    "guard": check_guard,
    "host state": check_host_state,
    "meta": check_meta,
    "replay": check_replay,
}


def _trainer(algorithm: Algorithm, env: EnvLike, steps: int, capture: bool | type[Captured]) -> Trainer:
    return Trainer(env, algorithm, total_steps=steps, device="cpu", capture=capture, progress=False)


def _host_state(agent: nn.Module) -> dict[str, Any]:
    """Every Python number, and the address of every tensor, that the agent's modules hold."""
    state: dict[str, Any] = {}
    for prefix, module in agent.named_modules(prefix="agent"):
        members = vars(module) | module._parameters | module._buffers
        for path, leaf in tree_items({k: v for k, v in members.items() if k not in ("_parameters", "_buffers")}):
            if isinstance(leaf, Tensor | Number | str):
                state[f"{prefix}.{path}"] = leaf.data_ptr() if isinstance(leaf, Tensor) else repr(leaf)
    return state


class _MetaGuard(Guard):
    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(operation, "overloadpacket", None) is torch.ops.aten._fused_adam_:
            return super().run(lambda *args, **kwargs: None, args, kwargs)  # it has no meta kernel
        return super().run(operation, args, kwargs)


class _OnMeta(Captured):
    guard_type = _MetaGuard


class _StillEnv(TensorEnv):
    """Gives the same outcome for ever."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.num_envs = outcome, len(outcome.reward)

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        return self.outcome.obs, self.outcome.legal

    def step(self, action: Tree) -> Outcome:
        return self.outcome
