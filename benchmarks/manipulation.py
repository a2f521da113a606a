"""Fine-tuning with `hl.FMQ()` from 50 demonstrations of a Meta-World task: success over 50 episodes, as it goes on.

Success is Meta-World's own, at any step of the episode. The one-step score is given wherever the policy searches.
"""

import argparse
import time
import warnings
from functools import partial

import torch
from learning import EVALUATION_SEED
from metaworld_tasks import Task, demonstrations

import hotloop as hl

PRETRAIN_UPDATES = 10_000


class Scorer:
    """A policy that has not changed would repeat its episodes exactly, so they are not played again."""

    def __init__(self, env, episodes, seed):
        self.play, self.weights, self.found = partial(hl.evaluate, env=env, episodes=episodes, seed=seed), None, {}

    def __call__(self, policy):
        weights = torch.nn.utils.parameters_to_vector(policy.controller.actor.parameters())
        if self.weights is None or not torch.equal(weights, self.weights):
            self.weights, self.found = weights, self.play(policy.with_options(search=hl.flow.BestOfN(1)))
        if policy.controller.way_of_acting() == hl.flow.BestOfN(1):
            return str(self.found)
        return f"searching, {self.play(policy)}; in one step, {self.found}"


def fine_tune(args, seed):
    make, start = partial(Task, args.task, args.sensor_noise), time.process_time()
    dataset = demonstrations(args.task, seed, speed=args.speed, sensor_noise=args.sensor_noise)
    options = {"total_steps": args.steps, "log_every": args.every, "compile": args.compile, "progress": False}
    trainer = hl.Trainer(
        make, hl.FMQ.imitation() if args.imitation else hl.FMQ(), dataset=dataset, seed=seed, **options
    )
    score = Scorer(make(), args.episodes, args.episode_seed)
    trainer.pretrain(PRETRAIN_UPDATES)
    print(f"Seed {seed}, offline: {score(trainer.policy)}", flush=True)
    while trainer.steps < args.steps and not args.imitation:
        row = trainer.train(args.every)
        practice = f"{row['success_once_rate']:.0%} in practice, with a return of {row['episode_return']:.0f}"
        trials = f"radius {row['trust_radius']:.3f}, {row['promotions']:.0f} kept, {row['falls']:.0f} falls"
        print(f"Seed {seed}, {trainer.steps:,} steps: {score(trainer.policy)} ({practice}; {trials})", flush=True)
    print(f"Seed {seed} took {time.process_time() - start:.0f} CPU seconds.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="such as pick-place-v3")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--speed", type=float, default=1.0, help="multiplies the expert's arm moves")
    parser.add_argument("--sensor-noise", type=float, default=0.0)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--every", type=int, default=1000, help="steps between scores")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--episode-seed", type=int, default=EVALUATION_SEED)
    parser.add_argument("--imitation", action="store_true", help="only pretrain, with hl.FMQ.imitation()")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", hl.HotloopWarning)  # of falls, which each line counts
    for seed in args.seeds:
        fine_tune(args, seed)


if __name__ == "__main__":
    main()
