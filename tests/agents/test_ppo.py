from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from toys import IMAGE, MIXED_ACTIONS, VECTOR, Anything, Constant, Counter, assert_same, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.errors import SettingError
from hotloop.losses import clipped_surrogate

RAW = {"normalize_observations": False, "normalize_returns": False}


def test_clipping_stops_the_gradient_only_where_the_ratio_has_gained():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    objective = clipped_surrogate(ratio, torch.tensor([1.0, -1, 1, -1, 1]), 0.2)
    objective.sum().backward()
    assert objective.tolist() == pytest.approx([1.2, -1.5, 0.5, -0.8, 1.1]) and ratio.grad.tolist() == [0, -1, 1, 0, 1]


@pytest.mark.parametrize(("terminates", "last_target"), [(False, 1 + 0.5 * 6), (True, 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(terminates, last_target):
    algorithm = small_ppo(hidden=(), lr=0, gamma=0.5, gae_lambda=1, rollout_steps=3, minibatch_size=3, **RAW)
    run = trainer(Counter(2, terminates), algorithm)
    run.agent.controller.network.critic.weight0.data.fill_(3)  # the value of observation n is 3n
    run.train(3)
    assert run.agent.targets[:, 3].tolist() == [1 + 0.5 * last_target, last_target, 1 + 0.5 * 3]


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_constant_reward_under_a_time_limit_is_worth_ten(recurrent):
    run = trainer(partial(Constant, 5), small_ppo(gamma=0.9, lr=0.01, recurrent=recurrent), num_envs=2)
    run.train(1600)
    assert run.policy.value([0.0]) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("recurrent", [False, True])
def test_training_recomputes_exactly_what_acting_did(recurrent):
    run = trainer(partial(Anything, length=3, masked=True), small_ppo(lr=0, recurrent=recurrent, **RAW), num_envs=6)
    run.agent.controller.network.actor.weight1.data.normal_(0, 3)
    row = run.train(96)
    assert row["approx_kl"] < 1e-7 and row["clip_fraction"] == 0 and row["entropy"] < np.log(2)
    assert run.agent.order.flatten().sort().values.tolist() == list(range(48))


class Cue(Anything):
    """The first observation shows the action that pays on the third step."""

    def look(self):
        if self.time == 0:
            self.obs = int(self.np_random.integers(2))
        return np.float32([2 * self.obs - 1 if self.time == 0 else 0]), {}

    def step(self, action):
        obs, reward, _, ended, info = super().step(action)
        return obs, reward * ended, ended, False, info


def test_the_memory_is_learned_saved_and_reset(tmp_path):
    env = partial(Cue, VECTOR, Discrete(2), lambda cue, action: cue == action, 3)
    run = trainer(env, small_ppo(recurrent=True, lr=0.01, rollout_steps=16, minibatch_size=64, epochs=4))
    run.train(4000)
    run.policy.save(tmp_path)
    policy = hl.load_policy(tmp_path, device="cpu")
    assert hl.evaluate(policy, env, 20).mean_return == 1
    fresh = policy.value([0.0])
    policy.act([1.0])
    assert policy.value([0.0]) != fresh
    policy.reset()
    assert policy.value([0.0]) == fresh


def test_every_part_of_a_mixed_action_is_learned():
    def pay(obs, action):
        switches, lever = action["hands"]
        return int(action["gear"] == 9) + int(action["grid"][1, 1] == 3) + switches[0] - abs(lever[0] - 5)

    run = trainer(partial(Anything, VECTOR, MIXED_ACTIONS, pay), small_ppo(gamma=0, lr=0.01, rollout_steps=16))
    assert run.policy.act([0.0])["hands"][1].tolist() == [4, -5]
    run.train(1500)
    action = run.policy.act([0.0])
    assert action in MIXED_ACTIONS and pay(None, action) > 2.5


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_actor_never_sees_the_critics_keys(recurrent):
    env = partial(Anything, Dict(seen=VECTOR, secret=VECTOR), Box(-np.inf, np.inf, (1,)))
    run = trainer(env, small_ppo(actor_keys=("seen",), recurrent=recurrent))
    run.train(128)
    low, high = ({"seen": [0.5], "secret": [secret]} for secret in (-1.0, 1.0))
    actions = [run.policy.with_options().act(obs) for obs in (low, high, {"seen": [0.5]})]
    assert actions[0] == actions[1] == actions[2] and run.policy.value(low) != run.policy.value(high)


class Spy(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.space, self.seen = space, set()
        self.frozen, self.free = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 4)
        nn.init.constant_(self.frozen.weight, 0.5)

    def forward(self, image):
        self.seen.add((image.shape[1:], round(image.max().item(), 5)))
        return self.free(self.frozen(image.mean((2, 3))))


@pytest.mark.parametrize("small", [small_dqn, small_ppo])
@pytest.mark.parametrize(
    "space", [Box(51, 51, IMAGE.shape, np.uint8), Box(0.2, 0.2, (3, 40, 48))], ids=["uint8", "float"]
)
def test_a_custom_encoder_sees_unit_floats_and_keeps_its_frozen_weights(small, space):
    run = trainer(partial(Anything, space), small(encoder=Spy), num_envs=2, capture=False)
    spy = next(module for module in run.policy.controller.modules() if isinstance(module, Spy))
    spy.seen.clear()
    before = spy.free.weight.clone()
    run.train(48)
    run.policy.act(space.sample())
    assert spy.seen == {((3, 40, 48), 0.2)} and spy.space.shape == (3, 40, 48) and spy.space.dtype == np.float32
    assert_same(spy.frozen.weight.data, torch.full((3, 3), 0.5))
    assert not spy.free.weight.equal(before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minibatch_size": 65}, "holds no minibatch"),
        ({"recurrent": True, "sequence_length": 3}, "multiples of sequence_length"),
        ({"actor_keys": ("sen",)}, r"keys are \['seen'\]"),
        ({"critic_keys": "seen"}, "tuple of observation keys"),
        ({"clip": 0}, "clip"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, message):
    with pytest.raises(SettingError, match=message):
        trainer(partial(Anything, Dict(seen=VECTOR)), small_ppo(**settings))
