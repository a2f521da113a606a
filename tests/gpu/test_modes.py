"""Several steps as one graph, reduced precision, and updates that overlap with a simulator."""

import gymnasium as gym
import pytest
import torch
from small_runs import trained
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import IMAGE, Anything, Walk, assert_same, gradient_error, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.envs.singles import SingleEnvs
from hotloop.errors import CaptureError
from hotloop.graphs.capture import CALLS_PER_GRAPH, WARM_UP_CALLS
from hotloop.testing.agreement import graphs_for


@pytest.mark.parametrize("steps", [8, 37, 512])
def test_a_rollout_of_any_length_warms_up_one_step_and_equals_its_steps_one_by_one(device, steps):
    class Counted(hl.envs.Pendulum):
        python_calls = 0

        def step(self, action):
            self.python_calls += 1
            return super().step(action)

    def build(capture):
        settings = small_ppo(rollout_steps=steps, minibatch_size=steps, epochs=1)
        return trainer(Counted, settings, num_envs=2, total_steps=6 * steps, device=device, capture=capture)

    whole, pieces = build(graphs_for(device)), build(False)
    whole.train()
    for _ in range(3 * steps):
        pieces.train(2)
    assert whole.env.python_calls <= WARM_UP_CALLS + 1 + CALLS_PER_GRAPH
    assert max(whole.engine.collector.captured_step.graphs) == min(steps, CALLS_PER_GRAPH)
    assert_same(whole.agent.state_dict(), pieces.agent.state_dict())


def test_a_task_that_cannot_be_captured_is_told_the_operation_the_line_and_the_way_out(device):
    class Peeking(Walk):
        capturable = True

        def step(self, action):
            return super().step(action) if action.any() else None

    with pytest.raises(CaptureError, match=r"(?s)reads a tensor on the host.*capture=False.*if action.any\(\)"):
        trainer(Peeking(8, device), small_dqn(), device=device).train(8)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.baddbmm):
            self.seen.add((args[1].dtype, torch.backends.cuda.matmul.fp32_precision == "tf32"))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["dqn", "ppo", "fmq", "mpc"])
@pytest.mark.parametrize(
    ("precision", "products"), [("bfloat16", (torch.bfloat16, False)), ("tf32", (torch.float32, True))]
)
def test_only_the_networks_products_lose_precision(device, name, precision, products):
    with Products() as watcher:
        run = trained(name, device, 32, precision=precision, capture=False)
    on_the_host = {(torch.float32, False)} if name == "fmq" else set()  # where it measures its first radius
    assert watcher.seen == {products} | on_the_host and torch.backends.cuda.matmul.fp32_precision != "tf32"
    assert not any(x.dtype == torch.bfloat16 for x in run.agent.state_dict().values())
    error = gradient_error(run, trained(name, device, 32, capture=False))
    assert error < 0.15 and (error > 1e-4 or precision == "tf32")  # TF32 changes nothing on a CPU


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_deterministic_option_reaches_backward_passes_and_is_resumed(device, deterministic, tmp_path):
    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution_backward.default:
                seen.add(torch.backends.cudnn.deterministic)
            return func(*args, **kwargs or {})

    seen, options = set(), {"device": device, "capture": False, "total_steps": 64}
    trainer(lambda: Anything(IMAGE), small_ppo(), num_envs=2, deterministic=deterministic, **options).save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, lambda: Anything(IMAGE), progress=False, **options)
    with Convolutions():
        resumed.train(16)
    assert seen == {deterministic} and not torch.backends.cudnn.deterministic


class Sequence(nn.Module):
    """Reads the four numbers of an observation as a sequence."""

    def __init__(self, kind):
        super().__init__()
        self.embedding, self.kind = nn.Linear(1, 16), kind
        is_attention = kind is nn.TransformerEncoderLayer
        self.layer = kind(16, 2, 16, batch_first=True) if is_attention else kind(16, 8, 2, True, True, dropout=0.5)

    def forward(self, obs):
        outputs = self.layer(self.embedding(obs[:, :, None]))
        return (outputs[0] if isinstance(outputs, tuple) else outputs)[:, -1]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.TransformerEncoderLayer])
def test_recurrent_and_attention_encoders_learn_in_a_graph_without_dropout(device, kind, tmp_path):
    settings = small_ppo(encoder=lambda space: Sequence(kind), minibatch_size=32)
    options = {"num_envs": 4, "device": device, "deterministic": True}
    captured, eager = (
        trainer("hotloop/CartPole-v1", settings, capture=x, **options) for x in (graphs_for(device), False)
    )
    captured.train(160), eager.train(160)
    assert_same(captured.agent.state_dict(), eager.agent.state_dict(), 1e-4)
    eager.policy.save(tmp_path)
    for policy in (eager.policy, hl.load_policy(tmp_path, algorithm=settings, device=device)):
        layer = policy.controller.network.encoder.parts[0].layer
        assert layer.training == isinstance(layer, nn.RNNBase)  # cuDNN has no backward pass in eval mode
        assert policy.value([1, 2, 3, 4]) == policy.value([1, 2, 3, 4])
    if isinstance(layer, nn.RNNBase):
        assert policy.controller.train().network.encoder.parts[0].layer.dropout == 0.5


def test_bfloat16_learns(device):
    run = trainer(Walk(8, device), small_ppo(lr=1e-2), device=device, precision="bfloat16")
    assert run.train(2000)["success_rate"] > 0.8


def test_updates_run_while_the_simulators_do_and_splitting_the_run_changes_nothing(device):
    class Parallel(SingleEnvs):
        overlaps, updates_while_stepping = True, 0

        def send(self, action):
            super().send(action)
            self.updates_while_stepping -= self.run.updates

        def collect(self):
            self.updates_while_stepping += self.run.updates
            return super().collect()

    def run(algorithm, *lengths):
        env = Parallel([gym.make("CartPole-v1") for _ in range(4)], device)
        env.run = trainer(env, algorithm, total_steps=128, device=device)
        for steps in lengths:
            env.run.train(steps)
        return env.run

    whole, split = run(small_dqn(learning_starts=0), 128), run(small_dqn(learning_starts=0), 4, 60, 64)
    assert whole.env.updates_while_stepping == whole.updates - 1 == 31
    assert_same(whole.agent.state_dict(), split.agent.state_dict())
    assert run(small_ppo(), 128).env.updates_while_stepping == 0  # its next actions need the new weights
