"""CartPole in seconds: the task itself is tensors, so on CUDA many steps are one graph launch."""

import hotloop as hl

ENV, NUM_ENVS = "hotloop/CartPole-v1", 64
SETTINGS = hl.PPO(rollout_steps=32, minibatch_size=512, epochs=4, lr=1e-2, gamma=0.98, gae_lambda=0.9)

if __name__ == "__main__":
    trainer = hl.Trainer(ENV, SETTINGS, num_envs=NUM_ENVS)
    trainer.train(100_000)
    print(trainer.evaluate(episodes=20, env="CartPole-v1"))
