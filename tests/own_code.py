"""A user's modules, as text, which a fixture writes into the working folder."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"

MY_AGENTS = '''
from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from td3 import TD3 as Usual, TD3Agent, TD3Controller
from torch import nn

import hotloop as hl
from hotloop.agents import PPOAgent

if TYPE_CHECKING:
    from typing_only import Logger, Width

BUILT = []


@dataclass(frozen=True)
class TD3(Usual):
    hidden: tuple[int, ...] = (8,)
    batch_size: int = 4
    capacity: int = 50
    learning_starts: int = 4


class CalmAgent(PPOAgent):
    def shape_reward(self, step):
        return step.reward - self.settings.calm * step.action.square().sum(1)


def encoder(space):
    return nn.Linear(space.shape[0], 4)


@dataclass(frozen=True, kw_only=True)
class PPO(hl.PPO):
    """PPO that keeps calm."""

    calm: float = 0.1
    """The cost of an action: 100% of it."""
    rollout_steps: int = 4
    minibatch_size: int = 8
    epochs: int = 1
    encoder: Any = encoder

    def build(self, spec, run):
        return CalmAgent(self, spec, run)


class Noise(enum.Enum):
    WHITE, PINK = 1, 2


@dataclass
class Odd:
    depth: int
    hidden: list[int] = field(default_factory=lambda: [8])  # the layers' widths
    betas: tuple[float, float] = (0.9, 0.99)
    sizes: Sequence[int] = (1, 2)
    loose: tuple[int] = (1, 2)
    noise: Noise = Noise.WHITE
    mode: Literal["a", "b"] | None = "a"
    folder: Path = Path("here")
    limit: float = float("inf")
    rate: float = None
    many: int = 1e6
    width: Width = 3
    name: str = ""
    no_bias: bool = False
    seed: int = 7
    progress: bool = True
    activation: type[nn.Module] = nn.ReLU
    logger: Logger | None = None
    pair: tuple[int, str] = (1, "a")
    table: dict[str, int] = field(default_factory=lambda: {"a": 1})
    module: nn.Module = field(default_factory=nn.Identity)
    derived: int = field(init=False, default=0)

    def __post_init__(self):
        assert self.depth > 0, "depth must be positive"
        self.derived = 2 * self.depth

    def controller(self, spec):
        return TD3Controller(TD3(hidden=tuple(self.hidden)), spec)

    def build(self, spec, run):
        BUILT.append(self)
        return TD3Agent(TD3(hidden=tuple(self.hidden)), spec, run)


class Plain:
    controller, build = TD3().controller, TD3().build


class Undecorated(PPO):
    calmer: float = 0.5


TUNED = TD3(lr=0.1)
'''

MY_ENVS = '''
import gymnasium as gym
import numpy as np
import torch

import hotloop as hl

MADE = []


class Reach(gym.Env):
    """Each step pays `pay`, whatever the action, so a return shows which arguments and wrappers were in force."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0, length=4, extra=None, render_mode=None):
        if length < 1:
            raise ValueError("an episode needs a step")
        self.pay, self.length, self.render_mode, self.steps = pay, length, render_mode, 0
        MADE.append(extra)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps / 9]), float(self.pay), False, self.steps >= self.length, {"count": self.steps}

    def render(self):
        return np.full((16, 16, 3), 10 * self.steps + int(self.pay), np.uint8)


class Pendulum(Reach):
    """It has the name of one of Gymnasium's ids."""


def make(pay):
    return Reach(pay)


class Bonus(gym.RewardWrapper):
    def __init__(self, env, size=10):
        super().__init__(env)
        self.size = float(size)

    def reward(self, reward):
        return reward + self.size


def forgetful(env):
    Bonus(env)


class Puck(hl.envs.DeviceTask):
    observation_space, action_space, time_limit = Reach.observation_space, Reach.action_space, 4

    def __init__(self, num_envs, *, pay=1.0, device="auto"):
        super().__init__(num_envs, device=device)
        self.pay = pay

    def start(self, noise):
        return noise

    def advance(self, state, action):
        return state, torch.full_like(state[:, 0], self.pay), state[:, 0] > 9


gym.register("Reach-v0", Reach, max_episode_steps=8)
'''

MODULES = {"my_agents": MY_AGENTS, "my_envs": MY_ENVS, "td3": (EXAMPLES / "td3.py").read_text("utf-8")}
