from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space
from toys import MIXED_ACTIONS, NESTED, Anything, random_play, small_bc, small_dqn, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop.errors import SettingError
from hotloop.trees import tree_items

onnxruntime = pytest.importorskip("onnxruntime")

FAR_FROM_STANDARD = Box(40, 60, (3,))
ARM = Box(np.float32([[2, -10]]), np.float32([[6, 0]]))


def trained(algorithm, *spaces, steps=32, **options):
    run = trainer(partial(Anything, *spaces, pay=lambda obs, action: 1.0, **options), algorithm, num_envs=2)
    run.train(steps)
    for weights in run.policy.controller.parameters():  # so that the actions depend on the observation
        weights.data += 0.1 * torch.randn(weights.shape, generator=torch.Generator().manual_seed(0))
    return run.policy


def exported(policy, folder):
    policy.export_onnx(path := folder / "my [policy] é.onnx")
    assert list(folder.iterdir()) == [path] and str(Path(hl.__file__).parent).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path.read_bytes())
    assert {value.shape[0] for value in session.get_inputs() + session.get_outputs()} == {"batch"}
    return session


def observations(policy, rows, seed):
    space = batch_space(policy.observation_space, rows)
    space.seed(seed)
    return space.sample()


def run(session, inputs):
    feed = {x.name: inputs[x.name] for x in session.get_inputs()}
    feed = {name: np.float32(x) if x.dtype == np.float64 else x for name, x in feed.items()}
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feed), strict=True))


def assert_plays_alike(policy, session, masked=False):
    rng, seen = np.random.default_rng(0), set()
    for rows in (1, 7):
        policy.reset()
        dtypes = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
        carries = [x for x in session.get_inputs() if x.name.startswith("carry")]
        carry = {x.name: np.zeros((rows, *x.shape[1:]), dtypes[x.type]) for x in carries}
        for step in range(5):
            obs, first = observations(policy, rows, step), rng.random(rows) < (0.3 if step else 1)
            legal = rng.random((rows, 4)).argsort() < 2 if masked else None
            outputs = run(session, dict(tree_items({"obs": obs, "legal": legal, "first": first})) | carry)
            carry = {name: outputs[f"next_{name}"] for name in carry}
            for name, expected in tree_items(policy.act_batch(obs, legal, first=first), "action"):
                np.testing.assert_allclose(outputs[name], expected, atol=1e-4, strict=True)
                seen.add(str(expected[0]))
    assert len(seen) > 1


def test_dqn_with_images_stacked_frames_and_masks(tmp_path):
    policy = trained(small_dqn(frame_stack=2, quantiles=3), NESTED, Discrete(4, start=0), steps=8, masked=True)
    assert_plays_alike(policy, exported(policy, tmp_path), masked=True)


@pytest.mark.parametrize("masked", [False, True])
def test_bc_with_stacked_frames_and_either_masks_or_every_kind_of_action(masked, tmp_path):
    actions = Discrete(4) if masked else Dict(mixed=MIXED_ACTIONS, unbounded=Box(50, np.inf, (2,)))
    env = partial(Anything, FAR_FROM_STANDARD, actions)
    run = trainer(partial(env, masked=masked), small_bc(frame_stack=2, lr=0.05), dataset=random_play(env))
    run.pretrain(5)
    assert_plays_alike(run.policy, exported(run.policy, tmp_path), masked)


def test_recurrent_ppo_with_every_kind_of_action_and_a_key_that_only_the_critic_sees(tmp_path):
    space = Dict(seen=FAR_FROM_STANDARD, secret=Discrete(3))
    policy = trained(small_ppo(recurrent=True, actor_keys=("seen",)), space, MIXED_ACTIONS)
    session = exported(policy, tmp_path)
    assert [x.name for x in session.get_inputs()] == ["obs/seen", "carry", "first"]
    assert_plays_alike(policy, session)


@pytest.mark.parametrize("n", [1, 8])
def test_a_flow_policy_gives_the_chunk_that_it_would_play_from_the_same_noise(tmp_path, n):
    algorithm = hl.FMQ(hidden=(16,), chunk=3, learning_starts=28, batch_size=4, capacity=100)
    policy = trained(algorithm, FAR_FROM_STANDARD, ARM).with_options(search=hl.flow.BestOfN(n))
    session = exported(policy, tmp_path)
    for rows in (1, 200):
        obs, player = observations(policy, rows, 0), policy.with_options(seed=5)
        noise = torch.randn(rows, n, 6, generator=torch.Generator().manual_seed(5)).numpy()
        played = np.stack([player.act_batch(obs) for _ in range(3)], 1)
        np.testing.assert_allclose(run(session, {"obs": obs, "noise": noise})["action"], played, atol=1e-4, strict=True)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("algorithm", "options", "cause"),
    [
        (hl.MPC(), {}, "MPC has no policy network"),
        (hl.FMQ(), {"search": hl.flow.BeamSearch()}, "BeamSearch cannot.*BestOfN"),
        (hl.PPO(), {"deterministic": False}, "deterministic=True"),
        (hl.PPO(encoder=lambda space: Branching()), {}, "your own encoder"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, algorithm, options, cause):
    policy = trainer("Pendulum-v1", algorithm).policy.with_options(**options)
    with pytest.raises(SettingError, match=cause):
        policy.export_onnx(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


class Reshaping(torch.nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


@pytest.mark.parametrize("settings", [{"frame_stack": 2}, {"recipe": "flash"}, {"encoder": lambda space: Reshaping()}])
def test_sac_also_with_an_encoder_that_calls_len(tmp_path, settings):
    policy = trained(small_sac(**settings), FAR_FROM_STANDARD if "recipe" not in settings else Box(-1, 1, (3,)), ARM)
    assert_plays_alike(policy, exported(policy, tmp_path))
