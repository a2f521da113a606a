"""Each built-in agent, captured against eager. `hotloop doctor --full` runs each case in a process of its own."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from hotloop.agents import BUILT_IN
from hotloop.contract import Algorithm
from hotloop.envs import DeviceTask, EnvLike
from hotloop.errors import CaptureError
from hotloop.graphs.capture import Capture, Captured
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.policies import record
from hotloop.system.devices import resolve_device
from hotloop.testing.recorded import Recorded
from hotloop.training import Trainer

TOLERANCE = 1e-5  # a graph launches the very kernels that an eager step does
_STEPS, _UPDATES, _NUM_ENVS, _DECISIONS = 160, 8, 4, 12


class BrightSide(DeviceTask):
    """One half of a frame is lit, and naming it pays 1."""

    observation_space, action_space, time_limit = Box(0, 255, (1, 36, 36), np.uint8), Discrete(2), 5

    def start(self, noise: Tensor) -> Tensor:
        return (noise[:, 0] > 0.5).long()

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return 1 - state, (action == state).float(), torch.zeros_like(state, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        is_lit = torch.arange(36, device=self.device) // 18 == state[:, None]
        return (255 * is_lit).to(torch.uint8)[:, None, None].repeat(1, 1, 36, 1)


class Case(NamedTuple):
    env: EnvLike
    algorithm: Algorithm
    pretrains: bool = False


_OFF_POLICY = {"hidden": (32,), "batch_size": 16, "learning_starts": 16, "updates_per_step": 0.25, "capacity": 200}
_ON_POLICY = {"rollout_steps": 8, "minibatch_size": 16, "epochs": 2}
_PENDULUM = "hotloop/Pendulum-v1"
CASES = {
    "DQN": Case("CartPole-v1", BUILT_IN["DQN"](**_OFF_POLICY, target_interval=4)),
    "PPO": Case(_PENDULUM, BUILT_IN["PPO"](**_ON_POLICY)),
    "SAC": Case(_PENDULUM, BUILT_IN["SAC"](**_OFF_POLICY)),
    "FlashSAC": Case(_PENDULUM, BUILT_IN["SAC"].flash(**_OFF_POLICY)),
    "FMQ": Case(_PENDULUM, BUILT_IN["FMQ"](**_OFF_POLICY, chunk=2), pretrains=True),
    "MPC": Case(_PENDULUM, BUILT_IN["MPC"](**_OFF_POLICY, horizon=2, population=8, iterations=1)),
    "BC": Case(_PENDULUM, BUILT_IN["BC"](hidden=(32,), batch_size=16), pretrains=True),
    "ConvNet": Case(BrightSide, BUILT_IN["PPO"](**_ON_POLICY)),
}


def graphs_for(device: torch.device) -> type[Captured]:
    """CUDA's own graphs on a GPU, and their stand-in on a CPU."""
    return Captured if device.type == "cuda" else Recorded


def count_graphs(trainer: Trainer) -> int:
    """How many graphs the trainer has captured. Raises if a function that is past its warm-up has none."""
    for function in trainer.engine.mode.graphs:
        if function.runs_uncaptured:
            raise CaptureError(f"{function.name} ran on {function.device}, and was never captured.")
    return sum(len(function.graphs) for function in trainer.engine.mode.graphs)


def captured_against_eager(case: Case, device: torch.device) -> str:
    """Train, act and evaluate both ways. Gives a summary, or raises at the first difference."""
    with as_on_a_card():
        (eager, _), (captured, graphs) = (_results(case, device, capture) for capture in (False, graphs_for(device)))
    if not graphs:
        raise CaptureError("No graph was captured.")
    torch.testing.assert_close(captured, eager, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    return f"{graphs} graphs; training, acting and evaluation agree with eager"


def _results(case: Case, device: torch.device, capture: Capture) -> tuple[dict[str, Any], int]:
    dataset = record(lambda obs: np.cos(9 * obs[2:]), "Pendulum-v1", 1) if case.pretrains else None
    options: dict[str, Any] = {"device": device, "capture": capture, "deterministic": True, "progress": False}
    with Trainer(case.env, case.algorithm, num_envs=_NUM_ENVS, dataset=dataset, **options) as trainer:
        if case.pretrains:
            trainer.pretrain(_UPDATES)
        if trainer.engine.updater.abilities.learns_online:
            trainer.train(_STEPS)
        space = trainer.policy.observation_space
        space.seed(0)
        results = {
            "state": trainer.agent.state_dict(),
            "actions": np.stack([trainer.policy.act(space.sample()) for _ in range(_DECISIONS)]),
            "returns": trainer.evaluate(2).returns,
        }
        return results, count_graphs(trainer)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(captured_against_eager(CASES[sys.argv[1]], resolve_device(sys.argv[2])))
