"""Flow maps that are known in closed form."""

import torch

MEAN, DEVIATION = 0.3, 0.5


def width(t, deviation=DEVIATION):
    return ((1 - t) ** 2 + (t * deviation) ** 2) ** 0.5


class Gaussian:
    """The exact flow map from noise to N(0.3, 0.5 ** 2)."""

    def __init__(self, action_dim=1):
        self.action_dim = action_dim

    def __call__(self, obs, x, r, t):
        slope = ((1 + DEVIATION**2) * (r + t) - 2) / (width(r) * (width(r) + width(t)))
        return MEAN + slope * (x - r * MEAN)


class TwoModes:
    """To an even mixture of N(-0.6, 0.2 ** 2) and N(0.6, 0.2 ** 2). A jump is Runge-Kutta on the exact velocity."""

    action_dim = 1

    def velocity(self, x, t):
        variance = width(t, 0.2) ** 2
        centre = 0.6 * torch.tanh(0.6 * t * x / variance)
        return centre + (0.04 * t - (1 - t)) / variance * (x - t * centre)

    def __call__(self, obs, x, r, t, steps=24):
        if r == t:
            return self.velocity(x, t)
        y, h = x, (t - r) / steps
        for s in (r + h * i for i in range(steps)):
            a = self.velocity(y, s)
            b = self.velocity(y + h / 2 * a, s + h / 2)
            c = self.velocity(y + h / 2 * b, s + h / 2)
            y = y + h / 6 * (a + 2 * b + 2 * c + self.velocity(y + h * c, s + h))
        return (y - x) / (t - r)


def states(count):
    return torch.zeros(count, 0, dtype=torch.float64)


def linear_reward(slope):
    return lambda obs, action: slope * action.sum(1)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)
