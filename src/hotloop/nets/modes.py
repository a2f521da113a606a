"""Learning runs in `train()` mode and acting in `eval()` mode, so that dropout and BatchNorm work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class TrainingMode:
    """Within this, an agent that is otherwise in `eval()` mode is in `train()` mode.

    A part whose weights are all frozen, such as a target network or a pretrained backbone, stays in `eval()` mode.
    Calling `train()` takes as long as a small update, so it is called once, and what it changed is noted.
    """

    def __init__(self, agent: nn.Module) -> None:
        modules = list(agent.modules())
        agent.train()
        for module in modules:
            if _is_frozen(module):
                module.eval()
        self._learning = [(vars(module), _flags(module)) for module in modules]
        agent.eval()
        self._acting = [(vars(module), _flags(module)) for module in modules]

    def __enter__(self) -> None:
        for attributes, flags in self._learning:
            attributes.update(flags)

    def __exit__(self, *exception: object) -> None:
        for attributes, flags in self._acting:
            attributes.update(flags)


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """A context manager that puts a network in `eval()` mode, and afterwards back as it was.

    Use it for a pass inside an update that should have no dropout, and should leave BatchNorm's statistics alone.

    Args:
        network: The module to switch, with all its submodules.
    """
    learning = [vars(module) for module in network.modules() if module.training]
    for attributes in learning:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in learning:
            attributes["training"] = True


def _is_frozen(module: nn.Module) -> bool:
    learns = [parameter.requires_grad for parameter in module.parameters()]
    return bool(learns) and not any(learns)


def _flags(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, nn.RNNBase):  # see `Module.train`
        return {"training": module.training, "dropout": module.dropout}
    return {"training": module.training}
