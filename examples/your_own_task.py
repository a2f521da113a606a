"""A task of your own, on the device: steer a drifting puck to its goal."""

import gymnasium as gym
import torch

import hotloop as hl


class Puck(hl.envs.DeviceTask):
    observation_space = gym.spaces.Box(-torch.inf, torch.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (2,))
    start_noise, time_limit = 4, 100

    def start(self, noise):
        position, goal = (2 * noise - 1).chunk(2, dim=1)
        return {"position": position, "velocity": torch.zeros_like(position), "goal": goal}

    def advance(self, state, action):
        velocity = 0.9 * state["velocity"] + 0.02 * action
        position = state["position"] + velocity
        distance = (state["goal"] - position).norm(dim=1)
        return state | {"position": position, "velocity": velocity}, -distance, distance < 0.1

    def observe(self, state):
        return torch.cat([state["goal"] - state["position"], state["velocity"]], dim=1)


trainer = hl.Trainer(Puck, hl.PPO(rollout_steps=16, minibatch_size=1024, epochs=4), num_envs=256)
trainer.train(300_000)
print(trainer.evaluate(episodes=20))
