"""Prioritized DQN on CartPole: train, evaluate, save, and use the saved policy."""

import hotloop as hl

with hl.Trainer("CartPole-v1", hl.DQN(), run_dir="runs/cartpole") as trainer:
    trainer.train(50_000)
    print(trainer.evaluate(episodes=20))
    trainer.save("runs/cartpole/checkpoint")

print("Leaning right, it pushes", hl.load_policy("runs/cartpole/checkpoint").act([0, 0, 0.1, 0]))
