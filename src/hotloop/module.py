"""A torch module whose submodules are quick to reach."""

from typing import Any, Self

from torch import nn


class Module(nn.Module):
    """`nn.Module` finds a submodule through a failed attribute look-up, which costs as much as a small tensor
    operation. This keeps each one as a plain attribute too, which assigning or deleting it also clears.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, nn.Module):
            self.__dict__[name] = value
        return value

    def train(self, mode: bool = True) -> Self:
        """cuDNN has no backward pass for a recurrent layer in eval mode. So such a layer stays in training mode,
        and only its dropout is switched off.
        """
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):
                dropout = vars(layer).setdefault("dropout_in_training", layer.dropout)
                layer.training, layer.dropout = True, dropout if mode else 0.0
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._modules or name in self._buffers:
            self.__dict__.pop(name, None)
        super().__delattr__(name)
