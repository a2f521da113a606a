"""Whole trainers, with DQN, PPO, FMQ and the ConvNet."""

import os
import re
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import (
    IMAGE,
    MIXED_ACTIONS,
    NESTED,
    Anything,
    Walk,
    assert_same,
    savable_cartpole,
    small_dqn,
    small_fmq,
    small_ppo,
    snapshot,
    trainer,
)

import hotloop as hl
from hotloop.errors import NonFiniteError
from hotloop.testing.agreement import count_graphs, graphs_for

paying = partial(Anything, pay=lambda obs, action: 1.0)
CASES = {
    "dqn": (savable_cartpole, small_dqn()),
    "dqn-plain": (savable_cartpole, small_dqn(double=False, dueling=False, prioritized=False, n_step=1)),
    "dqn-quantiles-masked": (partial(paying, masked=True), small_dqn(quantiles=5)),
    "dqn-pixels": (partial(paying, IMAGE), small_dqn(frame_stack=3)),
    "ppo": (savable_cartpole, small_ppo()),
    "ppo-recurrent-masked": (partial(paying, masked=True), small_ppo(recurrent=True)),
    "ppo-nested": (partial(paying, NESTED, MIXED_ACTIONS), small_ppo(actor_keys=("camera",), normalize_pixels=True)),
    "fmq": ("Pendulum-v1", small_fmq(chunk=3, updates_per_step=0.1)),
    "dqn-on-device": ("hotloop/CartPole-v1", small_dqn()),
    "ppo-on-device": ("hotloop/Pendulum-v1", small_ppo()),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_captured_equals_eager(device, as_on_card, case):
    def run(capture):
        run = trainer(*case, num_envs=4, device=device, capture=capture, deterministic=True)
        row = run.train(320)
        assert count_graphs(run) >= 2 or not capture
        return run.agent.state_dict(), row | {"steps_per_second": 0}

    assert_same(run(graphs_for(device)), run(False))


def test_an_update_is_one_launch_and_makes_no_host_sync(cuda, case):
    run = trainer(*case, num_envs=4, device=cuda)
    run.train(320)
    torch.cuda.synchronize()
    graphs = [
        function
        for function in run.engine.mode.graphs
        if 1 in function.graphs and not re.search("observe|plan", function.name)
    ]
    assert len(graphs) >= 2
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for graph in graphs:
                graph()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == len(graphs) and "aten::addmm" not in names


def test_the_eager_replay_makes_no_host_sync(cuda):
    replay = hl.PrioritizedReplay(100, {"x": 0.0}, device=cuda)
    rows = {"x": torch.arange(10.0, device=cuda)}
    replay.add(rows)
    replay.sample(8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        replay.add(rows)
        sample = replay.sample(8)
        replay.update_priorities(sample, sample.data["x"])
        replay.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replay.sampler.sum_tree.largest.item() > 1


def test_dqn_learns_cartpole(device):
    run = trainer("CartPole-v1", hl.DQN(), num_envs=4, device=device)
    run.train(20_000)
    assert run.evaluate(5).mean_return > 150  # random play scores 22


def test_ppo_learns_cartpole(device):
    run = trainer("CartPole-v1", hl.PPO(), device=device)
    run.train(20_000)
    assert run.evaluate(5).mean_return > 300


@pytest.mark.parametrize("algorithm", [small_dqn(lr=3e-3), small_ppo(lr=1e-2)], ids=["dqn", "ppo"])
def test_a_tensor_environment_is_learned(device, algorithm):
    run = trainer(Walk(8, device), algorithm, device=device)
    assert run.train(2000)["success_rate"] > 0.8
    result = run.evaluate(4, env=Walk(3, device))
    assert result.success_rate == 1 and result.lengths.tolist() == [3] * 4


class BrightSide(Anything):
    """The lit half of the image is the action that pays."""

    def look(self):
        self.obs, frame = int(self.np_random.integers(2)), np.zeros(IMAGE.shape, np.uint8)
        frame[:, 18 * self.obs : 18 * self.obs + 18] = 255
        return frame, {}


@pytest.mark.parametrize("small", [small_dqn, small_ppo])
def test_the_convnet_that_acts_is_the_one_that_learns(device, small):
    env = partial(BrightSide, IMAGE, gym.spaces.Discrete(2), lambda side, action: side == action)
    run = trainer(env, small(hidden=None, gamma=0.0), num_envs=4, device=device)
    first_conv = next(m for m in run.policy.controller.modules() if isinstance(m, torch.nn.Conv2d)).weight
    before = first_conv.clone()
    run.train(400)
    assert not first_conv.equal(before) and run.evaluate(4).mean_return == 5


def test_convnet_policy_gives_the_cpus_logits(cuda):
    network, frames = hl.nets.ConvNetPolicy(9), torch.randint(256, (4, 3, 72, 128), dtype=torch.uint8)
    expected = network(frames).detach()
    assert_same(network.to(cuda)(frames.to(cuda)), expected, 5e-3)  # cuDNN convolves in TF32


@pytest.mark.parametrize("algorithm", [small_dqn(), small_ppo(recurrent=True)], ids=["dqn", "ppo"])
def test_a_resumed_run_equals_the_unbroken_one(device, algorithm, tmp_path):
    run = trainer(savable_cartpole, algorithm, num_envs=4, total_steps=600, device=device)
    run.train(300)
    run.save(tmp_path)
    run.train()
    resumed = hl.Trainer.load(tmp_path, savable_cartpole, device=device, progress=False)
    resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())


def test_loading_a_state_reaches_the_captured_update(device):
    run = trainer(savable_cartpole, small_dqn(), device=device, capture=graphs_for(device))
    run.train(100)
    update, saved = run.engine.updater.prepared[run.agent.update][1], snapshot(run.agent)
    update()
    expected = snapshot(run.agent)
    update()
    run.agent.load_state_dict(saved)
    update()
    assert_same(run.agent.state_dict(), expected)


@pytest.mark.parametrize("algorithm", [small_dqn(), small_ppo()], ids=["dqn", "ppo"])
def test_a_cuda_checkpoint_opens_on_a_cpu(cuda, algorithm, tmp_path):
    run = trainer("CartPole-v1", algorithm, total_steps=800, device=cuda)
    run.train(400)
    run.save(tmp_path)
    script = """if True:
        import sys, hotloop as hl
        print(hl.load_policy(sys.argv[1]).value([0.1, 0, 0, 0]), hl.Trainer.load(sys.argv[1]).train()["lr"])
    """
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=environ, capture_output=True, text=True)
    assert done.returncode == 0 and "using cpu" in done.stderr and "reseeded" in done.stderr, done.stderr
    expected = [run.policy.value([0.1, 0, 0, 0]), run.train()["lr"]]
    assert [float(x) for x in done.stdout.split()] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("algorithm", [small_dqn(), small_ppo()], ids=["dqn", "ppo"])
def test_a_nan_reward_is_contained_and_reported(device, algorithm):
    env = partial(Anything, pay=lambda obs, action: np.nan if obs[0] > 1.5 else 1.0)
    run = trainer(env, algorithm, device=device)
    with pytest.raises(NonFiniteError, match="reward") as caught:
        run.train(640)
    assert not hasattr(caught.value, "__notes__")  # so no update had to be skipped
    assert all(p.isfinite().all() for p in run.agent.parameters()) and np.isfinite(run.policy.value([0.0]))
