"""PPO on Doom end to end, on every core, beside Stable-Baselines3 and Sample Factory.

All three train the same ConvNet on the same scenario with 8 engines, rollouts of 128 steps, and one pass
over each rollout in minibatches of 256. Sample Factory needs its own virtual environment.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv
from timing import machine
from torch import nn

import hotloop as hl
from hotloop.system.cores import usable_cores

SCENARIO, ENGINES, ROLLOUT, MINIBATCH = "VizdoomBasic-v1", 8, 128, 256
WARM_UP, TIMED = 2048, 12_288  # decisions


def decisions_per_second(train, warm_up=WARM_UP, timed=TIMED):
    train(warm_up)
    start = time.perf_counter()
    train(timed)
    return timed / (time.perf_counter() - start)


def hotloop_rate():
    settings = hl.PPO(rollout_steps=ROLLOUT, epochs=1, minibatch_size=MINIBATCH)
    with hl.Trainer(SCENARIO, settings, num_envs=ENGINES, total_steps=10**6, device="cpu", progress=False) as trainer:
        return decisions_per_second(trainer.train)


class PeerConvNet(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 512)
        convs = nn.Conv2d(3, 32, 8, 4), nn.ELU(), nn.Conv2d(32, 64, 4, 2), nn.ELU(), nn.Conv2d(64, 128, 3, 2), nn.ELU()
        self.layers = nn.Sequential(*convs, nn.Flatten(), nn.Linear(2304, 512), nn.ELU())

    def forward(self, frames):
        return self.layers(frames)


def peer_env():
    import vizdoom.gymnasium_wrapper

    from hotloop.envs.doom_worker import FRAME, nearest_pixels

    os.chdir(tempfile.mkdtemp())
    env = gym.make(SCENARIO, frame_skip=4, screen_resolution=vizdoom.ScreenResolution.RES_160X120)
    channel, pixel = np.divmod(nearest_pixels(), 120 * 160)
    where, space = pixel * 3 + channel, gym.spaces.Box(0, 255, FRAME, np.uint8)
    return gym.wrappers.TransformObservation(env, lambda obs: obs["screen"].take(where), space)


def stable_baselines_rate():
    envs, network = SubprocVecEnv([peer_env] * ENGINES), {"features_extractor_class": PeerConvNet, "net_arch": []}
    model = sb3.PPO(
        "CnnPolicy", envs, n_steps=ROLLOUT, n_epochs=1, batch_size=MINIBATCH, policy_kwargs=network, device="cpu"
    )
    try:
        return decisions_per_second(lambda steps: model.learn(steps, reset_num_timesteps=False))
    finally:
        envs.close()


def sample_factory_rate(python, mode):
    flags = (
        f"--env=doom_basic --device=cpu --use_rnn=False --normalize_input=False --rollout={ROLLOUT} --num_epochs=1 "
        f"--batch_size={MINIBATCH} --num_batches_per_epoch={ENGINES * ROLLOUT // MINIBATCH} --num_workers=2 "
        f"--num_envs_per_worker={ENGINES // 2} --train_for_env_steps={4 * (WARM_UP + TIMED)} "
        f"--decorrelate_envs_on_one_worker=False --train_dir=. {mode}"
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-P", Path(__file__).resolve().with_name("doom_peer.py"), *flags.split()]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"Sample Factory failed:\n{run.stderr[-2000:]}")
    reports = re.findall(r"^learned (\d+) frames at ([\d.]+)", run.stdout, re.MULTILINE)
    reached = {int(frames) // 4: float(at) for frames, at in reports if int(frames) >= 4 * WARM_UP}
    first, last = min(reached), max(reached)
    return (last - first) / (reached[last] - reached[first])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample_factory_python", help="the python of a virtual environment with sample-factory")
    parser.add_argument("--rounds", type=int, default=1, help="how often each takes its turn; the median counts")
    parser.add_argument("--only", nargs="+", default=[], help="words that pick contestants, such as hotloop or serial")
    args = parser.parse_args()
    # A limit that was meant for the one-thread benchmarks would hold for Sample Factory's processes too.
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(usable_cores())
    sample_factory = partial(sample_factory_rate, Path(args.sample_factory_python).absolute())
    contestants = {
        "hotloop": hotloop_rate,
        "Stable-Baselines3": stable_baselines_rate,
        "Sample Factory, asynchronous": partial(sample_factory, ""),
        "Sample Factory, serial": partial(sample_factory, "--serial_mode=True --async_rl=False"),
    }
    rates = {name: [] for name in contestants if not args.only or any(word in name for word in args.only)}
    if not rates:
        parser.error(f"--only picks none of: {'; '.join(contestants)}")
    for _ in range(args.rounds):
        for name, found in rates.items():
            found.append(contestants[name]())
    medians = {name: statistics.median(found) for name, found in rates.items()}
    print(machine(), "| PPO on Doom | Decisions a second | The first against it |", "|---|---|---|", sep="\n")
    for name, rate in medians.items():
        print(f"| {name} | {rate:,.0f} | {next(iter(medians.values())) / rate:.2f} |")
