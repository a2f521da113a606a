"""Inductor's code generation for CUDA, on fake tensors and for an H100 that is only named. Nothing is run."""

import copy
import ctypes
import os
import re
import runpy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import torch
from torch import Tensor, fx
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode

from hotloop.errors import CompileError

_CUDA = torch.device("cuda", 0)
_H100 = DeviceProperties(
    "cuda", index=0, multi_processor_count=132, cc=90, major=9, regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, warp_size=32,
)  # fmt: skip
# Nothing may be cached or go to a worker, and whether to pad a product is decided by timing it.
_OPTIONS = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "compile_threads": 1, "shape_padding": False}


class Generated(NamedTuple):
    source: str
    triton_launches: int
    library_calls: int  # cuBLAS, cuDNN, and the operations that Inductor leaves to torch


def generate_for_cuda(
    graph: fx.GraphModule, inputs: list[Tensor], options: dict[str, Any], *, build: bool = False
) -> Generated:
    """What `compile_fx` would generate if the tensors were on the card. `build` also compiles the kernels to cubins.

    Torch is patched for the length of the call, so no other thread may compile meanwhile.
    """
    try:
        with _named_card():
            source = _generate(_moved(graph), _fakes(inputs), options)
            if build:
                _build(source)
    except Exception as error:  # the compiler has error types without number
        raise CompileError(f"The graph cannot be compiled for CUDA. The cause: {error}") from error
    if on_cpu := re.findall(r"^(\w+) = async_compile\.cpp", source, re.M):
        raise CompileError(f"Compiled for CUDA, the graph still has kernels on the CPU: {', '.join(on_cpu)}.")
    launches = re.findall(r"^ +triton_\w+\.run\(", source, re.M)
    calls = re.findall(r"^ +(?:\w+ = )?(?:extern_kernels|torch\.ops|aten)\.[\w.]+\(", source, re.M)
    return Generated(source, len(launches), len(calls))


def _generate(graph: fx.GraphModule, fakes: list[Tensor], options: dict[str, Any]) -> str:
    sources: list[str] = []

    def keep_source(lowering: GraphLowering) -> Mock:
        sources.append(lowering.codegen()[0].value)
        return Mock()  # for the module, which would load its kernels onto the card

    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with torch.no_grad(), uncached, patch.object(GraphLowering, "compile_to_module", keep_source):
        compile_fx(graph, fakes, config_patches=options | _OPTIONS)
    return "".join(sources)


def _moved(graph: fx.GraphModule) -> fx.GraphModule:
    moved = copy.deepcopy(graph)
    for node in moved.graph.nodes:
        node.args = tuple(_CUDA if isinstance(x, torch.device) else x for x in node.args)
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", _CUDA)
    moved.recompile()
    return moved


def _fakes(inputs: list[Tensor]) -> list[Tensor]:
    mode, fakes = FakeTensorMode(allow_non_fake_inputs=True), list[Tensor]()
    storages: dict[int, torch.UntypedStorage] = {}
    for x in inputs:
        real = x.untyped_storage()
        storage = storages.setdefault(real._cdata, torch.UntypedStorage(real.nbytes(), device="meta"))
        meta = torch.empty(0, dtype=x.dtype, device="meta").set_(storage, x.storage_offset(), x.shape, x.stride())
        fakes.append(FakeTensor(mode, meta, _CUDA))
    return fakes


def _build(source: str) -> None:
    """Each kernel is compiled in the configurations that Inductor would choose among, and never loaded."""
    with TemporaryDirectory() as room, patch.dict(os.environ, TRITON_CACHE_DIR=room, TORCHINDUCTOR_CACHE_DIR=room):
        kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", source, re.S)
        for i, (name, text) in enumerate(kernels):
            path = Path(room, f"kernel{i}.py")  # Triton reads a kernel's source from its file
            path.write_text(text)
            runpy.run_path(str(path))[name].precompile(warm_cache_only=True)


@contextmanager
def _named_card() -> Iterator[None]:
    """Functions that remember their answers are replaced whole, so that none remembers this card."""
    properties, fold = DeviceProperties.create, UniformValueConstantFolder.run

    def fold_on_cpu(folder: UniformValueConstantFolder) -> None:  # it computes with real tensors of one element
        before = {node: node.kwargs for node in folder.graph.nodes if "device" in node.kwargs}
        for node in before:
            node.update_kwarg("device", torch.device("cpu"))
        fold(folder)
        for node, kwargs in before.items():
            node.kwargs = kwargs

    def layout_of_cudnn(x: Tensor, weight: Tensor, backend: object) -> torch.memory_format:
        layout = suggest_memory_format(x)
        return suggest_memory_format(weight) if layout == torch.contiguous_format else layout

    with (
        patch.object(DeviceProperties, "create", lambda at: _H100 if at.type == "cuda" else properties(at)),
        patch.object(UniformValueConstantFolder, "run", fold_on_cpu),
        patch.object(FakeTensorMode, "cache", {}),
        patch("torch._C._select_conv_backend"),  # without a card it is never cuDNN, and so never channels-last
        patch("torch._C._conv_determine_backend_memory_format", layout_of_cudnn),
        patch("torch._inductor.scheduler.has_triton", lambda: True),
        patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "sm_90"),
        ExitStack() as stack,
    ):
        if not torch.cuda.is_available():  # with a card, torch would remember answers that rest on this one
            stack.enter_context(patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)))
            # Even indexing a fake tensor needs its device's guard, and a CPU build has none for CUDA. The CPU's
            # does nothing, so it stands in. Only C++ has this table, whose first two entries are the CPU and CUDA.
            c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
            guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
            stack.callback(guards.__setitem__, 1, guards[1])
            guards[1] = guards[1] or guards[0]
        yield
