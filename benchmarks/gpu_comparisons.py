"""The third stage of gpu.py: beside Stable-Baselines3 if it is installed, beside eager, and between precisions."""

import importlib.util
import statistics
from functools import partial

import end_to_end as race
import torch
from learning import EVALUATION_SEED
from replay import ROWS, filled_replay

import hotloop as hl

PEER = "Stable-Baselines3"
HAS_PEER = importlib.util.find_spec("stable_baselines3") is not None


def end_to_end(target):
    tasks = {"DQN": (race.our_dqn(), 1, race.their_dqn, 1200), "PPO": (race.our_ppo(), 8, race.their_ppo, 3072)}
    yield race.HEADER
    for name, (settings, num_envs, their_model, steps) in tasks.items():
        build = partial(target.trainer, race.ENV, settings, num_envs=num_envs, total_steps=race.RUN)
        turns = {PEER: partial(their_model(target.device).learn, reset_num_timesteps=False)} if HAS_PEER else {}
        turns["hotloop"] = build().train
        if target.is_card:
            turns["hotloop, compiled"] = build(compile=True).train
        yield from race.race(name, turns, target.size(steps, 1024), target.device, rounds=target.size(3, 1))


def precision(target):
    """Learning with the defaults for many environments, on a task that they were not chosen on."""
    yield "| PPO on 1,024 Acrobots | Median | Seeds |\n|---|---|---|"
    for name in ("float32", "tf32", "bfloat16"):
        scores = []
        for seed in range(target.size(3, 1)):
            options = {"num_envs": target.size(1024, 8), "seed": seed, "precision": name}
            with target.trainer("hotloop/Acrobot-v1", target.size(hl.PPO(), hl.PPO(epochs=1)), **options) as trainer:
                trainer.train(target.size(3 * 10**6, 1024))
                scores.append(trainer.evaluate(50, seed=EVALUATION_SEED).mean_return)
        yield f"| {name} | {statistics.median(scores):.1f} | {', '.join(f'{x:.1f}' for x in scores)} |"


def update(target):
    steps, graphs, trainers = {}, [], []
    if HAS_PEER:
        from stable_baselines3.common.logger import Logger

        theirs = race.their_dqn(target.device, batch_size=256).learn(1040)
        theirs.set_logger(Logger(None, []))
        steps[f"{PEER} (uniform replay)"] = partial(theirs.train, 1, 256)
    ours = {
        "Prioritized": race.our_dqn(batch_size=256, prioritized=True),
        "Prioritized, double, dueling, 5-step, LayerNorm": hl.DQN(hidden=(256, 256), batch_size=256),
    }
    for name, settings in ours.items():
        trainer = target.trainer(race.ENV, settings, total_steps=race.RUN)
        trainer.train(1040)
        steps[name] = trainer.engine.mode.prepare(trainer.agent.update)
        graphs.append(steps[name])
        trainers.append(trainer)  # a graph does not keep its agent alive
    times = target.microseconds(steps, 200)
    yield "| DQN update, 256 x 256, batch 256 | µs | Against the first |\n|---|---|---|"
    for name, taken in times.items():
        yield f"| {name} | {taken:.0f} | {next(iter(times.values())) / taken:.1f} |"
    yield from target.profiles(graphs)


def replay(target):
    rows = target.size(ROWS, 2**12)
    memory, graphs = filled_replay(rows, target.device), []

    def step(errors):
        memory.update_priorities(memory.sample(len(errors)), errors)

    yield f"| Sample + priority update, {rows:,} rows | Captured µs | Eager µs |\n|---|---|---|"
    for batch in (32, 256, 4096):
        eager = partial(step, torch.rand(batch, device=target.device))
        graphs.append(target.graph_type(eager))
        graphs[-1].name = f"Batch {batch}"
        times = target.microseconds({"captured": graphs[-1], "eager": eager}, 200)
        yield f"| Batch {batch} | {times['captured']:.1f} | {times['eager']:.0f} |"
    yield from target.profiles(graphs)
