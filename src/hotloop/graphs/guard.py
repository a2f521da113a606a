"""The guard refuses, on any device, the operations that a CUDA graph cannot repeat."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotloop.errors import CaptureError
from hotloop.graphs import rules
from hotloop.graphs.lines import current_line
from hotloop.graphs.private import aten, is_torch_operation
from hotloop.trees import tree_leaves

P = ParamSpec("P")
R = TypeVar("R")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_active: ContextVar["Guard | None"] = ContextVar("guard", default=None)


def active_guard() -> "Guard | None":
    return _active.get()


def guarded() -> bool:
    return _active.get() is not None


def being_compiled() -> bool:
    return (guard := _active.get()) is not None and guard.fuses


def inside_graph() -> bool:
    """Whether the running code is being warmed up or captured, and so must not read a tensor."""
    return guarded() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def runs_plainly() -> bool:
    """Whether nothing but a guard traces, transforms or casts operations. Anything else would miss an opaque kernel."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > guarded()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
    )


def opaque(kernel: Callable[P, R]) -> Callable[P, R]:
    """Mark a kernel that works outside torch's dispatcher, so that the guard takes it for one operation.

    The guard sees only its arguments, so those must hold every tensor and generator that it uses.
    """

    @functools.wraps(kernel)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        guard = _active.get()
        if guard is None:
            return kernel(*args, **kwargs)
        if any(map(callable, tree_leaves((args, kwargs)))):
            guard.refuse(kernel, "is a kernel that takes a function, whose work no check could see")
        guard.ran_kernel = True
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return guard.run(kernel, args, kwargs)

    return launch


class Guard(TorchDispatchMode):
    """Watches one call of the function `name`, and notes the devices, generators and parameters it uses.

    With `detect_waits`, CUDA's own check also finds the operations that wait for a card but that no rule names.
    """

    fuses, way_out = False, "capture=False"

    def __init__(self, name: str, *, detect_waits: bool = False) -> None:
        super().__init__()
        self.name, self.detect_waits = name, detect_waits
        self.devices: dict[torch.device, Any] = {}  # with the first operation that read a tensor there
        self.generators: dict[int, torch.Generator] = {}  # by `generator_id`
        self.parameters: set[Tensor] = set()
        self.ran_kernel = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            # A card's backward pass would run in another thread, whose opaque kernels would not find this guard.
            with torch.autograd.set_multithreading_enabled(False), _FunctionGuard(self), self:
                yield
        finally:
            _active.reset(token)

    def refuse(self, operation: object, reason: str) -> NoReturn:
        raise CaptureError(
            f"{self.name} cannot be captured: {getattr(operation, '__name__', operation)} {reason}. "
            f"Keep the step on the device with fixed shapes, or run it uncaptured ({self.way_out}).{current_line()}"
        )

    def refuse_new_generator(self) -> NoReturn:
        raise CaptureError(
            f"{self.name} cannot be captured: it draws from a generator that its earlier calls did not use. "
            f"Make the generator once, outside the function, or run it uncaptured ({self.way_out})."
        )

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every permitted operation and opaque kernel passes through here."""
        self._note(operation, tree_leaves((args, kwargs)))
        if (
            self.detect_waits
            and is_torch_operation(operation)
            and any(device.type == "cuda" for device in self.devices)
        ):
            return self._run_without_waiting(operation, args, kwargs)
        return operation(*args, **kwargs)

    def include(self, inner: "Guard") -> None:
        """Take over what another guard has noted of a part of this call."""
        self.devices = inner.devices | self.devices
        self.generators |= inner.generators

    def _note(self, operation: Any, arguments: Iterable[Any]) -> None:
        for leaf in arguments:
            if isinstance(leaf, Tensor):
                if rules.reads(operation, leaf):
                    self.devices.setdefault(leaf.device, operation)
                if isinstance(leaf, torch.nn.Parameter):
                    self.parameters.add(leaf)
            elif isinstance(leaf, torch.device) and leaf.type != "cpu":
                self.devices.setdefault(torch.empty(0, device=leaf).device, operation)  # "cuda" gets its index
            elif isinstance(leaf, torch.Generator):
                self.generators[generator_id(leaf)] = leaf
        if len(self.devices) > 1:
            if stray := self.devices.get(torch.device("cpu")):
                self.refuse(stray, "uses a CPU tensor, whose value a graph would freeze")
            self.refuse(operation, f"works on {' and '.join(map(str, self.devices))}, but a graph has one device")

    def _run_without_waiting(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The check is the whole process's, so it is on only for as long as the operation takes."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls the check a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            if "synchronizing CUDA operation" in str(error):
                self.refuse(operation, "waits for the device")
            raise
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), _COMPOSITE
        ):
            with self:  # inference mode leaves such an operation whole, and its parts may read the host
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if reason := rules.broken_by_operation(func, args, kwargs):
            self.refuse(func, reason)
        if func is aten._efficientzerotensor.default:
            func = aten.zeros.default  # the second derivative of abs has zeros without memory, which no tape can hold
        return self.run(func, args, kwargs)


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher may hand over the same generator in a new Python object."""
    return generator._cdata  # type: ignore[attr-defined]


class _FunctionGuard(TorchFunctionMode):
    """Catches what never reaches the dispatcher, or reaches it under another name."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if reason := rules.broken_by_function(func, args, kwargs):
            self.guard.refuse(func, reason)
        return func(*args, **kwargs)
