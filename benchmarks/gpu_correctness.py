"""The first stage of gpu.py: the suite, and each agent trained captured and compiled."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from learning import EVALUATION_SEED

import hotloop as hl
from hotloop.testing.agreement import count_graphs

ROOT = Path(__file__).parent.parent


def printed_by(command, **options):
    """The command writes straight into the part's file, so that what it has printed outlasts a time limit."""
    yield "```"
    status = subprocess.run(command, cwd=ROOT, **options).returncode
    yield "```"
    if status:
        sys.exit(status)


def suite(target):
    cases = target.size(["tests/gpu", "-m", "cuda", "--require-gpu"], ["tests/gpu/test_runtime.py", "-m", "not cuda"])
    command = [sys.executable, "-m", "pytest", *cases, "-v", "--tb=short", "-p", "no:cacheprovider"]
    if importlib.util.find_spec("xdist"):  # a worker that a failed capture has spoiled is replaced
        command += [f"-n{target.size(min(8, os.cpu_count()), 1)}", "--max-worker-restart=100"]
    else:
        command += ["-o", "addopts=--import-mode=importlib -ra"]
    yield from printed_by(command)


def doctor(target):
    yield from printed_by([sys.executable, "-m", "hotloop", "doctor", "--full", "--device", target.device])


def ranks(target):
    """Two ranks must train, and then end. One card cannot show this, since NCCL refuses to share it."""
    if target.is_card and torch.cuda.device_count() < 2:
        yield "Not run: this needs two cards."
        return
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    yield from printed_by([*launch, "--nproc-per-node=2", __file__, target.device])


def one_rank(device):
    """The trainer is left open, so that its graphs are still alive at the exit."""
    trainer = hl.Trainer("hotloop/CartPole-v1", hl.PPO(epochs=2), device=device, progress=False)
    trainer.train(12_288)
    sums = trainer.ranks.gather([float(weight.detach().double().sum()) for weight in trainer.agent.parameters()])
    if sums[0] != sums[1]:
        sys.exit("The ranks' weights differ.")
    print(f"Rank {trainer.ranks.index} trained on {trainer.device}, to the same weights as the other.")
    return trainer


def trained(target, trainer, least_return, episodes=20):
    """On a card the policy must have learned. A rehearsal is too short for that."""
    with trainer:
        if trainer.pretrain_updates:
            yield f"Pretrained for {trainer.pretrain_updates:,} updates in {target.seconds(trainer.pretrain):.0f} s."
        seconds = target.seconds(trainer.train)
        yield (
            f"Trained for {trainer.steps:,} steps and {trainer.updates:,} updates in {seconds:.0f} s, compiling "
            f"included, with {count_graphs(trainer)} graphs."
        )
        score = trainer.evaluate(target.size(episodes, 1), seed=EVALUATION_SEED)
        yield f"Evaluated: {score}."
        yield from target.profiles(trainer.engine.mode.graphs)
    if target.is_card and score.mean_return < least_return:
        sys.exit(f"The policy has not learned: it should score at least {least_return}.")


def train_dqn(target):
    settings = target.size(hl.DQN(), hl.DQN(hidden=(16,), learning_starts=256))
    options = {"num_envs": 256, "total_steps": target.size(2 * 10**6, 2048), "compile": True}
    yield from trained(target, target.trainer("hotloop/CartPole-v1", settings, **options), least_return=400)


def train_ppo(target):
    num_envs = target.size(4096, 32)
    settings = target.size(hl.PPO(), hl.PPO(hidden=(16,), rollout_steps=16, epochs=1))
    options = {"num_envs": num_envs, "total_steps": target.size(5 * 10**6, 80 * num_envs), "compile": True}
    yield from trained(target, target.trainer("hotloop/Pendulum-v1", settings, **options), least_return=-250)


def train_fmq(target):
    draw = np.random.default_rng(0)
    dataset = hl.record(lambda obs: draw.uniform(-2, 2, 1), "Pendulum-v1", target.size(100, 1))
    settings = target.size(hl.FMQ(), hl.FMQ(hidden=(16,), batch_size=16))
    lengths = {"pretrain_updates": target.size(5000, 6), "total_steps": target.size(5000, 8)}
    trainer = target.trainer("hotloop/Pendulum-v1", settings, dataset=dataset, compile=True, **lengths)
    yield from trained(target, trainer, least_return=-250)


def train_doom(target):
    settings = target.size(hl.PPO(), hl.PPO(rollout_steps=4, minibatch_size=8, epochs=1))
    options = {"num_envs": target.size(8, 2), "total_steps": target.size(100_000, 48), "compile": True}
    yield from trained(target, target.trainer("VizdoomBasic-v1", settings, **options), least_return=60, episodes=10)


if __name__ == "__main__":
    left_open = one_rank(sys.argv[1])
