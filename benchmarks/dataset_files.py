"""Made-up datasets in every format that hotloop reads, for the loading benchmark and the fuzzer."""

import json
import warnings

import h5py
import numpy as np
from gymnasium.spaces import Box, Dict

from hotloop.data import OfflineDataset

ACTIONS = Box(-1, 1, (6,))


def layouts(episodes, steps):
    """For each single-file format, its name, suffix and arrays, at HalfCheetah's sizes."""
    rng, rows = np.random.default_rng(0), episodes * steps
    seen = rng.standard_normal((episodes, steps + 1, 17), np.float32)
    obs, next_obs = seen[:, :-1].reshape(rows, -1), seen[:, 1:].reshape(rows, -1)
    action, reward = rng.random((rows, 6), np.float32) * 2 - 1, rng.random(rows, np.float32)
    ends, never = np.arange(rows) % steps == steps - 1, np.zeros(rows, bool)
    flat = {"observations": obs, "actions": action, "rewards": reward}

    def per_episode(pattern, arrays):
        parts = {key: np.split(values, episodes) for key, values in arrays.items()}
        return {pattern.format(key=key, i=i): parts[key][i] for i in range(episodes) for key in parts}

    yield "D4RL", "hdf5", flat | {"terminals": never, "timeouts": ends, "next_observations": next_obs}
    yield "d3rlpy-old", "h5", flat | {"terminals": never, "episode_terminals": ends}
    endings = {f"terminated_{i}": np.array(i % 2 == 0) for i in range(episodes)}
    yield "d3rlpy", "h5", per_episode("{key}_{i}", flat) | endings | {"num_episodes": np.array(episodes)}
    demos = {"obs/state": obs, "next_obs/state": next_obs, "actions": action, "rewards": reward, "dones": ends}
    yield "robomimic", "hdf5", per_episode("data/demo_{i}/{key}", demos)
    yield "OGBench", "npz", {"observations": obs, "actions": action, "terminals": ends}
    yield (
        "Stable-Baselines",
        "npz",
        {"obs": obs, "actions": action, "rewards": reward, "episode_starts": np.roll(ends, 1)},
    )
    bounds = {"indices": np.arange(1, episodes) * steps, "terminal": np.ones(episodes, bool)}
    yield "imitation", "npz", {"obs": seen.reshape(-1, 17), "acts": action, "rews": reward} | bounds


def write(path, arrays, compressed=False):
    if path.suffix == ".npz":
        (np.savez_compressed if compressed else np.savez)(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, compression="gzip" if compressed and values.ndim else None)
    return path


def minari_episodes(episodes, steps, images=False):
    """The episodes, and their observation space."""
    rng, state = np.random.default_rng(0), Box(-np.inf, np.inf, (17,))

    def episode():
        obs, last = rng.standard_normal((steps + 1, 17), np.float32), np.arange(steps) == steps - 1
        if images:
            obs = {"camera": rng.integers(256, size=(steps + 1, 32, 32), dtype=np.uint8), "state": obs}
        rows = {"actions": rng.random((steps, 6), np.float32) * 2 - 1, "rewards": rng.random(steps, np.float32)}
        return rows | {"observations": obs, "terminations": np.zeros(steps, bool), "truncations": last}

    space = Dict(camera=Box(0, 255, (32, 32), np.uint8), state=state) if images else state
    return [episode() for _ in range(episodes)], space


def write_minari(folder, episodes, space, storage):
    """Written by the minari package in the `storage` given, or by hotloop if that is "saved"."""
    if storage == "saved":
        OfflineDataset.from_episodes(episodes, observation_space=space, action_space=ACTIONS).save(folder)
        return folder
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):
        store = MinariStorage.new(folder / "data", space, ACTIONS, data_format=storage)
        store.update_episodes([EpisodeBuffer(**episode) for episode in episodes])
        store.update_metadata({"env_spec": json.dumps({"id": "HalfCheetah-v5", "max_episode_steps": 1000})})
    return folder
