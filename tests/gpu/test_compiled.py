"""Compiled steps, inside graphs."""

import pytest
import torch
from small_runs import CASES, assert_compiled_agrees_with_eager, trained, weights
from toys import assert_same, small_dqn, trainer

import hotloop as hl
from hotloop.errors import CaptureError, CompileError
from hotloop.graphs import compiled, inductor
from hotloop.graphs.capture import Captured
from hotloop.testing.agreement import graphs_for
from hotloop.testing.recorded import Recorded

pytestmark = pytest.mark.usefixtures("as_on_card")


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the graphs that Inductor would be given, which takes a second instead of a minute."""
    monkeypatch.setattr(inductor, "compile_fx", lambda graph, *_: graph)


def cases_with(*usual):
    return [name if name in usual else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]


@pytest.mark.slow
@pytest.mark.parametrize("name", cases_with("dqn", "ppo", "fmq"))
def test_compiled_agrees_with_eager_and_its_checkpoint_moves_freely(device, name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or convolutions agree only to three digits
    assert_compiled_agrees_with_eager(name, device, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_the_graphs_that_inductor_gets_agree_with_eager(without_inductor, name, tmp_path):
    assert_compiled_agrees_with_eager(name, torch.device("cpu"), tmp_path)


def test_that_comparison_sees_a_gradient_that_is_a_hundredth_too_large(monkeypatch, tmp_path):
    def miscompile(graph, *_):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default):
            node.target = lambda gradient, output: 1.01 * gradient * (1 - output * output)
        graph.recompile()
        return graph

    monkeypatch.setattr(inductor, "compile_fx", miscompile)
    monkeypatch.setattr("hotloop.kernels.fused.fused_kernels", lambda device: None)  # or no graph has a tanh
    with pytest.raises(AssertionError) as caught:
        assert_compiled_agrees_with_eager("ppo", torch.device("cpu"), tmp_path)
    assert "gradient_error" in str(caught.traceback[-1].statement)


def test_a_compiled_step_follows_schedules_and_loaded_state(without_inductor):
    source, run = trained("ppo", "cpu", seed=1), trained("ppo", "cpu", compile=True, capture=Recorded)
    run.agent.load_state_dict(source.agent.state_dict())
    run.engine.collector.load_state_dict(source.engine.collector.state_dict())
    run.env.load_state_dict(source.env.state_dict())
    source.train(), run.train()
    assert_same(weights(run), weights(source), 1e-6)


def test_a_compiled_rollout_is_captured_after_a_resume_in_its_middle(without_inductor, device, tmp_path):
    trained("ppo", device, 12).save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, device=device, capture=graphs_for(device), compile=True, progress=False)
    resumed.train()
    step = resumed.engine.collector.captured_step
    assert set(step.graphs) == {1, 8} and len(step.generators) == 2  # the agent's and the task's


def test_a_function_that_is_compiled_already_shows_a_new_graph_its_device_and_generators(without_inductor, device):
    generator, total = torch.Generator(device), torch.zeros(3, device=device)
    step = compiled.Compiled(lambda: total.add_(torch.rand(3, device=device, generator=generator)))
    for _ in range(3):
        step()
    graph = Captured(step)
    graph()
    assert graph.device == device and len(graph.generators) == 1


def test_tf32_is_on_for_every_compiled_launch_and_off_for_the_compiler(monkeypatch, device):
    matmul, compiling, launching = torch.backends.cuda.matmul, set(), set()

    def compile_fx(graph, *_):
        compiling.add(matmul.allow_tf32)  # as Inductor reads it, which raises while the newer flag is set
        return lambda *inputs: (launching.add(matmul.fp32_precision), graph(*inputs))

    monkeypatch.setattr(inductor, "compile_fx", compile_fx)
    trained("dqn", device, compile=True, precision="tf32", capture=graphs_for(device))
    assert (compiling, launching) == ({False}, {"tf32"}) and matmul.fp32_precision != "tf32"


def test_a_missing_compiler_is_named_at_the_start():
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(CompileError, match=r"needs a C\+\+ compiler"):
        trainer("CartPole-v1", small_dqn(), compile=True)


def test_an_operation_with_a_list_among_its_results_is_run_anew_on_every_call(without_inductor):
    library = torch.library.Library("hotloop_test", "DEF")  # as cuDNN's recurrent backward pass gives its gradients
    library.define("nested(Tensor x) -> (Tensor, Tensor[])")
    library.impl("nested", lambda x: (2 * x, [3 * x]), "CPU")
    x = torch.zeros(())

    def step():
        first, (second,) = torch.ops.hotloop_test.nested(x.add_(1))
        return (first + 0) * 0 + second

    step = compiled.Compiled(step)
    assert [step().item() for _ in range(5)] == [3, 6, 9, 12, 15]


def test_a_result_that_resizes_its_out_tensor_is_computed_on_every_call(without_inductor, device):
    x = torch.zeros(3, device=device)
    step = compiled.Compiled(lambda: (torch.add(x.add_(1), x, out=x.new_empty(0)) + 1).sum())
    assert [step().item() for _ in range(3)] == [9, 15, 21]


@pytest.mark.parametrize("wrap", [hl.capture, compiled.Compiled])
def test_a_second_derivative_may_pass_through_abs(without_inductor, device, wrap):
    def slope_of_a_penalty(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(x.tanh().abs().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    step = wrap(slope_of_a_penalty)
    for x in torch.randn(5, 3, device=device):
        torch.testing.assert_close(step(x), slope_of_a_penalty(x))


def test_a_generator_that_each_call_makes_is_refused(without_inductor, device):
    step = compiled.Compiled(lambda: torch.rand(3, device=device, generator=torch.Generator(device)))
    with pytest.raises(CaptureError, match=r"Make the generator once.*compile=False"):
        step()


@pytest.mark.slow
@pytest.mark.parametrize("name", cases_with("dqn", "ppo"))
def test_inductor_generates_cuda_kernels_that_build_for_an_h100(name, monkeypatch):
    pytest.importorskip("triton")
    from hotloop.graphs.cuda_codegen import generate_for_cuda

    def generate(graph, inputs, inner, options):
        generated.append(generate_for_cuda(graph, inputs, options, build=True))
        operations.append(sum(node.op == "call_function" for node in graph.graph.nodes))
        return graph

    generated, operations = [], []
    monkeypatch.setattr(inductor, "compile_fx", generate)
    trained(name, "cpu", compile=True)
    assert 0 < sum(each.triton_launches + each.library_calls for each in generated) < sum(operations) / 2


@pytest.mark.slow
def test_that_generation_refuses_a_tensor_that_would_stay_on_the_cpu():
    pytest.importorskip("triton")
    from hotloop.graphs.cuda_codegen import generate_for_cuda

    graph = torch.fx.Graph()
    steps = graph.call_function(torch.ops.aten.arange.default, (8,))
    graph.call_function(torch.ops.aten.add_.Tensor, (graph.placeholder("x"), steps))
    steps.prepend(next(iter(graph.find_nodes(op="placeholder"))))
    graph.output(())
    with pytest.raises(CompileError, match=r"(?s)for CUDA.*cpu"):
        generate_for_cuda(torch.fx.GraphModule(torch.nn.Module(), graph), [torch.zeros(8)], {})
