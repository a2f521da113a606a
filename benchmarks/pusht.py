"""Imitation of PushT's human demonstrations (Chi et al., 2023), with one network pass for each decision.

An episode scores its highest reward: the share of the goal that the block covers, over 0.95, and at most 1.
This needs gym-pusht, and `diffusion_policy/pusht_states.zarr.zip` under HOTLOOP_TEST_DATA. The images are drawn again
from those states, by the code that drew the originals.
"""

import argparse
import ast
import os
import statistics
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from learning import EVALUATION_SEED

import hotloop as hl

ENV = "gym_pusht:gym_pusht/PushT-v0"
OBSERVATIONS = {"states": "state", "images": "pixels_agent_pos"}


class BestReward(gym.Wrapper):
    """Pays each rise of the highest reward so far, so that the return is the episode's score."""

    def reset(self, **options):
        self.best = 0.0
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        rise, self.best = max(0.0, reward - self.best), max(self.best, reward)
        return obs, rise, *rest


def make(kind):
    return BestReward(gym.make(ENV, obs_type=OBSERVATIONS[kind], disable_env_checker=True))


def drawn(states):
    sim, frames = make("images").unwrapped, []
    sim.reset(seed=0)
    for x, y, block_x, block_y, angle in states.tolist():
        sim.agent.position, sim.block.angle = (x, y), angle
        sim.block.position = block_x, block_y  # after the angle, which turns the block about another point
        for body in (sim.agent, sim.block):
            sim.space.reindex_shapes_for_body(body)
        frames.append(sim.get_obs()["pixels"])
    return np.stack(frames)


def demonstrations(kind, cache):
    path = Path(os.environ["HOTLOOP_TEST_DATA"], "diffusion_policy/pusht_states.zarr.zip")
    dataset = hl.load_dataset(path, ENV, obs_keys=["state"])
    if kind == "states":
        return dataset
    states, action = dataset.slots[:2]
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache, drawn(states))
    pixels, ends = np.load(cache), np.cumsum(dataset.episode_lengths + 1)
    episodes = [
        {"observations": {"pixels": pixels[a:b], "agent_pos": states[a:b, :2]}, "actions": action[a : b - 1]}
        for a, b in zip([0, *ends[:-1]], ends, strict=True)
    ]
    env = make(kind)
    return hl.OfflineDataset.from_episodes(
        episodes, observation_space=env.observation_space, action_space=env.action_space
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=OBSERVATIONS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=30_000)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--episode-seed", type=int, default=EVALUATION_SEED)
    parser.add_argument("--changes", type=ast.literal_eval, default={}, help="such as \"{'resnet': (32, 64)}\"")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("runs/pusht"), help="for the images and the policies")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dataset, scores = demonstrations(args.kind, args.folder / "images.npy"), []
    clock = time.process_time if args.device == "cpu" else time.perf_counter
    options = {"device": args.device, "precision": args.precision, "compile": not args.no_compile}
    for seed in args.seeds:
        start = clock()
        trainer = hl.Trainer(None, hl.FMQ.imitation(**args.changes), dataset=dataset, seed=seed, **options)
        trainer.pretrain(args.updates)
        minutes = (clock() - start) / 60
        trainer.policy.save(args.folder / f"{args.kind}-{seed}")
        played = hl.evaluate(trainer.policy, partial(make, args.kind), args.episodes, seed=args.episode_seed)
        scores.append(played.mean_return)
        print(f"Seed {seed}: {scores[-1]:.3f}, and {played.success_rate:.0%} solved, in {minutes:.1f} min.", flush=True)
    print(f"| {args.kind} | {statistics.median(scores):.3f} | {', '.join(f'{x:.3f}' for x in scores)} |")


if __name__ == "__main__":
    main()
