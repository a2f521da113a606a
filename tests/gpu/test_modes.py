"""Compiled steps, whole rounds as one graph, reduced precision, and updates that overlap with a simulator."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toys import NESTED, Anything, Walk, assert_same, random_play, small_dqn, small_fmq, small_mpc, small_ppo, trainer

import hotloop as hl
from hotloop.envs.singles import SingleEnvs
from hotloop.errors import CaptureError, CompileError
from hotloop.testing.recorded import Recorded

CASES = {
    "dqn": ("hotloop/CartPole-v1", small_dqn(lr=1e-4, target_interval=1000)),
    "dqn-host": (partial(Anything, masked=True), small_dqn(lr=1e-4, frame_stack=2, quantiles=3)),
    "ppo": ("hotloop/Pendulum-v1", small_ppo(lr=1e-4)),
    "ppo-host": (partial(Anything, NESTED, pay=lambda obs, action: action), small_ppo(lr=1e-4, recurrent=True)),
    "fmq": ("hotloop/Pendulum-v1", small_fmq(lr=1e-4, chunk=2, updates_per_step=0.1)),
    "mpc": ("hotloop/Pendulum-v1", small_mpc(lr=1e-4)),
}


def trained(name, device, steps=128, **options):
    dataset = random_play() if name == "fmq" else None
    run = trainer(*CASES[name], dataset=dataset, num_envs=4, total_steps=160, device=device, **options)
    if dataset:
        run.pretrain(6)
    run.train(steps)
    return run


def weights(run):
    return run.policy.controller.state_dict()


@pytest.fixture
def compiler(device, request, monkeypatch):
    """Inductor takes a minute an agent on a CPU. There, all cases but one run the graphs that it would be given."""
    from hotloop.runtime import compiled

    if device.type == "cpu" and request.node.callspec.params["name"] != "dqn" and not request.config.option.compile_all:
        monkeypatch.setattr(compiled, "compile_fx", lambda graph, *_: graph)


@pytest.mark.parametrize("name", CASES)
def test_compiled_agrees_with_eager_and_its_checkpoint_moves_freely(device, compiler, name, tmp_path):
    eager_row, fused_row = {}, {}
    eager = trained(name, device, on_log=eager_row.update)
    fused = trained(name, device, on_log=fused_row.update, compile=True)
    if name.endswith("host"):  # the two modes count a host's episodes in different places
        for metric in ("episodes", "episode_return", "episode_length"):
            assert fused_row[metric] == pytest.approx(eager_row[metric], rel=1e-3)
    assert_same(weights(fused), weights(eager), 1e-4)
    assert_same(fused.agent.optimizer.state_dict(), eager.agent.optimizer.state_dict(), 1e-3)
    if not name.endswith("host"):
        fused.save(tmp_path)
        resumed = hl.Trainer.load(tmp_path, device=device, progress=False)
        resumed.train(), fused.train()
        assert_same(weights(resumed), weights(fused), 1e-4)


def test_a_compiled_step_follows_schedules_and_loaded_state(monkeypatch):
    from hotloop.runtime import compiled

    monkeypatch.setattr(compiled, "compile_fx", lambda graph, *_: graph)
    source, run = trained("ppo", "cpu", seed=1), trained("ppo", "cpu", compile=True, capture=Recorded)
    run.agent.load_state_dict(source.agent.state_dict())
    run.engine.collector.load_state_dict(source.engine.collector.state_dict())
    run.env.load_state_dict(source.env.state_dict())
    source.train(), run.train()
    assert_same(weights(run), weights(source), 1e-6)


def test_a_missing_compiler_is_named_at_the_start(monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "cxx", ("no-such-compiler",))
    with pytest.raises(CompileError, match="needs a C\\+\\+ compiler"):
        trainer("CartPole-v1", small_dqn(), compile=True)


def test_a_round_as_one_graph_equals_its_steps_one_by_one(device):
    whole = trained("ppo", device, 0, capture=Recorded if device.type == "cpu" else True)
    whole.train(160)
    pieces = trained("ppo", device, 0, capture=False)
    for _ in range(40):
        pieces.train(4)
    assert whole.engine.collector.round._launch is not None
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
    assert watcher.seen == {products} and torch.backends.cuda.matmul.fp32_precision != "tf32"
    assert not any(x.dtype == torch.bfloat16 for x in run.agent.state_dict().values())
    assert_same(weights(run), weights(trained(name, device, 32, capture=False)), 0.05)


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
