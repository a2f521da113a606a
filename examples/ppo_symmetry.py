"""PPO that also learns from each step's mirror image, as a robot's left and right allow (Mittal et al., 2024)."""

import torch

import hotloop as hl
from hotloop.agents import PPOAgent
from hotloop.trees import tree_map


def mirror_observation(obs):
    cos, sin, speed = obs.unbind(1)
    return torch.stack([cos, -sin, -speed], 1)


def mirror_action(action):
    return -action


class SymmetricAgent(PPOAgent):
    def draw(self):
        batch = super().draw()
        # The batch's observations are standardised, and a mirror image of those would be one of another state.
        obs = self.controller.inputs(mirror_observation(self.rows.obs[batch.indices]))
        mirrored = batch._replace(obs=obs, action=mirror_action(batch.action))  # the advantage and the return stay
        both = tree_map(lambda *halves: torch.cat(halves), batch, mirrored)
        return both._replace(weight=both.weight / 2)


class SymmetricPPO(hl.PPO):
    def build(self, spec, run):
        return SymmetricAgent(self, spec, run)


if __name__ == "__main__":
    with hl.Trainer("hotloop/Pendulum-v1", SymmetricPPO()) as trainer:
        trainer.train(100_000)
        print(trainer.evaluate(episodes=20))
