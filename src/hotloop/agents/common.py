"""Two small rules that the built-in agents have in common."""

import gymnasium as gym

from hotloop.contract import Clock
from hotloop.optim import Optimizer, linear
from hotloop.spaces.structure import is_image


def default_frame_stack(space: gym.Space) -> int:
    """4 for an observation that is one greyscale image, as on Atari, and otherwise 1."""
    return 4 if is_image(space) and (space.shape or ())[0] == 1 else 1


def anneal_lr(optimizer: Optimizer, clock: Clock, decays: bool) -> None:
    """Set the learning rate to its first value, or to where a linear decay from that to 0 has got to."""
    lr = optimizer.first_lr
    optimizer.lr.fill_(linear(lr, 0, clock.total, clock.previous) if decays else lr)
