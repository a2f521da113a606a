"""PPO with an auxiliary loss: the actor's features must also predict the reward (Jaderberg et al., 2017)."""

from torch import nn

import hotloop as hl
from hotloop.agents import PPOAgent
from hotloop.losses import td_loss

FEATURES, WEIGHT = 64, 0.01


class RewardPredictingAgent(PPOAgent):
    def add_networks(self, spec):
        self.reward_head = nn.Linear(FEATURES, 1)

    def loss(self, batch, prediction):
        predicted_reward = self.reward_head(prediction.features).squeeze(1)
        return super().loss(batch, prediction) + WEIGHT * td_loss(predicted_reward, batch.reward)


class RewardPredictingPPO(hl.PPO):
    def build(self, spec, run):
        return RewardPredictingAgent(self, spec, run)


def encoder(space):
    return nn.Sequential(nn.Linear(space.shape[0], FEATURES), nn.Tanh())


if __name__ == "__main__":
    with hl.Trainer("hotloop/Pendulum-v1", RewardPredictingPPO(encoder=encoder)) as trainer:
        trainer.train(100_000)
        print(trainer.evaluate(episodes=20))
