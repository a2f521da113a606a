"""A teacher learns from the simulator's whole state, and a student then learns from it with a robot's sensors alone.

The student acts, and the teacher says what it would have done there (Ross et al., 2011; Lee et al., 2020).
"""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box, Dict

import hotloop as hl
from hotloop.agents import PPOAgent
from hotloop.optim import frozen_copy
from hotloop.trees import tree_map


class SensedPendulum(hl.envs.Pendulum):
    """Its sensors give the angle, but not the speed."""

    observation_space = Dict(state=hl.envs.Pendulum.observation_space, sensors=Box(-1, 1, (2,)))

    def observe(self, state):
        everything = super().observe(state)
        return {"state": everything, "sensors": everything[:, :2]}


class StudentAgent(PPOAgent):
    def add_networks(self, spec):
        self.teacher = frozen_copy(self.settings.teacher.controller)

    def loss(self, batch, prediction):
        newest = tree_map(lambda stacks: stacks[batch.indices, -1], self.rows.obs)
        with torch.no_grad():
            label = self.teacher.act(newest, carry=None, first=None, generator=None, explore=False).action
        return (prediction.outputs - label.clamp(-1, 1)).square().sum(1)


@dataclass(frozen=True, kw_only=True)
class Distillation(hl.PPO):
    teacher: hl.Policy

    def build(self, spec, run):
        return StudentAgent(self, spec, run)


if __name__ == "__main__":
    with hl.Trainer(SensedPendulum, hl.PPO(actor_keys=("state",))) as trainer:
        trainer.train(150_000)
        print("Teacher:", trainer.evaluate(episodes=20))
    student = Distillation(teacher=trainer.policy, actor_keys=("sensors",), frame_stack=3, initial_std=0.1)
    with hl.Trainer(SensedPendulum, student) as trainer:
        trainer.train(100_000)
        print("Student:", trainer.evaluate(episodes=20))
