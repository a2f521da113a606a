"""Loops that drive a learner, and a small case of each kind of off-policy agent."""

from functools import partial

import gymnasium as gym
from gymnasium.spaces import Box, Dict
from toys import NESTED, Anything, random_play, small_dqn, small_fmq, small_mpc, small_sac

import hotloop as hl
from hotloop.system.seeds import derive_seed


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=13)


def nearness(achieved, desired):
    return -abs(achieved - desired).sum(-1)


class Goals(Anything):
    def __init__(self):
        super().__init__(Dict(achieved_goal=Box(-1, 1, (2,)), desired_goal=Box(-1, 1, (2,))), Box(-1, 1, (1,)))

    def step(self, action):
        desired = self.obs["desired_goal"]
        obs, _, *rest = super().step(action)
        return obs, nearness(obs["achieved_goal"], desired), *rest


CASES = {
    "dqn": (partial(Anything, masked=True, pay=lambda obs, action: action), small_dqn(frame_stack=3)),
    "dqn-images": (partial(Anything, NESTED, pay=lambda obs, action: action), small_dqn(batch_size=2)),
    "sac": (pendulum, small_sac(frame_stack=2, updates_per_step=0.5)),
    "flash": (pendulum, small_sac(recipe="flash", updates_per_step=0.5)),
    "hindsight": (Goals, small_sac(hindsight=hl.Hindsight(reward=nearness), updates_per_step=0.5)),
    "fmq": (pendulum, small_fmq(chunk=4, execute=3, history=2, updates_per_step=0.5)),
    "mpc": (pendulum, small_mpc()),
}


def learner(env, algorithm, **options):
    defaults = {"device": "cpu", "progress": False, "masked": getattr(env, "masked", False)}
    return hl.Learner(env.observation_space, env.action_space, algorithm, **defaults | options)


class Loop:
    """It resets its environment as a trainer does, and can hand its running episode from one learner to the next."""

    def __init__(self, env):
        self.env, self.actions = env, []
        self.obs, self.info = env.reset(seed=derive_seed(0, "env", 0))

    def run(self, learner, steps, waits=True):
        for _ in range(steps):
            self.actions.append(action := learner.act(self.obs, self.info.get("action_mask")))
            next_obs, reward, terminated, truncated, info = self.env.step(action)
            learner.add(self.obs, action, reward, next_obs, terminated, truncated, next_legal=info.get("action_mask"))
            self.obs, self.info = self.env.reset() if terminated or truncated else (next_obs, info)
            if waits:
                learner.wait()
        return learner


def started(name, **options):
    """A loop, and a learner that has pretrained if its algorithm is one for that."""
    make, algorithm = CASES[name]
    loop, dataset = Loop(make()), random_play() if name == "fmq" else None
    run = learner(loop.env, algorithm, dataset=dataset, **{"total_steps": 60} | options)
    if dataset:
        run.pretrain(6)
    return loop, run
