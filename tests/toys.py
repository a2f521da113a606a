"""Small environments with known answers, and helpers that several test files share."""

import importlib.util
import os
import sys
from importlib.metadata import version

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import hotloop as hl
from hotloop.graphs.tape import Tracer

VECTOR = Box(-np.inf, np.inf, (1,))
IMAGE = Box(0, 255, (40, 48, 3), np.uint8)
NESTED = Dict(camera=IMAGE, body=Tuple([Box(-1, 1, (2,), np.float64), Discrete(3, start=-2)]))
MIXED_ACTIONS = Dict(
    gear=Discrete(3, start=7),
    grid=MultiDiscrete([[2, 3], [4, 5]]),
    hands=Tuple([MultiBinary(2), Box(np.array([2.0, -10.0]), np.array([6.0, 0.0]), dtype=np.float64)]),
)


class Counter(gym.Env):
    """The observation counts up from 0, in one array that is reused. Each step pays 1."""

    observation_space, action_space = VECTOR, Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates, self.obs = length, terminates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        ended = bool(self.obs[0] >= self.length)
        return self.obs, 1.0, ended and self.terminates, ended and not self.terminates, {}


class Constant(Counter):
    """Nothing shows how near the end is."""

    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


class Anything(gym.Env):
    """Random observations of any space. It insists that actions belong to theirs, and are legal."""

    def __init__(
        self, observation_space=VECTOR, action_space=None, pay=lambda obs, action: 0.0, length=5, masked=False
    ):
        self.observation_space, self.action_space = observation_space, action_space or Discrete(4)
        self.pay, self.length, self.masked = pay, length, masked

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.obs = self.observation_space.sample()
        if not self.masked:
            return self.obs, {}
        self.mask = (self.np_random.permutation(self.action_space.n) < 2).astype(np.int8)
        return self.obs, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masked or self.mask[action]
        self.time += 1
        reward = float(self.pay(self.obs, action))
        obs, info = self.look()
        return obs, reward, False, self.time == self.length, info


class SavableCartPole(CartPoleEnv):
    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def savable_cartpole():
    return gym.wrappers.TimeLimit(SavableCartPole(), 30)


class Walk(hl.envs.TensorEnv):
    """On the device: step left or right along a line; the right end pays 1. Fresh tensors from every step."""

    observation_space, action_space, reports_success = VECTOR, Discrete(2), True

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, torch.device(device)

    def reset(self, seed):
        self.position = torch.zeros(self.num_envs, 1, device=self.device)
        return self.position, None

    def step(self, action):
        moved = self.position + (2.0 * action[:, None] - 1)
        won, ended = moved[:, 0] >= 3, moved[:, 0].abs() >= 3
        self.position = torch.where(ended[:, None], 0, moved)
        never = torch.zeros_like(ended)
        return hl.envs.Outcome(self.position, moved, won.float(), ended, never, ~never, won)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"].to(self.device)
        return True


def small_dqn(**settings):
    base = {
        "hidden": (16,),
        "batch_size": 16,
        "learning_starts": 20,
        "capacity": 150,
        "target_interval": 5,
        "n_step": 3,
    }
    return hl.DQN(**base | settings)


def small_ppo(**settings):
    base = {"hidden": (16,), "rollout_steps": 8, "minibatch_size": 16, "epochs": 2, "sequence_length": 4}
    return hl.PPO(**base | {"memory_size": 8} | settings)


def small_sac(**settings):
    base = {"hidden": (16,), "batch_size": 16, "learning_starts": 20, "capacity": 150}
    return hl.SAC(**base | settings)


def import_timm():
    """Or skip. timm imports torchvision, which fails beside a build of torch that lacks its detection kernels."""
    if not importlib.util.find_spec("timm") or not os.environ.get("HOTLOOP_SLOW_TESTS"):
        pytest.skip("needs timm, which downloads weights, and HOTLOOP_SLOW_TESTS=1")
    if "+cpu" in torch.__version__ and "torchvision" not in sys.modules and "+cpu" not in version("torchvision"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return importlib.import_module("timm")


def small_imitation(**settings):
    base = {"hidden": (16,), "batch_size": 8, "chunk": 4, "resnet": (4,), "candidates": 4, "capacity": 150}
    return hl.FMQ.imitation(**base | settings)


def small_fmq(**settings):
    base = {"hidden": (16,), "batch_size": 16, "candidates": 4, "capacity": 150, "learning_starts": 20}
    return hl.FMQ(**base | settings)


def small_mpc(**settings):
    base = {"horizon": 2, "population": 4, "elites": 2, "iterations": 1, "hidden": (8,), "ensemble": 2, "batch_size": 8}
    return hl.MPC(**base | {"capacity": 150, "learning_starts": 20, "updates_per_step": 0.25} | settings)


def small_bc(**settings):
    return hl.BC(**{"hidden": (16,), "batch_size": 16} | settings)


def random_play(env="Pendulum-v1", episodes=2):
    space = hl.envs.make_env(env, device="cpu").action_space
    space.seed(0)
    return hl.record(lambda obs: space.sample(), env, episodes)


def trainer(env, algorithm, **options):
    return hl.Trainer(env, algorithm, **{"device": "cpu", "progress": False} | options)


def operations_of(work):
    """The names of the operations that one call runs, each of which is about one launch on a card."""
    tracer = Tracer("work")
    with tracer.watching():
        work()
    return [operation.function.__name__ for operation in tracer.tape if not operation.is_view]


def gradient_error(run, reference):
    """The largest relative difference of any one parameter's running gradient. Adam's steps hide its size."""
    found = run.agent.state_dict()
    wanted = {name: x for name, x in reference.agent.state_dict().items() if "optimizer.mean/" in name}
    floor = 1e-3 * max(x.norm() for x in wanted.values())  # a gradient that should be 0 is all rounding
    return max(float((found[name] - x).norm() / x.norm().clamp(min=floor)) for name, x in wanted.items())


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)
