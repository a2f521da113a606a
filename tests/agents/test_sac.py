import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toys import NESTED, VECTOR, Anything, Constant, assert_same, random_play, small_dqn, small_sac, trainer

import hotloop as hl
from hotloop.errors import DatasetError, SettingError, SpaceError
from hotloop.nets.frames import random_shift
from hotloop.nets.normalized import NormalizedResNet
from hotloop.replay import Transitions
from hotloop.testing import check_agent

LEVER = Box(2, 6, (1,))
both_recipes = pytest.mark.parametrize("recipe", ["plain", "flash"])


class Planted(torch.nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = torch.tensor(values)

    def forward(self, x):
        return self.values[:, None, None].expand(-1, len(x), 1)


def target_of(agent, discount=0.5):
    agent.controller.sample = lambda features, generator: (
        torch.zeros(len(features), 1),
        torch.full((len(features),), -3.0),
    )
    obs = torch.zeros(1, 3)
    return agent.q_target(Transitions(obs, None, torch.ones(1), obs, torch.tensor([discount]), None, None, None)).item()


def test_the_target_takes_the_lower_critic_and_adds_the_entropy():
    agent = trainer("Pendulum-v1", small_sac(initial_temperature=2.0)).agent
    agent.target_critics = Planted(10.0, 4.0)
    assert target_of(agent) == pytest.approx(1 + 0.5 * (4 + 2 * 3)) and target_of(agent, discount=0.0) == 1


def test_of_many_critics_the_target_takes_the_lower_of_two_and_the_actor_their_mean():
    agent = trainer("Pendulum-v1", small_sac(critics=3, initial_temperature=1.0)).agent
    agent.target_critics = agent.controller.critics = Planted(1.0, 3.0, 8.0)
    targets = Counter(round(target_of(agent, 1.0) - 4) for _ in range(300))
    assert targets == pytest.approx({1: 200, 3: 100}, abs=25)
    assert agent.actor_loss(torch.zeros(1, 3), torch.zeros(1, 1), torch.zeros(1)).item() == -4


@both_recipes
def test_the_best_action_is_found_and_the_entropy_reaches_its_target(recipe):
    env = partial(Anything, VECTOR, LEVER, lambda obs, action: -((action[0] - 5) ** 2))
    run = trainer(env, small_sac(recipe=recipe, gamma=0.0, lr=0.02, batch_size=64, actor_interval=1), log_every=100)
    row = run.train(500)
    assert run.policy.act([0.0]) == pytest.approx(5, abs=0.25) and row["entropy"] == pytest.approx(-0.5, abs=0.35)


class ConstantLever(Constant):
    action_space = LEVER


@both_recipes
@pytest.mark.parametrize(("terminates", "value"), [(False, 2), (True, 1 / (1 - 0.5 * 0.8))])
def test_a_time_limit_is_not_a_termination_and_values_are_in_reward_units(recipe, terminates, value):
    settings = small_sac(recipe=recipe, gamma=0.5, lr=0.03, target_tau=0.3, batch_size=64, initial_temperature=1e-9)
    run = trainer(partial(ConstantLever, 5, terminates), settings)
    run.train(500)
    assert run.policy.value([0.0]) == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize("small", [small_sac, small_dqn])
def test_half_of_each_batch_comes_from_the_dataset_and_has_no_priorities(small):
    env = "Pendulum-v1" if small is small_sac else "CartPole-v1"
    dataset = random_play(env)
    run = trainer(env, small(prioritized=True), dataset=dataset, seed=5)
    run.train(40)
    batch, known = run.agent.replay.draw(16), dataset.transitions().obs
    is_known = (batch.obs[:, None] == known).all(2).any(1)
    assert is_known.tolist() == (batch.indices == -1).tolist() == [False] * 8 + [True] * 8
    if small is small_sac:
        with pytest.raises(SettingError, match="does not pretrain"):
            trainer(env, small(), dataset=dataset).pretrain(1)


@both_recipes
def test_it_passes_the_checks_with_images_stacks_priorities_and_a_dataset(recipe):
    env = partial(Anything, NESTED, LEVER, lambda obs, action: action[0])
    settings = small_sac(recipe=recipe, frame_stack=2, n_step=2, prioritized=True, batch_size=4, learning_starts=2)
    check_agent(settings, env, steps=12, dataset=random_play(env))


def test_a_shift_repeats_the_edge_moves_all_channels_together_and_keeps_bytes():
    images = torch.tensor([1, 2, 3, 4], dtype=torch.uint8).expand(300, 2, 4, 4)
    shifted = random_shift(images, 1, torch.Generator().manual_seed(0))
    assert {tuple(row) for row in shifted[:, 0, 0].tolist()} == {(1, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 4)}
    assert shifted.dtype == torch.uint8 and shifted[:, 0].equal(shifted[:, 1])


def test_flash_has_the_published_sizes_and_follows_the_environments():
    one, many = (trainer("hotloop/Pendulum-v1", hl.SAC.flash(capacity=2048), num_envs=n).agent for n in (1, 1024))
    used = [
        (s.batch_size, s.updates_per_step * n, s.learning_starts) for s, n in ((one.settings, 1), (many.settings, 1024))
    ]
    assert used == [(512, 1, 10_000), (2048, 2, 102_400)]
    assert sum(p.numel() for p in one.controller.parameters()) == pytest.approx(2.4e6, rel=0.03)
    assert one.settings.target_entropy == pytest.approx(-0.4782, abs=1e-4)


def test_flash_keeps_its_weights_at_their_lengths_and_its_members_apart():
    run = trainer("Pendulum-v1", small_sac(recipe="flash", lr=0.1))
    run.train(24)
    for name, weight in run.agent.controller.critics.named_parameters():
        if name.endswith("weight"):
            assert_same(weight.norm(dim=2), torch.ones(weight.shape[:2]), 1e-5)
        elif name.endswith("scale_and_bias"):
            assert_same(weight.square().sum((0, 2)), torch.full((2,), float(weight.shape[2])), 1e-4)
    network, x = NormalizedResNet(2, 3, 8, 1, 5), torch.randn(6, 3)
    before = network(x, True)
    network.embedding.weight.data[1].normal_()
    assert network(x, True)[0].equal(before[0]) and not network(x, True)[1].equal(before[1])


def test_flash_holds_its_noise_for_the_published_lengths():
    controller, generator = trainer("Pendulum-v1", small_sac(recipe="flash")).agent.controller, torch.Generator()
    generator.manual_seed(0)
    state, noises = {"noise": torch.zeros(2, 1), "held": torch.zeros(2)}, []
    for _ in range(4000):
        state = controller.next_noise(*state.values(), generator)
        noises.append(state["noise"][:, 0])
    lengths = [torch.stack(noises)[:, row].unique_consecutive(return_counts=True)[1].float() for row in (0, 1)]
    assert lengths[0].equal(lengths[1]) and lengths[0].max() <= 16
    assert [(lengths[0] == 1).float().mean(), lengths[0].mean()] == pytest.approx([0.6312, 2.134], rel=0.06)


def test_flash_scales_rewards_by_the_largest_return_with_an_episodes_last_reward_in_it():
    run = trainer(partial(Anything, VECTOR, LEVER, lambda obs, action: 10.0, 3), small_sac(recipe="flash", gamma=1.0))
    run.train(3)
    assert run.agent.largest_return == 30 and run.agent.controller.reward_divisor == pytest.approx(math.sqrt(200 / 3))
    run.agent.returns.assign(torch.tensor(10.0), torch.tensor(4.0), torch.tensor(1e9))
    run.train(0), run.agent.observe(_a_step_that_pays(10.0))
    assert run.agent.controller.reward_divisor == 6


def _a_step_that_pays(reward):
    obs, no = torch.zeros(1, 1), torch.zeros(1, dtype=torch.bool)
    return hl.contract.Step(obs, obs, torch.tensor([reward]), obs, no, no, ~no, None, None)


def test_bad_setups_are_refused():
    with pytest.raises(SpaceError, match="SAC needs Box actions"):
        trainer("CartPole-v1", hl.SAC())
    for settings in (hl.SAC(), hl.SAC.flash()):
        with pytest.raises(SpaceError, match=r"dimension 1 is unbounded\. SAC"):
            trainer(partial(Anything, VECTOR, Box(np.float32([0, 0]), np.float32([1, np.inf]))), settings)
    with pytest.raises(SettingError, match="Give it an environment"):
        trainer(None, hl.SAC(), dataset=random_play())
    steps = random_play().transitions()
    with pytest.raises(DatasetError, match="has none"):
        trainer("Pendulum-v1", hl.SAC(), dataset=hl.OfflineDataset.from_transitions(steps.obs, steps.action))
    with pytest.raises(SettingError, match="equal widths"):
        hl.SAC.flash(hidden=(64, 32))
