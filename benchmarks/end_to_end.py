"""Training speed on CartPole beside other libraries, at equal settings. A CPU race has one core, and processor time."""

import argparse
import importlib
import time
from functools import partial

import torch
from timing import machine, microseconds_per_call, pin_to_one_core

import hotloop as hl

ENV = "CartPole-v1"
RUN = 10**6  # what the schedules follow
SHARED_DQN = {"gamma": 0.99, "learning_starts": 1000}
SHARED_PPO = {"gamma": 0.99, "gae_lambda": 0.95}
HEADER = "| Task | Library | Steps a second | Against the first | First turn, s |\n|---|---|---|---|---|"


def our_dqn(batch_size=64, prioritized=False):
    return hl.DQN(
        **SHARED_DQN,
        max_grad_norm=10.0,  # Stable-Baselines3's default; SBX does not clip
        batch_size=batch_size,
        lr=1e-3,
        lr_decay=False,
        hidden=(256, 256),
        layer_norm=False,
        normalize_observations=False,
        capacity=100_000,
        updates_per_step=0.25,
        target_interval=100,
        huber_delta=1.0,
        epsilon_fraction=0.0,
        n_step=1,
        double=False,
        dueling=False,
        prioritized=prioritized,
    )


def their_dqn(device, batch_size=64, package="stable_baselines3"):
    return importlib.import_module(package).DQN(
        "MlpPolicy",
        ENV,
        **SHARED_DQN,
        batch_size=batch_size,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": [256, 256]},
        buffer_size=100_000,
        train_freq=4,
        target_update_interval=400,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        device=device,
        seed=0,
    )


def our_ppo():
    return hl.PPO(
        **SHARED_PPO,
        lr=3e-4,
        lr_decay=False,
        rollout_steps=128,
        epochs=4,
        minibatch_size=128,
        hidden=(64, 64),
        normalize_observations=False,
        normalize_returns=False,
    )


def their_ppo(device, package="stable_baselines3"):
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(ENV, 8, seed=0)
    sizes = {"n_steps": 128, "n_epochs": 4, "batch_size": 128}
    return importlib.import_module(package).PPO("MlpPolicy", envs, **SHARED_PPO, **sizes, device=device, seed=0)


def race(name, turns, steps, device, rounds):
    """Each contestant takes `steps` steps in a turn. The first turn, which compiles, is timed apart."""
    first = {}
    for contestant, learn in turns.items():
        start = time.perf_counter()
        learn(steps)
        first[contestant] = time.perf_counter() - start
    clock = time.process_time if device == "cpu" else time.perf_counter
    times = microseconds_per_call({k: partial(learn, steps) for k, learn in turns.items()}, 1, rounds, device, clock)
    for contestant, taken in times.items():
        ratio = next(iter(times.values())) / taken
        yield f"| {name} | {contestant} | {steps / taken * 1e6:,.0f} | {ratio:.2f} | {first[contestant]:.0f} |"


def table(device, rounds, all_peers=False, sbx=False):
    peers = importlib.import_module("peers") if all_peers else None
    yield HEADER
    for name, settings, their_model, steps in (
        ("DQN", our_dqn(), their_dqn, 1200),
        ("PPO", our_ppo(), their_ppo, 10_240),
    ):
        build = partial(hl.Trainer, ENV, settings, total_steps=RUN, device=device, progress=False)
        turns = {"Stable-Baselines3": partial(their_model(device).learn, reset_num_timesteps=False)}
        turns |= {"hotloop": build().train, "hotloop, compiled": build(compile=True).train}
        turns |= {"SBX": partial(their_model(device, package="sbx").learn, reset_num_timesteps=False)} if sbx else {}
        turns |= getattr(peers, name.lower())(ENV) if peers else {}
        yield from race(name, turns, steps, device, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--all-peers", action=argparse.BooleanOptionalAction, default=True, help="TorchRL and Tianshou")
    args = parser.parse_args()
    on_cpu = args.device == "cpu"
    pin_to_one_core() if on_cpu else torch.set_num_threads(1)
    print(machine(args.device))
    for line in table(args.device, args.rounds, args.all_peers and on_cpu, sbx=on_cpu):
        print(line, flush=True)
