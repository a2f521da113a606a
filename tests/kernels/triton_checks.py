"""Checks of the Triton kernels that need a process of their own: `interpret`, or `compile` with an architecture."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotloop.kernels import cuda, reference
from hotloop.kernels.selfcheck import exercise

CPU = torch.device("cpu")
# Lanes, length and rows, for trees of one to five levels.
SIZES = [(1, 20, 1), (5, 100, 33), (9, 300, 128), (40, 500, 256), (300, 3600, 4500)]
CANARY, MARGIN = 0xA5, 4096


def interpret():
    """The interpreter ignores stores out of bounds, so every tensor gets canaries on both sides."""
    launch = cuda._launch

    def launch_between_canaries(kernel, rows, rows_per_program, *args, **options):
        tensors = {id(x): x for x in args if isinstance(x, torch.Tensor)}
        rooms = {key: torch.full((x.nbytes + 2 * MARGIN,), CANARY, dtype=torch.uint8) for key, x in tensors.items()}
        copies = {key: rooms[key][MARGIN:-MARGIN].view(x.dtype).view(x.shape).copy_(x) for key, x in tensors.items()}
        launch(kernel, rows, rows_per_program, *[copies.get(id(x), x) for x in args], **options)
        for key, room in rooms.items():
            assert (room[:MARGIN] == CANARY).all() and (room[-MARGIN:] == CANARY).all(), kernel
            tensors[key].copy_(copies[key])

    cuda._launch = launch_between_canaries
    for size in SIZES:
        found, expected = exercise(cuda, CPU, *size), exercise(reference, CPU, *size)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)
        assert found["leaves"].equal(expected["leaves"])
    print("agreed at", len(SIZES), "sizes")


def compile_instead_of_launching(architecture):
    """Triton's own launch path binds, specialises and compiles each kernel, for a card that is only named."""
    target, compiled = GPUTarget("cuda", architecture, 32), set()
    card = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(card)

    def compile_instead(kernel, *args, **options):
        built = launch(kernel, *args, **options | {"warmup": True})
        assert built.asm["cubin"] and built.metadata.shared <= 96 * 1024  # the least that a card since 2020 has
        compiled.add(kernel.__name__)

    launch, triton.JITFunction.run = triton.JITFunction.run, compile_instead
    return compiled


def compile_for(architecture):
    compiled = compile_instead_of_launching(architecture)
    for size in (SIZES[0], SIZES[2], SIZES[-1]):
        exercise(cuda, CPU, *size)
    print(*sorted(compiled))


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[2]))
