"""Small rules that the built-in agents have in common."""

import gymnasium as gym

from hotloop.contract import Clock
from hotloop.errors import SettingError
from hotloop.optim import Optimizer, linear
from hotloop.spaces.structure import is_image


def default_frame_stack(space: gym.Space) -> int:
    """4 for an observation that is one greyscale image, as on Atari, and otherwise 1."""
    return 4 if is_image(space) and (space.shape or ())[0] == 1 else 1


def checked_optimizer(optimizer: object) -> Optimizer:
    """What a subclass's `make_optimizer` returned. One of torch's would fail later, far from its cause."""
    if not isinstance(optimizer, Optimizer):
        raise SettingError(
            f"make_optimizer must give one of hotloop's optimisers, not {type(optimizer).__module__}."
            f"{type(optimizer).__name__}. Return hl.Adam, or write your rule in a subclass of hl.optim.Optimizer."
        )
    return optimizer


def anneal_lr(optimizer: Optimizer, clock: Clock, decays: bool) -> None:
    """Set the learning rate to its first value, or to where a linear decay from that to 0 has got to."""
    lr = optimizer.first_lr
    optimizer.lr.fill_(linear(lr, 0, clock.total, clock.previous) if decays else lr)
