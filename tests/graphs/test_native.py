"""Steps that are compiled into native programs on a CPU, against the same steps run by torch."""

import inspect
import math

import pytest
import torch
from small_runs import CASES, assert_compiled_agrees_with_eager, trained
from torch.nn import functional

from hotloop.graphs.compiled import Compiled
from hotloop.graphs.native import program
from hotloop.graphs.native.elementwise import EXPRESSIONS
from hotloop.graphs.native.lowering import _RULES
from hotloop.graphs.native.reductions import REDUCTIONS

aten, CPU = torch.ops.aten, {"device": "cpu"}


def with_gradient(function):
    def both(x, y, i):
        x = x.detach().requires_grad_()
        result = function(x, y, i)
        return result.detach(), torch.autograd.grad(result, x, y.flatten()[0].expand_as(result))[0]

    return both


def layer_norm(x, y, i):
    inputs = [each.detach().requires_grad_() for each in (x, y[0], y[1])]
    result = functional.layer_norm(inputs[0], [7], *inputs[1:])
    return result.detach(), *torch.autograd.grad(result, inputs, y)


def follow(x, y, i):
    copies = [x.clone(), y.clone()]
    torch._foreach_lerp_(copies, [y, x], 0.25)
    torch._foreach_copy_(copies[:1], [y])
    return copies


