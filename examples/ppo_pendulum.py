"""PPO on continuous control. Actions come back in the environment's own range, here -2 to 2."""

import hotloop as hl

with hl.Trainer("Pendulum-v1", hl.PPO()) as trainer:
    trainer.train(100_000)
    print(trainer.evaluate(episodes=20))
    print("Torque just off upright:", trainer.policy.act([0.99, 0.14, 0.0]))
