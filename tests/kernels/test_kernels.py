import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hotloop import kernels as package
from hotloop.errors import HotloopWarning
from hotloop.kernels import cpu, reference
from hotloop.kernels.layout import Overwritten, SumTree, tree_bytes
from hotloop.kernels.selfcheck import disagreement

CPU = torch.device("cpu")
both = pytest.mark.parametrize("kernels", [cpu, reference], ids=["numba", "torch"])


def tree_of(kernels, leaves, slots=None):
    tree, stale = SumTree.zeros(slots or len(leaves), CPU), Overwritten(len(leaves))
    kernels.write(tree, torch.arange(len(leaves)), torch.tensor(leaves).float(), None, stale, torch.tensor(0))
    return tree


def find(kernels, tree, fractions):
    return kernels.draw(tree, torch.tensor(fractions, dtype=torch.float64), torch.tensor(1.0), torch.tensor(0))[0]


@both
def test_masses_find_the_documented_leaves(kernels):
    tree = tree_of(kernels, [1, 0, 2, 3, 4])
    masses = [0, 0.999, 1, 2.999, 3, 5.999, 6, 9.999]
    assert [find(kernels, tree, [mass / 10]).item() for mass in masses] == [0, 0, 2, 2, 3, 3, 4, 4]


@both
def test_the_ends_of_the_range_find_no_empty_slot(kernels):
    tree = tree_of(kernels, [0, 2, 0, 6, 0], slots=1000)
    assert [find(kernels, tree, [u]).item() for u in (0, np.nextafter(1, 0), 1)] == [1, 3, 3]


@both
@pytest.mark.parametrize("slots", [1, 32, 33, 1024, 1025, 40_000])
def test_the_tree_equals_a_search_of_the_cumulative_sum(kernels, slots):
    rng = np.random.default_rng(slots)
    leaves = (rng.random(slots) * (rng.random(slots) < 0.7)).astype(np.float32)
    leaves[0] = 0.5
    tree, uniforms, running = tree_of(kernels, leaves), rng.random(500), leaves.cumsum(dtype=float)
    expected = np.searchsorted(running, (np.arange(500) + uniforms) * running[-1] / 500, side="right")
    assert find(kernels, tree, uniforms).tolist() == expected.tolist()
    assert tree_bytes(slots) == tree.leaves.nbytes + tree.sums.nbytes + tree.largest.nbytes


def test_the_self_check_notices_a_wrong_kernel(monkeypatch):
    assert disagreement(cpu, CPU) is None
    right = cpu.look_ahead
    monkeypatch.setattr(cpu, "look_ahead", lambda lanes, indices, n, gamma: right(lanes, indices, n - 1, gamma))
    assert disagreement(cpu, CPU) == "returns"


def test_falling_back_to_plain_torch_is_announced(monkeypatch):
    monkeypatch.setitem(sys.modules, "hotloop.kernels.cpu", None)
    with pytest.warns(HotloopWarning, match="Numba kernels cannot be used.*plain torch"):
        assert package._checked_kernels.__wrapped__(CPU) is reference


def triton_check(*args, interpret, script="triton_checks.py"):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name(script), *args]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": paths}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_triton_equals_the_reference_in_the_interpreter():
    assert "agreed at 5 sizes" in triton_check("interpret", interpret="1")


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_triton_compiles(architecture):
    compiled = triton_check("compile", architecture, interpret="0").split()
    assert compiled == ["_append", "_find", "_find_live", "_look_ahead", "_sum_top", "_weigh", "_write"]


@pytest.mark.slow
def test_the_fused_triton_kernels_equal_torch_in_the_interpreter():
    assert "agreed" in triton_check("interpret", interpret="1", script="fused_triton_checks.py")


@pytest.mark.slow
def test_the_fused_triton_kernels_compile_for_an_h100():
    compiled = triton_check("compile", "90", interpret="0", script="fused_triton_checks.py").split()
    assert compiled == ["_advantages", "_backward", "_forward", "_squares", "_step"]
