"""Hindsight on a task whose reward random play never finds: flip bits, one at a time, until they match a goal."""

import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary

import hotloop as hl

BITS = 15


class BitFlipping(hl.envs.DeviceTask):
    observation_space = Dict(achieved_goal=MultiBinary(BITS), desired_goal=MultiBinary(BITS))
    action_space, start_noise, time_limit = Discrete(BITS), 2 * BITS, BITS

    def start(self, noise):
        bits, goal = noise.round().chunk(2, 1)
        return {"achieved_goal": bits, "desired_goal": goal}

    def advance(self, state, action):
        flipped = torch.arange(BITS, device=self.device) == action[:, None]
        bits, goal = torch.where(flipped, 1 - state["achieved_goal"], state["achieved_goal"]), state["desired_goal"]
        reward, reached = self.compute_reward(bits, goal, {}), self.compute_terminated(bits, goal, {})
        return {"achieved_goal": bits, "desired_goal": goal}, reward, reached

    # Hindsight calls these two with tensors, inside the update's graph.
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info).float() - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(1)


if __name__ == "__main__":
    with hl.Trainer(BitFlipping, hl.DQN(hindsight=True), num_envs=8) as trainer:
        trainer.train(100_000)
        print(trainer.evaluate(episodes=20))
