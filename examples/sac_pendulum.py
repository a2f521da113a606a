"""Soft actor-critic with its defaults."""

import hotloop as hl

with hl.Trainer("Pendulum-v1", hl.SAC()) as trainer:
    trainer.train(10_000)
    print(trainer.evaluate(episodes=20))
