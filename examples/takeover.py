"""A robot's own control loop, which learns in the background, and in which a person takes over when it strays."""

import time

import numpy as np
from gymnasium.spaces import Box

import hotloop as hl

STEPS, STEPS_PER_EPISODE, SECONDS_PER_STEP = 3_000, 30, 0.01
rng = np.random.default_rng(0)


class Arm:
    """Stands for the hardware. It should bring its hand to the origin, against a drift."""

    def home(self):
        self.hand = rng.uniform(-0.6, 0.6, 2)
        return self.hand

    def move(self, velocity):
        time.sleep(SECONDS_PER_STEP)
        self.hand = self.hand + 0.1 * velocity + 0.04
        return self.hand


class Person:
    """Grabs the joystick when the hand nears the edge of the table, and lets go when it is well inside again."""

    is_driving = False

    def joystick(self, hand):
        self.is_driving = abs(hand).max() > (0.5 if self.is_driving else 0.8)
        return np.clip(-3 * hand, -1, 1) if self.is_driving else None


arm, person, algorithm = Arm(), Person(), hl.SAC(hidden=(64, 64), gamma=0.9, learning_starts=300)
with hl.Learner(Box(-2, 2, (2,)), Box(-1, 1, (2,)), algorithm, total_steps=STEPS, background=True) as learner:
    returns, takeovers = [], []
    for episode in range(1, STEPS // STEPS_PER_EPISODE + 1):
        obs, episode_return = arm.home(), 0.0
        for step in range(1, STEPS_PER_EPISODE + 1):
            action = person.joystick(obs)
            if action is None:
                action = learner.act(obs)
            next_obs = arm.move(action)
            reward = -np.linalg.norm(next_obs)
            learner.add(obs, action, reward, next_obs, terminated=False, truncated=step == STEPS_PER_EPISODE)
            obs, episode_return = next_obs, episode_return + reward
            takeovers.append(person.is_driving)
        returns.append(episode_return)
        if episode % 10 == 0 or learner.steps == STEPS:
            print(f"step {learner.steps:>5}: return {np.mean(returns):.1f}, the person drove {np.mean(takeovers):.0%}")
            returns, takeovers = [], []
