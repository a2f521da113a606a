"""The base of hotloop's modules: quick to call, and able to read the state that earlier releases saved."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn


class Module(nn.Module):
    """`nn.Module` finds a submodule through a failed attribute look-up, which costs as much as a small tensor
    operation. This keeps each one as a plain attribute too, which assigning or deleting it also clears.

    A key of the state is a path of attributes. So a change to those needs `former_names` or `upgrade_state`.
    """

    former_names: ClassVar[Mapping[str, str]] = {}  # from an earlier key, or its start up to a dot, to today's

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Convert this module's entries of `state`, which begin with `prefix`, if they are in an earlier form.

        It is called after `former_names` are applied, and must leave today's form as it is.
        """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, nn.Module):
            self.__dict__[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._modules or name in self._buffers:
            self.__dict__.pop(name, None)
        super().__delattr__(name)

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

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **kwargs: Any) -> None:
        _upgrade_own(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def current_names(root: nn.Module, saved_names: Iterable[str]) -> dict[str, str]:
    """Today's key for each key of a saved state. Large tensors are only ever renamed, so they can be read in place."""
    names = {name: name for name in saved_names}
    for prefix, module in _our_modules(root):
        if module.former_names:
            names = {saved: _renamed(name, module, prefix) for saved, name in names.items()}
    return names


def upgraded_state(root: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = dict(saved)
    for prefix, module in _our_modules(root):
        _upgrade_own(module, state, prefix)
    return state


def _our_modules(root: nn.Module) -> list[tuple[str, Module]]:
    return [(path and f"{path}.", module) for path, module in root.named_modules() if isinstance(module, Module)]


def _upgrade_own(module: Module, state: dict[str, Tensor], prefix: str) -> None:
    for name in list(state) if module.former_names else ():
        if (new_name := _renamed(name, module, prefix)) != name:
            state[new_name] = state.pop(name)
    module.upgrade_state(state, prefix)


def _renamed(name: str, module: Module, prefix: str) -> str:
    for former, current in module.former_names.items():
        if name == prefix + former or name.startswith(f"{prefix}{former}."):
            return prefix + current + name.removeprefix(prefix + former)
    return name