# x and y are floats [5, 7], and i holds indices below 5.
FAMILIES = {
    "comparisons": lambda x, y, i: [x == y, x != 0, x < y, i <= 2, i > x, x >= 0.5, x.isnan()],
    "arithmetic": lambda x, y, i: [x.add(y, alpha=2), x - i, 1 - x, x * y[0], x / y, i / 2, -x, x.reciprocal()],
    "division": lambda x, y, i: [x % 0.7, (i - 3) % 2, (i - 3) // 2, x.addcdiv(y, y + 3), x.addcmul(y, y, value=3)],
    "limits": lambda x, y, i: [x.clamp(-0.5, 0.5), x.clamp_min(0), i.clamp_max(2), x.maximum(y), x.minimum(y)],
    "signs": lambda x, y, i: [x.abs(), x.sign(), x.sgn(), x.floor(), x.ceil(), x.nan_to_num(1, 2, 3), x.lerp(y, 0.3)],
    "powers": lambda x, y, i: [x**2, x.abs() ** y, x.sqrt(), x.rsqrt(), x.exp(), x.double().exp(), x.expm1()],
    "functions": lambda x, y, i: [x.log(), x.log1p(), x.sin(), x.cos(), x.double().sigmoid(), x.double().tanh()],
    "logic": lambda x, y, i: [~(x > 0), ~i, i & 1, i | 2, i ^ 3, i.logical_not(), x.logical_and(i), i.logical_or(i)],
    "choices": lambda x, y, i: [torch.where(x > 0, y, 2), x.masked_fill(y > 0, -math.inf), i.float(), x.bool()],
    "fills": lambda x, y, i: [
        torch.zeros(3, **CPU),
        torch.ones(2, **CPU),
        torch.full((2,), 7, **CPU),
        torch.arange(2, 20, 3, **CPU),
        x.clone().fill_(2),
    ],
    "fills like": lambda x, y, i: [torch.zeros_like(x), torch.ones_like(i), torch.full_like(x, 3), x.clone().zero_()],
    "new": lambda x, y, i: [x.new_zeros(2), x.new_ones(3), i.new_full((2,), 4), x.clone().copy_(i)],
    "sums": lambda x, y, i: [x.sum(), x.sum(0), i.sum(1), (x > 0).sum(), x.mean(1, keepdim=True), x.norm(dim=0)],
    "extremes": lambda x, y, i: [x.max(), x.min(), x.amax(1), i.amin(0), x.argmax(1), i.argmin(0), i.any(0), i.all(1)],
    "running": lambda x, y, i: [x.cumsum(1), x.cumprod(0), x[0].dot(y[1]), x.mv(y[0])],
    "joins": lambda x, y, i: [torch.cat([x, y], 1), torch.stack([x, i], 2), x.roll(-2, 1), x[0].roll(9)],
    "indexing": lambda x, y, i: [x.index_select(1, i[0]), x.gather(0, i), x[i - 2], x.scatter(1, i[:, :1], 3.0)],
    "writes": lambda x, y, i: [x.scatter_add(0, i, y), x.index_copy(0, i[0, :1], y[:1])],
    "products": lambda x, y, i: [x @ y.T, y[0].addmm(x.T, y), x[None].bmm(y.T[None]), y[0].baddbmm(x.T[None], y[None])],
    "sorting": lambda x, y, i: [i.flatten().double().sort(stable=True), x.flatten().double().sort().values],
    "layer norm": layer_norm,
    "following": follow,
    "relu": with_gradient(lambda x, y, i: x.relu()),
    "tanh": with_gradient(lambda x, y, i: x.tanh() + x.sigmoid()),
    "smooth": with_gradient(lambda x, y, i: functional.silu(x) + functional.softplus(x, 2)),
    "gelu": with_gradient(lambda x, y, i: functional.gelu(x.clamp(-9, 9), approximate="tanh")),
    "huber": with_gradient(lambda x, y, i: functional.huber_loss(x, y, reduction="none", delta=0.7)),
    "softmax": with_gradient(lambda x, y, i: x.softmax(1) * y + x.log_softmax(0)),
    "parts": with_gradient(lambda x, y, i: x[1] + x[2:5:2]),
}


def fill(inputs, specials=()):
    x, y, i = inputs
    x.normal_(0, 2), y.normal_(), i.random_(5)
    for number, value in enumerate(specials):
        x[number, number] = value


def new_inputs(transposed=False):
    torch.manual_seed(0)
    x = torch.zeros(14, 5)[::2].T if transposed else torch.zeros(5, 7)
    return x, torch.zeros(5, 7), torch.zeros(5, 7, dtype=torch.int64)


def everything(*inputs):
    return {name: family(*inputs) for name, family in FAMILIES.items()}


@pytest.mark.parametrize("transposed", [False, True])
def test_every_operation_that_has_native_code_gives_what_torch_gives(transposed):
    inputs, step = new_inputs(transposed), Compiled(everything, fixed_inputs=True)
    for specials in (), (), (0.0, -0.0, 30.0, -60.0), (math.nan, math.inf, -math.inf):
        fill(inputs, specials)
        torch.testing.assert_close(step(*inputs), everything(*inputs), rtol=1e-4, atol=1e-5, equal_nan=True)
    assert [operation.function for operation in step.program.left_to_python] == []
    used = {operation.function.overloadpacket.__name__.removesuffix("_") for operation in step.program.operations}
    assert {*EXPRESSIONS, *REDUCTIONS, *_RULES} - used == set()


def test_other_operations_are_left_to_torch_in_their_places():
    x = torch.zeros(9)

    def function(x):
        return (x + 1).erf().mul(2).topk(3).values.half().float().sum()

    step = Compiled(function, fixed_inputs=True)
    for _ in range(3):
        torch.testing.assert_close(step(x.normal_()), function(x))
    assert aten.erf.default in [operation.function for operation in step.program.left_to_python]


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_an_error_and_no_wild_read(index):
    table, indices = torch.zeros(4, 3), torch.zeros(2, dtype=torch.int64)
    step = Compiled(lambda: table.index_select(0, indices))
    step()
    indices[1] = index
    with pytest.raises(IndexError, match="out of range"):
        step()


@pytest.mark.parametrize("one_generator", [True, False])
def test_many_calls_in_one_go_draw_the_numbers_that_torch_would(one_generator):
    def walk(repeat):
        first, total = torch.Generator().manual_seed(1), torch.zeros(19)
        second = first if one_generator else torch.Generator().manual_seed(2)
        repeat(
            lambda: total.mul_(0.99).add_(
                torch.rand(19, generator=first, **CPU) * torch.randn(19, generator=second, **CPU)
            )
        )
        return total, first.get_state(), second.get_state()

    def in_one_go(function):
        (step := Compiled(function)).repeat(300)
        assert len(step.program.parts) == 1

    torch.testing.assert_close(walk(in_one_go), walk(lambda function: [function() for _ in range(300)]))


def test_a_step_on_large_tensors_is_left_to_inductor(monkeypatch):
    monkeypatch.setattr("hotloop.graphs.inductor.compile_fx", lambda graph, *_: graph)
    x = torch.ones(2**22)
    step = Compiled(lambda: ((x + 1) * 2).sum())
    assert step().item() == 2**24 and not isinstance(step.program, program.NativeProgram)


@pytest.mark.parametrize("name", [x if x in ("dqn", "ppo") else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_each_agent_learns_as_it_does_uncompiled(name, tmp_path):
    assert_compiled_agrees_with_eager(name, torch.device("cpu"), tmp_path, capture=False)


def test_a_round_of_steps_and_an_epoch_each_return_to_python_once(monkeypatch):
    run, calls = trained("ppo", "cpu", compile=True), []
    call = inspect.getattr_static(program._Calls, "__call__")
    monkeypatch.setattr(program._Calls, "__call__", lambda self, times=1: (calls.append(times), call(self, times)))
    settings = run.agent.settings
    run.train(4 * settings.rollout_steps)
    epoch = [1, len(run.agent.order)]  # the shuffle, and then the minibatches
    assert len(run.agent.order) > 1 and calls == [settings.rollout_steps, 1, *epoch * settings.epochs]
