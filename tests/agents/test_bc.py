"""Behaviour cloning, for every kind of action."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch.nn import functional
from toys import MIXED_ACTIONS, Anything, assert_same, small_bc, snapshot, trainer

import hotloop as hl
from hotloop.errors import SettingError
from hotloop.nets import ActionDistribution
from hotloop.trees import tree_leaves, tree_map

THREE = Discrete(3)
UNBOUNDED = Box(-np.inf, np.inf, (2,))
HALF_BOUNDED = Box(np.float32([0, -1]), np.float32([np.inf, 1]))


def cloned(observation_space, action_space, expert, updates=150, episodes=20, env_options=None, **settings):
    env = partial(Anything, observation_space, action_space, **env_options or {})
    run = trainer(env, small_bc(**{"lr": 0.03, "batch_size": 64} | settings), dataset=hl.record(expert, env, episodes))
    run.pretrain(updates)
    return run


@pytest.mark.parametrize(
    ("space", "answers", "tolerance"),
    [
        (Discrete(4, start=-2), [1, -2, 0], 0),
        (MultiDiscrete([[2, 3]], start=[[5, 0]]), [[[5, 2]], [[6, 0]], [[6, 1]]], 0),
        (MultiBinary(2), [[0, 1], [1, 1], [0, 0]], 0),
        (Box(2, 6, (2,)), [[2, 6], [3, 5], [6, 2]], 0.05),
        (UNBOUNDED, [[9000, 1e-4], [9500, 3e-4], [8000, 2e-4]], np.array([10, 2e-6])),
        (HALF_BOUNDED, [[700, 0.5], [0, 0.5], [200, 0.5]], np.array([10, 0.05])),
    ],
    ids=["discrete", "multi-discrete", "flags", "box", "unbounded", "half-bounded"],
)
def test_it_learns_each_kind_of_action_in_its_own_units(space, answers, tolerance):
    answers = np.array(answers, space.dtype)
    policy = cloned(THREE, space, lambda obs: answers[obs]).policy
    for obs, answer in enumerate(answers):
        assert space.contains(action := policy.act(obs)) and (abs(action - answer) <= tolerance).all()


def test_it_learns_nested_actions_and_its_policy_survives_saving(tmp_path):
    MIXED_ACTIONS.seed(0)
    answers = [MIXED_ACTIONS.sample() for _ in range(3)]
    cloned(THREE, MIXED_ACTIONS, answers.__getitem__).policy.save(tmp_path)
    policy = hl.load_policy(tmp_path, device="cpu")
    for obs, answer in enumerate(answers):
        tree_map(partial(np.testing.assert_allclose, atol=0.1), policy.act(obs), answer)


def test_the_loss_is_cross_entropy_plus_half_the_squared_error():
    space = hl.spaces.ActionCodec(MIXED_ACTIONS, torch.device("cpu")).space
    space.seed(0)
    action = tree_map(lambda x: torch.as_tensor(np.asarray(x))[None], space.sample())
    distribution = ActionDistribution(space)
    outputs = torch.randn(1, distribution.size, generator=torch.Generator().manual_seed(0))
    *logits, flags, mean = outputs.split([3, 2, 3, 4, 5, 2, 2], 1)
    gear, grid, pressed, reach = tree_leaves(action)
    expected = sum(map(functional.cross_entropy, logits, [gear, *grid.T])) + 0.5 * (mean - reach).square().sum()
    expected += functional.binary_cross_entropy_with_logits(flags, pressed.float(), reduction="sum")
    assert_same(distribution.imitation_loss(outputs, action), expected[None], 1e-5)


def test_drawn_actions_are_spread_like_the_demonstrations():
    rng, rows = np.random.default_rng(0), np.zeros(4000, int)
    run = cloned(Discrete(1), Discrete(2), lambda obs: int(rng.random() < 0.25), episodes=200)
    assert run.policy.act(0) == 0
    assert run.policy.with_options(deterministic=False).act_batch(rows).mean() == pytest.approx(0.25, abs=0.05)
    run = cloned(Discrete(1), UNBOUNDED, lambda obs: np.float32(rng.normal([50, 0], [5, 0.01])), episodes=200)
    drawn = run.policy.with_options(deterministic=False).act_batch(rows)
    assert drawn.std(0) == pytest.approx([5, 0.01], rel=0.15) and drawn[:, 0].mean() == pytest.approx(50, abs=1)


def test_it_never_plays_an_illegal_action():
    demonstrations = hl.record(lambda obs: 3, partial(Anything, THREE), 2)
    run = trainer(partial(Anything, THREE, masked=True), small_bc(lr=0.1), dataset=demonstrations)
    run.pretrain(20)
    assert run.policy.act(0, [1, 1, 1, 1]) == 3 and run.policy.act(0, [0, 1, 0, 0]) == 1
    for policy in (run.policy, run.policy.with_options(deterministic=False)):
        assert run.evaluate(5, policy=policy).lengths.tolist() == [5] * 5  # the environment checks each action


def test_stacked_frames_are_the_same_in_learning_and_in_acting():
    """The expert names the observation before, and at an episode's start the first one."""
    seen = np.random.default_rng(0).integers(3, size=(40, 5))
    episodes = [{"observations": x, "actions": np.r_[x[0], x[:3]]} for x in seen]
    run = trainer(None, small_bc(frame_stack=2, lr=0.03), dataset=hl.OfflineDataset.from_episodes(episodes))
    run.pretrain(150)
    for episode in episodes[:5]:
        run.policy.reset()
        assert [run.policy.act(obs) for obs in episode["observations"][:4]] == episode["actions"].tolist()


def test_observations_of_any_scale_are_learned_and_new_data_keeps_the_weights_units():
    space, expert = Box(np.float32([5000, 0]), np.float32([5010, 1e-4])), lambda obs: int(obs[1] > 5e-5)
    run = cloned(space, Discrete(2), expert)
    assert run.policy.act_batch(np.float32([[5005, 2e-5], [5005, 8e-5]])).tolist() == [0, 1]
    env = partial(Anything, space, Discrete(2))
    more = trainer(env, small_bc(), dataset=hl.record(expert, env, 1, seed=9), start_from=run.policy)
    more.pretrain(1)
    assert_same(snapshot(more.agent.controller.normalizer), snapshot(run.agent.controller.normalizer))


def test_what_it_cannot_do_is_refused_with_the_remedy():
    with pytest.raises(SettingError, match="Give the trainer dataset="):
        trainer("CartPole-v1", hl.BC())
    run = cloned(THREE, Discrete(2), lambda obs: 0, updates=1, episodes=1)
    with pytest.raises(SettingError, match=r"only imitates. Call pretrain"):
        run.train(10)
    with pytest.raises(SettingError, match="no critic"):
        run.policy.value(0)
