"""Race hl.PPO.rsl_rl() against rsl_rl on an mjlab task: how long does each take to reach rsl_rl's final return?

    python benchmarks/mjlab_race.py race.json
    python benchmarks/mjlab_race.py race.json --device cpu --num-envs 8 --rollouts 2 --episode-seconds 0.2

The second only rehearses. Both libraries get the task's own rsl_rl settings, TF32 products as in mjlab's training
script, a folder to log into, and a process of their own. The simulator scores the episodes, in the same way for both.
The clock starts once it is built, and so includes building the learner and capturing its graphs.
"""

import argparse
import json
import math
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import torch
from timing import machine

import hotloop as hl

WINDOW = 1 / 20  # the share of a run's rollouts over whose episodes a return is averaged


def scored_simulator(args, seed, rollout_steps):
    """Its `curve` gets (seconds, sum of returns, episodes) for each rollout."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    class Scored(ManagerBasedRlEnv):
        def begin(self):
            self.returns = torch.zeros(self.num_envs, device=self.device)
            self.sums = torch.zeros(2, dtype=torch.float64, device=self.device)
            self.curve, self.steps, self.began = [], 0, time.perf_counter()

        def step(self, action):
            _, reward, terminated, truncated, _ = results = super().step(action)
            ended = terminated | truncated
            self.returns += reward
            self.sums += torch.stack([torch.where(ended, self.returns, 0).sum(), ended.sum()])
            self.returns.masked_fill_(ended, 0)
            self.steps += 1
            if self.steps % rollout_steps == 0:
                total, episodes = self.sums.tolist()  # which waits for the device, so the clock is read after it
                self.curve.append((time.perf_counter() - self.began, total, episodes))
                self.sums.zero_()
            return results

    config = load_env_cfg(args.task)
    config.scene.num_envs, config.seed = args.num_envs, seed
    config.episode_length_s = args.episode_seconds or config.episode_length_s
    simulator = Scored(config, args.device)
    # Warp loads its kernels as they are first used, and may have to compile them.
    simulator.reset()
    ManagerBasedRlEnv.step(simulator, torch.zeros(simulator.action_space.shape, device=args.device))
    simulator.common_step_counter = 0
    return simulator


def train_rsl_rl(simulator, settings, args, seed, folder):
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.utils.torch import configure_torch_backends

    configure_torch_backends()
    config = asdict(settings) | {"seed": seed, "logger": "tensorboard", "upload_model": False}
    runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(simulator), config, folder, args.device)
    runner.learn(args.rollouts, init_at_random_ep_len=True)


def train_hotloop(simulator, settings, args, seed, folder):
    theirs, steps = settings.algorithm, settings.num_steps_per_env * args.num_envs
    algorithm = hl.PPO.rsl_rl(
        actor_keys=tuple(settings.obs_groups["actor"]),
        critic_keys=tuple(settings.obs_groups["critic"]),
        hidden=tuple(settings.actor.hidden_dims),
        critic_hidden=tuple(settings.critic.hidden_dims),
        activation=settings.actor.activation,
        normalize_observations=settings.actor.obs_normalization,
        initial_std=settings.actor.distribution_cfg["init_std"],
        std_type=settings.actor.distribution_cfg["std_type"],
        rollout_steps=settings.num_steps_per_env,
        epochs=theirs.num_learning_epochs,
        minibatches=theirs.num_mini_batches,
        lr=theirs.learning_rate,
        adaptive_kl=theirs.desired_kl if theirs.schedule == "adaptive" else None,
        gamma=theirs.gamma,
        gae_lambda=theirs.lam,
        clip=theirs.clip_param,
        value_clip=theirs.clip_param if theirs.use_clipped_value_loss else None,
        entropy_bonus=theirs.entropy_coef,
        value_weight=theirs.value_loss_coef,
        max_grad_norm=theirs.max_grad_norm,
    )
    logging = {"run_dir": folder, "log_every": steps, "log_info": ("log",), "progress": False}
    with hl.Trainer(simulator, algorithm, device=args.device, seed=seed, precision="tf32", **logging) as trainer:
        trainer.train(args.rollouts * steps)


CONTESTANTS = {"rsl_rl": train_rsl_rl, "hotloop": train_hotloop}


def curve_of(name, args, seed):
    from mjlab.tasks.registry import load_rl_cfg

    settings = load_rl_cfg(args.task)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        simulator = scored_simulator(args, seed, settings.num_steps_per_env)
        simulator.begin()
        CONTESTANTS[name](simulator, settings, args, seed, folder)
    return simulator.curve


def mean_returns(curve):
    """(seconds, the mean return of the latest window's episodes), for each whole window that has any."""
    size = math.ceil(WINDOW * len(curve))
    for end in range(size, len(curve) + 1):
        seconds, totals, episodes = zip(*curve[end - size : end], strict=True)
        if sum(episodes):
            yield seconds[-1], sum(totals) / sum(episodes)


def compare(curves):
    """A line for each contestant. rsl_rl too is timed to when it first reaches its final return."""
    returns = {name: list(mean_returns(curve)) for name, curve in curves.items()}
    if not all(returns.values()):
        yield "no episode has ended, so there is nothing to compare. Give more --rollouts."
        return
    target = returns["rsl_rl"][-1][1]
    for name, own in returns.items():
        seconds = next((seconds for seconds, mean in own if mean >= target), None)
        when = f"never reaches {target:.3g}" if seconds is None else f"reaches {target:.3g} after {seconds:.1f} s"
        yield f"{name} {when}, and ends at {own[-1][1]:.3g} after {curves[name][-1][0]:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="where the curves go, as JSON")
    parser.add_argument("--task", default="Mjlab-Velocity-Flat-Unitree-Go1")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--rollouts", type=int, default=300, help="of each library")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--episode-seconds", type=float, help="a time limit in the place of the task's")
    args = parser.parse_args()
    if min(args.num_envs, args.rollouts) < 1:
        parser.error("--num-envs and --rollouts must be at least 1.")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("Torch sees no CUDA device. --help shows how to rehearse on the CPU.")
    where = machine(torch.device(args.device).type)
    record = {"version": 1, "machine": where, "options": vars(args) | {"file": str(args.file)}, "curves": {}}
    args.file.write_text(json.dumps(record))  # so that a bad path shows before the race
    print(f"{args.task} with {args.num_envs:,} robots for {args.rollouts:,} rollouts, on {where}", flush=True)
    for seed in args.seeds:
        curves = record["curves"][seed] = {}
        for name in CONTESTANTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                curves[name] = process.submit(curve_of, name, args, seed).result()
            args.file.write_text(json.dumps(record))
        print(*(f"seed {seed}: {line}" for line in compare(curves)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
