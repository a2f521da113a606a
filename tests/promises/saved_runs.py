"""The runs whose files every later version must open."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.nets import MLP
from hotloop.replay import ChunkReplay
from hotloop.runtime import Rng, derive_seed

CARTPOLE, PENDULUM = "hotloop/CartPole-v1", "hotloop/Pendulum-v1"


class Dial(hl.envs.DeviceTask):
    """A number drifts with the action, and is seen as a picture, as itself and as its sign."""

    observation_space = Dict(camera=Box(0, 255, (2, 6, 6), np.uint8), angle=Box(-9, 9, (1,)), side=Discrete(2))
    action_space, time_limit = Discrete(3), 5

    def start(self, noise):
        return 2 * noise - 1

    def advance(self, state, action):
        state = state + 0.4 * (action[:, None] - 1)
        return state, state[:, 0].cos(), state[:, 0].abs() > 1.5

    def observe(self, state):
        waves = (state + torch.arange(72, device=self.device)).sin().view(-1, 2, 6, 6)
        return {"camera": (127 + 127 * waves).to(torch.uint8), "angle": state, "side": (state[:, 0] > 0).long()}


class Walk(hl.envs.DeviceTask):
    """A step to the left or the right, towards a goal."""

    observation_space = Dict(achieved_goal=Box(-9, 9, (1,)), desired_goal=Box(-9, 9, (1,)))
    action_space, time_limit, start_noise = Discrete(2), 5, 2

    def start(self, noise):
        return (4 * noise).floor()

    def advance(self, state, action):
        place, goal = state[:, :1] + 2 * action[:, None] - 1, state[:, 1:]
        reward = self.compute_reward(place, goal, {})
        return torch.cat([place, goal], 1), reward, reward == 0

    def observe(self, state):
        return {"achieved_goal": state[:, :1], "desired_goal": state[:, 1:]}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal)[:, 0].float()


class SmallConvNet(nn.Module):
    """Its kernel is channels-last in memory, as the built-in ConvNet's are, which would make a file of megabytes."""

    def __init__(self, space):
        super().__init__()
        self.conv = nn.Conv2d(space["camera"].shape[0], 4, 2, stride=2).to(memory_format=torch.channels_last)

    def forward(self, obs):
        return torch.cat([self.conv(obs["camera"]).tanh().flatten(1), obs["angle"].flatten(1)], 1)


@dataclass(frozen=True)
class Greedy:
    """A user's own agent: it learns the reward, with every public replay and two optimisers."""

    def controller(self, spec):
        return GreedyController()

    def build(self, spec, run):
        return GreedyAgent(spec, run)


class GreedyController(Controller):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = MLP(3, (4,), 1), MLP(4, (16,), 1)

    def act(self, obs, carry, first, generator, explore, legal=None):
        return Decision(self.actor(obs).tanh())

    def value(self, obs, carry, first, legal=None):
        return self.critic(torch.cat([obs, self.actor(obs).tanh()], 1))[:, 0]


class GreedyAgent(Agent):
    def __init__(self, spec, run):
        super().__init__()
        self.controller, self.rng = GreedyController(), Rng(derive_seed(run.seed, "noise"), run.device)
        self.gain = nn.Parameter(torch.ones(()))
        self.critic_optimizer = hl.Adam(reversed([*self.controller.critic.parameters()]), 0.01)
        self.actor_optimizer = hl.Adam([self.gain, *self.controller.actor.parameters()], 0.01)
        spaces, options = (spec.observation_space, spec.action_space), {"device": run.device, "seed": 1}
        self.steps = hl.TransitionReplay(30, *spaces, num_envs=run.num_envs, n_step=2, prioritized=False, **options)
        self.states = hl.PrioritizedReplay(30, {"obs": torch.zeros(3)}, **options)
        self.chunks = ChunkReplay(30, spec, run)

    def observe(self, step):
        self.steps.store(step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated, step.valid)
        self.states.add({"obs": step.obs})
        self.chunks.store(step)

    def interrupt(self):
        self.steps.interrupt()

    def due(self, clock):
        return [self.update] * (clock.steps > 10)

    def update(self):
        batches, states = (self.steps.draw(8), self.chunks.draw(8)), self.states.sample(8)
        errors = [self.controller.critic(torch.cat([x.obs, x.action], 1))[:, 0] - x.reward for x in batches]
        self.critic_optimizer.minimize(torch.cat(errors).square().mean())
        value = self.gain * self.controller.value(states.data["obs"], None, None)
        self.actor_optimizer.minimize(-(states.weights * value).mean())
        self.states.update_priorities(states, value)
        return {"value": value.mean().detach()}


class SavedRun(NamedTuple):
    env: object
    algorithm: object
    has_dataset: bool = False
    holds_code: bool = False  # so the environment and the algorithm are passed again
    num_envs: int = 2
    steps: int = 42
    options: Mapping[str, Any] = {}  # more keywords for the trainer
    is_validated: bool = False


