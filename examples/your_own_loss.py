"""DQN with only its loss changed: log-cosh, which is squared for small errors and linear for large ones."""

import math

from torch.nn import functional

import hotloop as hl
from hotloop.agents import DQNAgent


class LogCoshAgent(DQNAgent):
    def loss(self, predicted, target):
        error = predicted - target
        return error + functional.softplus(-2 * error) - math.log(2)


class LogCoshDQN(hl.DQN):
    def build(self, spec, run):
        return LogCoshAgent(self, spec, run)


with hl.Trainer("CartPole-v1", LogCoshDQN(learning_starts=500)) as trainer:
    trainer.train(50_000)
    print(trainer.evaluate(episodes=20))
