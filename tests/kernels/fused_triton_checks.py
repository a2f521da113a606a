"""Checks of the fused Triton kernels that need a process of their own: `interpret`, or `compile ARCHITECTURE`."""

import math
import sys
from functools import partial

import numpy as np
import torch
from fused_cases import check_adam, check_advantages, check_mlp, networks
from triton.runtime.interpreter import InterpretedFunction
from triton_checks import CANARY, CPU, MARGIN, compile_instead_of_launching

from hotloop.graphs.flags import products_in
from hotloop.kernels import fused_cuda
from hotloop.kernels.fused_check import adam_results, disagreement, mlp_results
from hotloop.kernels.mlp import Activation, Architecture, Norm, fused_mlp, parameter_shapes
from hotloop.trees import tree_leaves, tree_map


def interpret():
    """The interpreter ignores stores out of bounds, so every contiguous tensor gets canaries on both sides."""
    run = InterpretedFunction.run

    def run_between_canaries(kernel, *args, **options):
        tensors = {id(x): x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_contiguous()}
        rooms = {key: torch.full((x.nbytes + 2 * MARGIN,), CANARY, dtype=torch.uint8) for key, x in tensors.items()}
        copies = {key: rooms[key][MARGIN:-MARGIN].view(x.dtype).view(x.shape) for key, x in tensors.items()}
        for key, x in tensors.items():
            copies[key].copy_(x.data)
        run(kernel, *tree_map(lambda x: copies.get(id(x), x), args), **options)
        for key, room in rooms.items():
            assert (room[:MARGIN] == CANARY).all() and (room[-MARGIN:] == CANARY).all(), kernel
            tensors[key].data.copy_(copies[key])

    InterpretedFunction.run = run_between_canaries
    np.seterr(all="ignore")
    assert disagreement(fused_cuda, CPU) is None
    for number, (network, rows) in enumerate(networks()):
        spoils = [None, ("inputs", math.nan), None, ("gradient", math.inf), None, ("weight", -math.inf), None][
            number % 7
        ]
        check_mlp(fused_cuda, network, min(rows, 19), spoils=spoils)
    for sizes, clips_each_group in ((1,), False), ((2500, 7, 3), True), ((1025, 64), False):
        fused_cuda.PARTS.value = 2  # so that each program loops
        check_adam(fused_cuda.adam_step, sizes, clips_each_group)
    for size in (1, 1, 0.9), (17, 130, 0.9), (5, 3, 0.0):
        check_advantages(fused_cuda, *size)
    print("agreed")


def compile_for(architecture):
    compiled = compile_instead_of_launching(architecture)
    adam_results(fused_cuda.adam_step, CPU)
    fused_cuda.advantages(torch.zeros(3, 2), [*torch.zeros(3, 3, 2), *torch.zeros(2, 3, 2, dtype=torch.bool)], 0.9, 0.9)
    ensemble = Architecture((19, 32, 1), Activation.GELU, Norm.AFTER_ACTIVATION, members=2)
    mlp_results(partial(fused_mlp, fused_cuda, ensemble), ensemble, 0, CPU, torch.float32)
    widest = Architecture((256, 256, 256, 1), Activation.RELU, Norm.BEFORE_ACTIVATION)
    for network, rows in (widest, 1), (Architecture((4, 64, 64, 2), Activation.ELU), 8192):
        parameters = [torch.zeros(shape, requires_grad=True) for shape in parameter_shapes(network).values()]
        with products_in("tf32"):
            fused_mlp(fused_cuda, network, parameters, torch.zeros(rows, network.widths[0])).sum().backward()
    fused_mlp(fused_cuda, widest, [torch.zeros(x) for x in parameter_shapes(widest).values()], torch.zeros(8, 256))
    print(*sorted(compiled))


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[2]))
