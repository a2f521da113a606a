"""PPO plays Doom from the screen. It needs the doom extra: pip install ".[doom]"."""

import hotloop as hl

with hl.Trainer("VizdoomBasic-v1", hl.PPO(), run_dir="runs/doom") as trainer:
    trainer.train(100_000)
    print(trainer.evaluate(episodes=20))
    trainer.policy.save("runs/doom/policy")
