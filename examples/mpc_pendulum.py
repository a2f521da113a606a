"""MPC from scratch: learn how Pendulum moves in 15 episodes, and swing it up by planning."""

import gymnasium as gym

import hotloop as hl


def evaluate_together(trainer, episodes):
    """With an environment for each episode, one search serves them all."""
    return trainer.evaluate(episodes, env=gym.make_vec("Pendulum-v1", episodes, vectorization_mode="sync"))


with hl.Trainer("Pendulum-v1", hl.MPC(), run_dir="runs/mpc-pendulum") as trainer:
    trainer.train(3_000)
    print(evaluate_together(trainer, episodes=20))
