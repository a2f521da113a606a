"""PPO with a bonus for novelty, by random network distillation (Burda et al., 2019).

A predictor learns to copy a fixed random network. Its error is large where the agent has seldom been.
"""

import hotloop as hl
from hotloop.agents import PPOAgent
from hotloop.nets import MLP

BONUS = 10.0


class CuriousAgent(PPOAgent):
    def add_networks(self, spec):
        (size,) = spec.observation_space.shape
        self.fixed = MLP(size, (64,), 16, output_gain=1.0).requires_grad_(False)
        self.predictor = MLP(size, (64,), 16, output_gain=1.0)

    def novelty(self, standardized_obs):
        return (self.predictor(standardized_obs) - self.fixed(standardized_obs)).square().mean(1)

    def shape_reward(self, step):
        return step.reward + BONUS * self.novelty(self.controller.normalizer(step.next_obs))

    def loss(self, batch, prediction):
        return super().loss(batch, prediction) + self.novelty(batch.obs)


class CuriousPPO(hl.PPO):
    def build(self, spec, run):
        return CuriousAgent(self, spec, run)


if __name__ == "__main__":
    with hl.Trainer("hotloop/MountainCar-v0", CuriousPPO()) as trainer:
        trainer.train(200_000)
        print(trainer.evaluate(episodes=20))
