"""Sample + priority update in processor time on one thread, beside cpprb and Tianshou; and the replay's memory."""

import time

import gymnasium as gym
import numpy as np
import torch
from timing import machine, microseconds_per_call, pin_to_one_core

import hotloop as hl

ROWS = 2**20
BATCHES = (32, 256, 4096)
rng = np.random.default_rng(0)


def random_rows(count):
    return {
        "obs": rng.random((count, 16), dtype=np.float32),
        "next_obs": rng.random((count, 16), dtype=np.float32),
        "action": rng.integers(4, size=count),
        "reward": rng.random(count, dtype=np.float32),
        "done": rng.random(count) < 0.01,
    }


def filled_replay(capacity, device="cpu"):
    rows = random_rows(min(capacity, ROWS))
    replay = hl.PrioritizedReplay(capacity, {name: x[0] for name, x in rows.items()}, device=device, seed=0)
    for _ in range(max(1, capacity // ROWS)):
        replay.add(rows)
    replay.update_priorities(np.arange(capacity), rng.random(capacity))
    return replay


def hotloop_step(capacity):
    replay = filled_replay(capacity)
    return lambda batch, errors: replay.update_priorities(replay.sample(batch), errors["torch"])


def cpprb_step():
    from cpprb import PrioritizedReplayBuffer

    rows = random_rows(ROWS)
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in rows.items()}
    replay = PrioritizedReplayBuffer(ROWS, fields, alpha=0.6, eps=1e-6)
    replay.add(**rows, priorities=rng.random(ROWS))
    return lambda batch, errors: replay.update_priorities(replay.sample(batch, beta=0.4)["indexes"], errors["numpy"])


def tianshou_step():
    from tianshou.data import Batch, PrioritizedReplayBuffer

    rows, replay = random_rows(ROWS), PrioritizedReplayBuffer(ROWS, alpha=0.6, beta=0.4)
    flags = {"terminated": rows["done"], "truncated": np.zeros(ROWS, bool), "done": rows["done"]}
    replay.set_batch(Batch(obs=rows["obs"], obs_next=rows["next_obs"], act=rows["action"], rew=rows["reward"], **flags))
    replay._size = ROWS  # Tianshou adds one row per call, and a million calls take minutes
    replay.update_weight(np.arange(ROWS), rng.random(ROWS))
    return lambda batch, errors: replay.update_weight(replay.sample(batch)[1], errors["numpy"])


def compare_speed():
    steps = {"hotloop": hotloop_step(ROWS), "cpprb": cpprb_step(), "Tianshou": tianshou_step()}
    steps["tenfold"] = hotloop_step(10 * ROWS)
    print("| Batch | hotloop µs | cpprb µs | Tianshou µs | Against the faster | Cost with ten times the rows |")
    print("|---|---|---|---|---|---|")
    for batch in BATCHES:
        values = rng.random(batch, dtype=np.float32)
        errors = {"numpy": values, "torch": torch.from_numpy(values)}
        calls = {
            name: lambda step=step, batch=batch, errors=errors: step(batch, errors) for name, step in steps.items()
        }
        taken = microseconds_per_call(calls, max(20, 16_000 // batch), clock=time.process_time)
        ours, cpprb, tianshou, tenfold = taken.values()
        ratios = f"{min(cpprb, tianshou) / ours:.2f} | {tenfold / ours:.2f}"
        print(f"| {batch} | {ours:.0f} | {cpprb:.0f} | {tianshou:.0f} | {ratios} |")


def stored_bytes(replay):
    return sum(tensor.nbytes for tensor in replay.state_dict().values())


def measure_memory():
    fields = sum(x.nbytes for x in random_rows(ROWS).values())
    print(f"Beyond the fields: {(stored_bytes(filled_replay(ROWS)) - fields) / ROWS:.2f} bytes a row")
    frame, count = gym.spaces.Box(0, 255, (3, 72, 128), np.uint8), 100_000
    replay = hl.TransitionReplay(count, frame, gym.spaces.Discrete(4), num_envs=8, frame_stack=4, device="cpu")
    print(f"{count:,} Doom frames, stack 4: {stored_bytes(replay) / (count * frame.low.nbytes):.4f} times their bytes")


if __name__ == "__main__":
    pin_to_one_core()
    print(machine())
    compare_speed()
    measure_memory()
