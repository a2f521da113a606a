"""The forms of matrix products that the compiler is given on a CPU."""

import pytest
import torch

from hotloop.graphs import products
from hotloop.graphs.compiled import Compiled
from hotloop.graphs.native import program as native
from hotloop.graphs.shortcuts import as_on_a_card
from hotloop.kernels import fused
from hotloop.nets.mlp import MLP, EnsembleMLP

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = {
    "plain": lambda *shape: torch.randn(shape),
    "transposed": lambda *shape: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT,
    "every other column": lambda *shape: torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2],
    "part of wider rows": lambda *shape: torch.randn(*shape[:-1], 3 + shape[-1])[..., 3:],
    "one row repeated": lambda *shape: torch.randn(shape[-1]).expand(shape),
}


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "blas_lacks_wide_vectors", lambda: True)


@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize(
    ("members", "rows", "form"),
    [((), 1, "product_as_a_sum"), ((), 131, "product_by_onednn"), ((2,), 131, "products_by_onednn")],
)
def test_each_form_gives_the_product(members, rows, form, left_layout, right_layout):
    torch.manual_seed(0)
    left, right = LAYOUTS[left_layout](*members, rows, 129), LAYOUTS[right_layout](*members, 129, 127)
    plain, with_bias = (aten.bmm, aten.baddbmm) if members else (aten.mm, aten.addmm)
    for operation, operands in [(plain, (left, right)), (with_bias, (torch.randn(127), left, right))]:
        chosen = products.quickest_form(operation.default, operands, {})
        assert chosen is getattr(products, form)
        torch.testing.assert_close(chosen(*operands), operation(*operands), atol=1e-4, rtol=1e-4)


def test_a_card_other_dtypes_and_scaled_products_are_left_to_torch():
    x, mm, addmm = torch.zeros(128, 128), aten.mm.default, aten.addmm.default
    assert products.quickest_form(mm, (x.double(), x.double()), {}) is mm
    assert products.quickest_form(addmm, (x, x, x), {"alpha": 2}) is addmm
    with as_on_a_card():
        assert products.quickest_form(mm, (x, x), {}) is mm


@pytest.mark.slow
def test_compiled_gradients_through_onednn_equal_the_eager_ones(monkeypatch):
    monkeypatch.setattr(native, "suits", lambda tape: False)
    monkeypatch.setattr(fused, "kernels_for_mlp", lambda *_: None)
    torch.manual_seed(0)
    network = torch.nn.Sequential(MLP(128, (), 128), EnsembleMLP(2, 128, (128,), 1, activation=torch.tanh))
    x = torch.zeros(128, 128)

    def gradients():
        return torch.autograd.grad(network(x).square().mean(), list(network.parameters()))

    compiled = Compiled(gradients)
    for _ in range(3):
        x.normal_()
        with torch.profiler.profile() as profile:
            found = compiled()
        torch.testing.assert_close(found, gradients(), atol=1e-5, rtol=1e-4)
    assert any(event.name == "hotloop::onednn_linear" for event in profile.events())
