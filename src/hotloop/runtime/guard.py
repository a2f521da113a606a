"""The guard refuses, on any device, the operations that a CUDA graph cannot repeat."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotloop.errors import CaptureError
from hotloop.runtime.lines import current_line
from hotloop.trees import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")
aten: Any = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_HOST_READS = {Tensor.numpy, Tensor.tolist, Tensor.cpu, Tensor.__array__}
_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_FACTORIES = {
    getattr(torch, name)
    for name in ("zeros", "ones", "empty", "full", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm")
}

_active: ContextVar["Guard | None"] = ContextVar("guard", default=None)


def guarded() -> bool:
    return _active.get() is not None


def being_compiled() -> bool:
    return (guard := _active.get()) is not None and guard.fuses


def inside_graph() -> bool:
    """Whether the running code is being warmed up or captured, and so must not read a tensor."""
    return guarded() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def opaque(kernel: Callable[P, R]) -> Callable[P, R]:
    """Mark a kernel that works outside torch's dispatcher, so that the guard takes it for one operation."""

    @functools.wraps(kernel)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        guard = _active.get()
        if guard is None:
            return kernel(*args, **kwargs)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return guard.run(kernel, args, kwargs)

    return launch


def opaque_unless_fused(plain: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`opaque`, for a kernel that only saves Python's overhead. The compiler records `plain` instead."""

    def mark(kernel: Callable[P, R]) -> Callable[P, R]:
        launch = opaque(kernel)

        @functools.wraps(kernel)
        def either(*args: P.args, **kwargs: P.kwargs) -> R:
            guard = _active.get()
            return (kernel if guard is None else plain if guard.fuses else launch)(*args, **kwargs)

        return either

    return mark


class Guard(TorchDispatchMode):
    """Watches one call of the function `name`, and notes the devices, generators and parameters it uses."""

    fuses, way_out = False, "capture=False"

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.devices: dict[torch.device, Any] = {}  # with the first operation that read a tensor there
        self.generators: list[torch.Generator] = []
        self.parameters: set[Tensor] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with _FunctionGuard(self), self:
                yield
        finally:
            _active.reset(token)

    def refuse(self, operation: object, reason: str) -> NoReturn:
        raise CaptureError(
            f"{self.name} cannot be captured: {getattr(operation, '__name__', operation)} {reason}. "
            f"Keep the step on the device with fixed shapes, or run it uncaptured ({self.way_out}).{current_line()}"
        )

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every permitted operation and opaque kernel passes through here."""
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self.devices.setdefault(leaf.device, operation)
                if isinstance(leaf, torch.nn.Parameter):
                    self.parameters.add(leaf)
            elif isinstance(leaf, torch.device) and leaf.type != "cpu":
                self.devices.setdefault(torch.empty(0, device=leaf).device, operation)  # "cuda" gets its index
            elif isinstance(leaf, torch.Generator):
                self.generators.append(leaf)
        if len(self.devices) > 1 and (stray := self.devices.get(torch.device("cpu"))):
            self.refuse(stray, "uses a CPU tensor, whose value a graph would freeze")
        return operation(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled() and torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), _COMPOSITE
        ):
            with self:  # inference mode leaves such an operation whole, and its parts may read the host
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        if func.overloadpacket in _INDEXING:
            if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
                self.refuse(func, "selects rows with a boolean mask; torch.where keeps the shape")
        elif torch.Tag.data_dependent_output in func.tags:
            self.refuse(func, "reads a tensor on the host, as .item() and `if tensor:` do")
        elif torch.Tag.dynamic_output_shape in func.tags:
            self.refuse(func, "gives a shape that depends on the data")
        elif func.overloadpacket is aten.lift_fresh:
            self.refuse(func, "makes a tensor from host data, which a graph would freeze")
        return self.run(func, args, kwargs or {})


class _FunctionGuard(TorchFunctionMode):
    """Catches what never reaches the dispatcher."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HOST_READS:
            self.guard.refuse(func, "copies a tensor to the host")
        if func in _HOST_DATA and args and not isinstance(args[0], Tensor):
            self.guard.refuse(func, "makes a tensor from host data, which a graph would freeze")
        if func in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
            self.guard.refuse(func, "has no device=, so it makes its tensor on the CPU")
        return func(*args, **kwargs)
