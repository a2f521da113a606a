"""Random spaces, dtypes and orders of keys, through training, saving, loading and exporting.

Each case must give the same actions all the way, or be refused with one of hotloop's errors before its first step.
"""

import argparse
import collections
import importlib
import random
import tempfile
import traceback
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import hotloop as hl
from hotloop.spaces.structure import space_tree, storage_dtype
from hotloop.trees import tree_items, tree_map

SHAPES = [
    (),
    (1,),
    (3,),
    (5,),
    (2, 3),
    (7, 7, 3),
    (6, 7, 2),
    (4, 10, 10),
    (2, 64, 3),
    (36, 36),
    (36, 40, 3),
    (1, 36, 36),
]
FLOATS, WHOLE = [np.float32, np.float32, np.float64, np.float16], [np.int8, np.int16, np.int32, np.int64, np.uint8]
KEYS = ["a", "b", "Z", "goal", "a.b", "left/arm", "größe", "0", "forward"]
SMALL = {"hidden": (8,), "batch_size": 4, "learning_starts": 6, "capacity": 40, "updates_per_step": 0.5}


def random_leaf(rng, for_actions):
    kind = rng.choice(["floats", "floats", "categories", "several", "flags", *["whole", "pixels"] * (not for_actions)])
    shape = rng.choice(SHAPES[:5] if for_actions or rng.random() < 0.7 else SHAPES)
    if kind == "floats":
        low, high = rng.choice([(-1, 1), (0, 255), (-3, 20), (1000, 1008), *[(-np.inf, np.inf)] * (not for_actions)])
        return Box(low, high, shape, rng.choice(FLOATS))
    if kind == "whole":
        dtype = rng.choice([*WHOLE, np.uint16, np.uint32, np.bool_])
        return Box(0, 1 if dtype is np.bool_ else 9, shape, dtype)
    if kind == "pixels":
        return Box(0, 255, rng.choice(SHAPES[5:]), np.uint8)
    if kind == "categories":
        return Discrete(rng.randint(1, 5), start=rng.choice([0, 0, -2, 7]))
    shape = rng.choice(SHAPES[1:5])
    if kind == "flags":
        return MultiBinary(shape)
    return MultiDiscrete(np.full(shape, rng.randint(2, 4)), rng.choice(WHOLE), start=np.full(shape, rng.choice([0, 3])))


def random_space(rng, for_actions=False, depth=2):
    if not depth or rng.random() < 0.45:
        return random_leaf(rng, for_actions)
    parts = [random_space(rng, for_actions, depth - 1) for _ in range(rng.randint(1, 3))]
    return Tuple(parts) if rng.random() < 0.3 else Dict(list(zip(rng.sample(KEYS, len(parts)), parts, strict=True)))


def reordered(rng, space):
    if isinstance(space, Dict):
        return Dict([(key, reordered(rng, space[key])) for key in rng.sample(list(space), len(space))])
    return Tuple([reordered(rng, part) for part in space]) if isinstance(space, Tuple) else space


def random_case(rng):
    """An algorithm and two spaces. One case in ten has actions that may not suit the algorithm."""
    stack, push = rng.choice([1, 1, 2]), Box(-2, 3, rng.choice(SHAPES[:5]), rng.choice(FLOATS))
    choice = Discrete(rng.randint(2, 4), start=rng.choice([0, -1]))
    algorithm, actions = rng.choice(
        [
            (hl.DQN(frame_stack=stack, **SMALL), choice),
            *[(hl.PPO(hidden=(8,), rollout_steps=4, minibatch_size=8, epochs=1), random_space(rng, True))] * 2,
            (hl.SAC(frame_stack=stack, **SMALL), push),
            (hl.FMQ(candidates=2, **SMALL), push),
            (hl.MPC(horizon=2, population=4, elites=2, iterations=1, ensemble=2, **SMALL), rng.choice([push, choice])),
        ]
    )
    return algorithm, random_space(rng), random_space(rng, True) if rng.random() < 0.1 else actions


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.time += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.time == 4, {}


def named(tree, root):
    return {name: np.asarray(x, np.float64) for name, x in tree_items(tree, root)}


def assert_close(found, wanted, action_space, tolerance):
    assert found.keys() == wanted.keys()
    for (name, x), (_, leaf) in zip(wanted.items(), tree_items(space_tree(action_space)), strict=True):
        allowed = 2e-3 if leaf.dtype == np.float16 else tolerance
        np.testing.assert_allclose(found[name], x, rtol=allowed, atol=10 * allowed)


def exported_action(policy, obs, file):
    policy.export_onnx(file)
    session = importlib.import_module("onnxruntime").InferenceSession(file)
    spaces = space_tree(policy.observation_space)
    stored = tree_map(lambda leaf, x: torch.tensor(np.array(x, float)).to(storage_dtype(leaf))[None], spaces, obs)
    feed = {name: x.numpy() for name, x in tree_items(stored, "obs")}
    feed |= {name: x.numpy() for name, x in tree_items(policy.controller.initial_carry(1), "carry")}
    feed["first"] = np.ones(1, bool)
    if noise := policy.controller.export_noise(True):
        feed["noise"] = torch.randn(1, *noise, generator=torch.Generator().manual_seed(0)).numpy()
    outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    actions = zip(session.get_outputs(), outputs, strict=True)
    return {each.name: np.float64(x[0, 0] if noise else x[0]) for each, x in actions if each.name.startswith("action")}


def outcome(seed, folder, exports=True):
    """Raises if the case goes wrong."""
    rng = random.Random(seed)
    algorithm, observations, actions = random_case(rng)
    options = {"num_envs": 2, "total_steps": 24, "device": "cpu", "progress": False}
    try:
        trainer = hl.Trainer(lambda: Noise(observations, actions), algorithm, **options)
    except hl.HotloopError as error:
        return f"refused: {type(error).__name__}"
    trainer.train(16)
    trainer.save(folder / "run")
    trainer.policy.save(folder / "policy")
    others = reordered(rng, observations), reordered(rng, actions)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This run will not repeat")  # the order of keys changes `sample`
        resumed = hl.Trainer.load(folder / "run", lambda: Noise(*others))
    others[0].seed(seed)
    obs, loaded = others[0].sample(), hl.load_policy(folder / "policy", device="cpu")
    wanted = named(trainer.policy.with_options(seed=0).act(obs), "action")
    np.testing.assert_equal(named(resumed.policy.with_options(seed=0).act(obs), "action"), wanted)
    # An optimiser keeps all weights in one block, and a product can round differently at another address.
    np.testing.assert_equal(
        named(loaded.controller.state_dict(), ""), named(trainer.policy.controller.state_dict(), "")
    )
    assert_close(named(loaded.with_options(seed=0).act(obs), "action"), wanted, loaded.action_space, 1e-6)
    resumed.train()
    resumed.evaluate(1)
    if not exports or isinstance(algorithm, hl.MPC):
        return "equal, not exported"
    found = exported_action(loaded, obs, folder / "policy.onnx")
    assert_close(found, wanted, loaded.action_space, 1e-4)
    return "equal"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--export-every", type=int, default=1, help="exporting takes most of the time")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("error", hl.HotloopWarning)
    counts = collections.Counter()
    for seed in range(args.first, args.first + args.cases):
        with tempfile.TemporaryDirectory() as folder:
            try:
                counts[outcome(seed, Path(folder), seed % args.export_every == 0)] += 1
            except Exception:
                counts["wrong"] += 1
                print(f"Case {seed}: {random_case(random.Random(seed))[1:]}\n{traceback.format_exc(-3)}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