REPLAY = {"hidden": (4,), "batch_size": 16, "learning_starts": 20, "capacity": 30}
DQN = REPLAY | {"target_interval": 5, "n_step": 3}
PPO = {"hidden": (4,), "rollout_steps": 8, "minibatch_size": 16, "epochs": 2, "sequence_length": 4}
MPC = {"horizon": 2, "population": 4, "elites": 2, "iterations": 1, "ensemble": 2, "updates_per_step": 0.25}
RUNS = {
    "dqn": SavedRun(CARTPOLE, hl.DQN(**DQN, frame_stack=2)),
    "ppo": SavedRun(PENDULUM, hl.PPO(**PPO, recurrent=True, memory_size=4)),
    "fmq": SavedRun(PENDULUM, hl.FMQ(**REPLAY, candidates=4, chunk=2), has_dataset=True),
    "mpc": SavedRun(PENDULUM, hl.MPC(**REPLAY | MPC | {"batch_size": 8})),
    "dqn-images": SavedRun(Dial, hl.DQN(**DQN, prioritized=False, encoder=SmallConvNet), holds_code=True),
    "ppo-images": SavedRun(Dial, hl.PPO(**PPO, encoder=SmallConvNet), holds_code=True),
    "ppo-dict": SavedRun(
        Dial,
        hl.PPO(**PPO, recurrent=True, memory_size=4, actor_keys=("side",), critic_keys=("angle",)),
        holds_code=True,
    ),
    # With many environments, and with none of the settings given that now follow their number.
    "fmq-defaults": SavedRun(PENDULUM, hl.FMQ(hidden=(4,), capacity=300, candidates=2), num_envs=128, steps=1024),
    "own-agent": SavedRun(PENDULUM, Greedy(), holds_code=True),
    # Format 1 has none of these.
    "sac": SavedRun(PENDULUM, hl.SAC(**REPLAY, n_step=2, prioritized=True), has_dataset=True),
    "sac-flash": SavedRun(PENDULUM, hl.SAC.flash(**REPLAY | {"hidden": (8,)})),
    "fmq-imitation": SavedRun(PENDULUM, hl.FMQ.imitation(**REPLAY, critics=2, chunk=4), has_dataset=True),
    "dqn-hindsight": SavedRun(Walk, hl.DQN(**DQN, hindsight=True), holds_code=True),
    # It takes no steps. Its checkpoint holds the validation episodes, and the best policy's weights.
    "bc": SavedRun(
        None, hl.BC(hidden=(4,), batch_size=16), has_dataset=True, num_envs=None, steps=0, is_validated=True
    ),
    "ppo-rsl-rl": SavedRun(PENDULUM, hl.PPO.rsl_rl(hidden=(4,), critic_hidden=(4,), rollout_steps=8, epochs=2)),
    # Its episodes are short, so that it is saved in the middle of a trial, after some verdicts.
    "fmq-trials": SavedRun(
        "Pendulum-v1",
        hl.FMQ(**REPLAY, candidates=4, trials=True),
        has_dataset=True,
        steps=280,
        options={"env_kwargs": {"max_episode_steps": 5}, "wrappers": ["ClipReward(min_reward=-9, max_reward=0)"]},
    ),
}

LEARNER = hl.FMQ(**REPLAY, candidates=4, chunk=3, history=2)
POLICY_OPTIONS = {"search": hl.flow.Softmax(4), "execute": 2, "deterministic": False, "seed": 5}

_COMMAND = f"ppo {CARTPOLE} --steps 32 --num-envs 2 --rollout-steps 8 --minibatch-size 16 --hidden 4 --log-every 16"
_COMMAND += " --episodes 2 --device cpu --no-tensorboard --no-progress"
COMMANDS = {
    "run": f"train {_COMMAND} --eval-every 16 --eval-episodes 1 --run-dir run",
    "sweep": f"sweep {_COMMAND} --vary lr 0.1 0.01 --seeds 3 --jobs 1 --run-dir sweep",
}


def observation(policy):
    """The same on every version of Gymnasium, which its own sampler need not be."""

    def value(space):
        if isinstance(space, Dict):
            return {key: value(part) for key, part in space.items()}
        waves = np.sin(1 + np.arange(math.prod(space.shape))).reshape(space.shape)
        return (
            1
            if isinstance(space, Discrete)
            else (127 + 127 * waves).astype(np.uint8)
            if space.dtype == np.uint8
            else waves
        )

    return value(policy.observation_space)


def weights_after_one_more_update(trainer):
    """Scrambled moments, a replay read wrongly or a lost generator would each change these."""
    updates = trainer.updates
    while trainer.updates == updates:
        trainer.train(trainer.env.num_envs) if trainer.env else trainer.pretrain(1)
    return weights_of(trainer.agent)


def weights_of(agent):
    return {name: weight.detach().clone().contiguous() for name, weight in agent.named_parameters()}


def drive(learner, steps):
    """Go on with a made-up loop, whose episodes have seven steps. Gives the actions."""
    actions = []
    for step in range(learner.steps, learner.steps + steps):
        obs, next_obs = np.sin([[1, 2, 3]] * np.array([[step], [step + 1]]), dtype=np.float32)
        actions.append(learner.act(obs).item())
        learner.add(obs, actions[-1:], -abs(actions[-1] - obs[0]), next_obs, False, step % 7 == 6)
    return actions


def three_actions(policy):
    return [policy.act(observation(policy)).item() for _ in range(3)]
