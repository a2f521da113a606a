"""A stand-in for mjlab 1.6, which does things in its order, and has the habits that an adapter must mind.

A robot's position grows by its action, which is also its reward. It falls at FALLS_AT, and time runs out at step LIMIT.
"""

import random
import sys
from types import SimpleNamespace

import numpy as np
import torch

FALLS_AT, LIMIT = 4, 5


def box(*shape, bound=np.inf):
    return SimpleNamespace(shape=shape, dtype="float32", low=-bound, high=bound)


def config(num_envs=2, **changes):
    usual = {"seed": None, "auto_reset": True, "is_finite_horizon": False}
    return SimpleNamespace(scene=SimpleNamespace(num_envs=num_envs), **usual | changes)


class Observations:
    """The actor sees the last two positions. The critic's terms are not concatenated."""

    def __init__(self, env):
        self.env, self.history = env, torch.zeros(env.num_envs, 2)

    def compute(self, update_history=False, env_ids=None):
        position = self.env.position
        if env_ids is None:
            self.history = torch.stack([self.history[:, 1], position], 1)
        else:
            self.history[env_ids] = position[env_ids, None]
        noise = torch.rand(self.env.num_envs, 3) * torch.tensor([1, 0, 0])
        noise[:, 1], noise[:, 2] = np.random.rand(), random.random()
        return {"actor": self.history, "critic": {"noise": noise, "mass": self.env.mass}}


class OlderObservations(Observations):
    def compute(self, update_history=False):
        self.history[self.env.episode_length_buf == 0] = 0
        return super().compute(update_history)


class Curriculum:
    def __init__(self):
        self.episodes_judged = 0

    def compute(self, env_ids=None):
        self.episodes_judged += len(env_ids)

    def reset(self, env_ids=None):
        return {"Curriculum/episodes": self.episodes_judged}


class ManagerBasedRlEnv:
    __module__ = "mjlab.stand_in"
    is_vector_env, max_episode_length = True, LIMIT

    def __init__(self, cfg, device="cpu", observations=Observations):
        if cfg.seed is not None:
            torch.manual_seed(cfg.seed)
        print("a table of terms")
        self.cfg, self.device, self.num_envs, n = cfg, device, cfg.scene.num_envs, cfg.scene.num_envs
        critic = SimpleNamespace(spaces={"noise": box(3), "mass": box(1)})
        self.single_observation_space = SimpleNamespace(spaces={"actor": box(2), "critic": critic})
        self.single_action_space, self.mass = box(1), torch.rand(n, 1)
        self.position, self.reward, self.episode_length_buf = torch.zeros(n), torch.zeros(n), torch.zeros(n).long()
        self.fell, self.timed_out, self.awaits_reset = torch.zeros(3, n, dtype=torch.bool)
        self.observation_manager, self.curriculum_manager = observations(self), Curriculum()
        self.command = SimpleNamespace(metrics={"updates": torch.zeros(n)})
        self.command_manager = SimpleNamespace(active_terms=["twist"], get_term={"twist": self.command}.get)
        self.extras, self.common_step_counter, self.times_closed = {}, 0, 0

    @property
    def unwrapped(self):
        return self

    def reset(self, *, seed=None, env_ids=None):
        assert seed is None, "mjlab would seed every global generator, and print"
        env_ids = torch.arange(self.num_envs) if env_ids is None else env_ids
        self.extras["log"] = {}
        self.restart(env_ids)
        self.command.metrics["updates"] += 1
        scope = {} if isinstance(self.observation_manager, OlderObservations) else {"env_ids": env_ids}
        return self.observation_manager.compute(True, **scope), self.extras

    def restart(self, rows):
        self.curriculum_manager.compute(env_ids=rows)
        self.extras["log"] |= self.curriculum_manager.reset(rows)
        self.extras["log"]["Episode_Reward/walk"] = self.position[rows].mean()
        self.extras["log"]["Metrics/twist/updates"] = self.command.metrics["updates"][rows].mean().item()
        for buffer in (self.position, self.episode_length_buf, self.awaits_reset, self.command.metrics["updates"]):
            buffer[rows] = 0

    def step(self, action):
        assert not self.awaits_reset.any()
        self.extras["log"] = {"Metrics/speed": action.mean()}
        self.action = action
        self.position += action[:, 0]
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reward[:] = action[:, 0]
        self.fell[:], self.timed_out[:] = self.position >= FALLS_AT, self.episode_length_buf >= LIMIT
        rows = (self.fell | self.timed_out).nonzero()[:, 0]
        if not self.cfg.auto_reset:
            self.awaits_reset[rows] = True
        elif len(rows):
            self.restart(rows)
            self.observation_manager.history[rows] = 0
        self.command.metrics["updates"] += 1
        return self.observation_manager.compute(True), self.reward, self.fell, self.timed_out, self.extras

    def set_mass(self, mass):
        self.mass[:] = mass
        return "set"

    def close(self):
        self.times_closed += 1


def install(monkeypatch, tasks):
    """Make the package importable, with a registry of `tasks`, which maps each id to a function for its config."""
    registry = SimpleNamespace(list_tasks=lambda: sorted(tasks), load_env_cfg=lambda name: tasks[name]())
    envs = SimpleNamespace(ManagerBasedRlEnv=ManagerBasedRlEnv)
    for name, module in {"mjlab": SimpleNamespace(), "mjlab.envs": envs, "mjlab.tasks.registry": registry}.items():
        monkeypatch.setitem(sys.modules, name, module)
