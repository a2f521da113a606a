"""From a recording of random play to a policy that swings the pendulum up in one network pass."""

import gymnasium as gym

import hotloop as hl

random_play = gym.make("Pendulum-v1").action_space
random_play.seed(0)
dataset = hl.record(lambda obs: random_play.sample(), "Pendulum-v1", episodes=50)

with hl.Trainer("Pendulum-v1", hl.FMQ(), dataset=dataset) as trainer:
    one_step = trainer.policy.with_options(search=hl.flow.BestOfN(1))
    for name, learn in (("Offline", trainer.pretrain), ("Online", trainer.train)):
        learn(5_000)
        print(f"{name}, by default: {trainer.evaluate(episodes=20)}")
        print(f"{name}, one step:   {trainer.evaluate(episodes=20, policy=one_step)}")
