"""FMQ from demonstrations: histories, chunks that are partly played, averaging, and going on to practice."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from pytest import approx
from torch import nn
from toys import Anything, assert_same, random_play, snapshot, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, NonFiniteError, SettingError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided
from hotloop.flow.denoiser import Denoiser

UNIT = Box(-1, 1, (1,))
OBS = [1.0, 0.0, 0.0]


def small(**changes):
    return hl.FMQ.imitation(**{"hidden": (16,), "batch_size": 16, "chunk": 4, "capacity": 200} | changes)


@pytest.fixture(scope="module")
def demos():
    steps = random_play().transitions()
    spaces = {"action_space": Box(-2, 2, (1,))}
    return hl.OfflineDataset.from_transitions(steps.obs, steps.action, None, steps.next_obs, **spaces)


def seen_by_the_actor(policy):
    seen, flow = [], policy.controller.actor.flow
    flow.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0].tolist()))
    return seen


def counting(length=6):
    """Each action is a tenth of its step's number."""
    steps = np.arange(length + 1, dtype=np.float32)[:, None]
    episode = {"observations": steps, "actions": steps[:-1] / 10, "rewards": np.ones(length)}
    return hl.OfflineDataset.from_episodes([episode] * 2, action_space=UNIT)


def test_a_decision_is_one_pass_on_the_latest_observations():
    policy = trainer(None, small(history=3, normalize_observations=False), dataset=counting()).policy
    seen = seen_by_the_actor(policy)
    for step in range(1, 6):
        policy.act([step])
    policy.reset()
    policy.act([9])
    assert seen == [[1, 1, 1], [1, 2, 3], [3, 4, 5], [9, 9, 9]]


def test_training_windows_are_those_that_acting_meets():
    replay = trainer(None, small(history=3, critics=2, gamma=0.5), dataset=counting()).agent.replay
    batch = replay.windows(replay.dataset, torch.tensor([7, 10, 12]), successors=True)  # steps 0, 3 and 5
    assert batch.obs[:, :, 0].tolist() == [[0, 0, 0], [1, 2, 3], [3, 4, 5]]
    assert (10 * batch.action).round().tolist() == [[0, 1, 2, 3], [3, 4, 5, 5], [5, 5, 5, 5]]
    assert batch.next_obs[:2, :, 0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (batch.reward[0], batch.discount[0], batch.weight.tolist()) == (1.5, 0.25, [1, 1, 0])
    longer = replay.windows(replay.dataset, torch.tensor([7, 10, 12]), successors=True, steps=torch.tensor(5))
    assert longer.reward[:2].tolist() == [1.9375, 1.75] and longer.discount[:2].tolist() == [2**-5, 2**-3]
    assert longer.next_obs[:2, -1, 0].tolist() == [5, 6] and longer.weight.tolist() == [1, 1, 0]


def test_a_history_solves_what_one_observation_cannot():
    """The right action is the step that the observation has just taken."""
    walks = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 11, 1)).astype(np.float32)
    episodes = [{"observations": x, "actions": np.diff(x, axis=0, prepend=x[:1])[:-1]} for x in walks]
    data = hl.OfflineDataset.from_episodes(episodes, action_space=UNIT)
    errors = []
    for history in (1, 2):
        training, held_out = data.split(0.8)
        run = trainer(
            None, small(chunk=1, history=history, batch_size=64, lr=1e-2), dataset=training, validation=held_out
        )
        errors.append(run.pretrain(200)["validation_loss"])
    assert errors[0] > 0.05 and errors[1] < 0.003
    assert [run.policy.act([x])[0] for x in (0.1, 0.4, -0.1)] == approx([0, 0.3, -0.5], abs=0.08)


def test_one_pass_keeps_both_modes_however_small_the_actions_are():
    actions = np.float32([[0.50], [0.54]] * 30)
    data = hl.OfflineDataset.from_transitions(0 * actions, actions, None, 0 * actions, action_space=UNIT)
    run = trainer(None, small(chunk=1, history=1, hidden=(32,), batch_size=128, lr=1e-2), dataset=data)
    run.pretrain(500)
    for search in (BestOfN(1), BestOfN(1, steps=3)):
        drawn = run.policy.with_options(search=search).act_batch(np.zeros((400, 1)))
        assert np.mean(abs(drawn - 0.5) < 0.008) > 0.3 and np.mean(abs(drawn - 0.54) < 0.008) > 0.3


def test_a_reward_alone_steers_a_policy_that_only_imitates(demos):
    policy, rows_scored = trainer(None, small(), dataset=demos).policy, []

    def reward(obs, chunk):
        rows_scored.append(len(chunk))
        return chunk[:, 0, 0]

    policy.with_options(reward=reward).act(OBS)
    assert rows_scored == [32]
    policy.with_options(search=BestOfN(1)).with_options(reward=reward).act(OBS)
    assert rows_scored == [32]


class GaussianDenoiser(nn.Module):
    """The exact prediction for N(0.3, 0.5 ** 2), whose flow keeps each point's number of deviations from the mean."""

    def __init__(self, *sizes):
        super().__init__()

    def forward(self, features, noisy, r, t):
        def deviation(s):
            return ((0.2 * (1 - s)) ** 2 + (0.5 * s) ** 2).sqrt()

        x, t = noisy[:, 0], torch.maximum(t, r + 1e-3)
        landing = 0.3 * t + deviation(t) * (x - 0.3 * r) / deviation(r)
        return (x + (1 - r) * (landing - x) / (t - r))[:, None]


def test_to_its_callers_a_denoiser_is_a_flow_from_unit_noise():
    flow, obs, x = Denoiser(0, 1, 1, (), actor=GaussianDenoiser), torch.zeros(5, 0), torch.linspace(-2, 2, 5)[:, None]
    for r, t in ((0.0, 1.0), (0.2, 0.7), (0.6, 1.0)):
        at_r, at_t = (((1 - s) ** 2 + (0.5 * s) ** 2) ** 0.5 for s in (r, t))
        torch.testing.assert_close(x + (t - r) * flow(obs, x, r, t), 0.3 * t + at_t * (x - 0.3 * r) / at_r)


def test_the_teacher_of_the_jumps_follows_the_flow(monkeypatch):
    flow, actions = Denoiser(0, 1, 1, (), actor=GaussianDenoiser), 0.3 + 0.5 * torch.randn(400, 1)
    errors = []
    for steps in (1, 4, 64):
        monkeypatch.setattr("hotloop.flow.denoiser.TEACHER_STEPS", steps)
        errors.append(flow.losses(torch.zeros(400, 0), actions, torch.Generator().manual_seed(0), mixes=False)[1])
    assert errors[0] > 2 * errors[1] and errors[1] > 8 * errors[2]


@pytest.mark.parametrize(("augment", "reach"), [(False, 0.3), (True, 0)])
def test_only_the_jumps_are_learned_between_the_states_of_the_data(augment, reach):
    states = np.float32([[0], [1]] * 20)
    data = hl.OfflineDataset.from_transitions(states, states, None, 1 - states, action_space=UNIT)
    settings = small(history=1, batch_size=256, normalize_observations=False, augment=augment)
    run, seen = trainer(None, settings, dataset=data), {}
    for name in ("teacher", "net"):
        network = getattr(run.agent.actor.flow, name)
        network.register_forward_pre_hook(lambda _, inputs, name=name: seen.setdefault(name, []).append(inputs[0]))
    run.pretrain(1)
    (matched, *labelled), (jumped_from,) = seen["teacher"], seen["net"]
    assert set(matched.flatten().tolist()) == {0, 1} and all(torch.equal(x, jumped_from) for x in labelled)
    assert (jumped_from - matched).abs().max() == approx(reach, abs=0.02)


def test_a_subclass_takes_the_settings_that_come_with_the_weights(demos):
    source = trainer(None, small(execute=1), dataset=demos).policy
    settings = type("Mine", (hl.FMQ,), {}).imitation(batch_size=16)
    taken = trainer(None, settings, dataset=demos, start_from=source).agent.settings
    assert (taken.execute, taken.chunk, taken.hidden) == (1, 4, (16,))


def test_the_policy_plays_the_average_of_the_weights(demos):
    run, expected = trainer(None, small(ema=0.7), dataset=demos, pretrain_updates=9), 0
    for update in range(9):
        run.pretrain(1)
        share = max(0.3, (1 + update) ** -0.75)
        expected = (1 - share) * expected + share * run.agent.actor.flow.net.net.last.weight.detach()
    torch.testing.assert_close(run.policy.controller.actor.flow.net.net.last.weight, expected)


def test_a_plan_is_what_acting_would_play(demos):
    policy = trainer(None, small(), dataset=demos).policy.with_options(execute=4)
    other = policy.with_options()
    plan = policy.plan(OBS)
    assert plan.shape == (4, 1) and np.array_equal(plan, [other.act(OBS) for _ in range(4)])
    assert np.array_equal(policy.act(OBS), plan[1])
    seen = seen_by_the_actor(policy)
    assert not np.array_equal(policy.plan([0.0, 1.0, 0.0]), plan) and seen[0][:3] != seen[0][3:]
    policy.plan(OBS, earlier=[[0.0, 1.0, 0.0]])
    assert seen[-1][:3] == seen[0][3:] and seen[-1][3:] == seen[0][:3]
    with pytest.raises(SettingError, match="has no plan"):
        trainer("Pendulum-v1", hl.PPO()).policy.plan(OBS)


def test_a_policy_never_commands_nan_or_leaves_its_bounds(demos):
    policy = trainer(None, small(), dataset=demos).policy
    bias = policy.controller.actor.flow.net.net.last.bias
    bias[:] = torch.tensor([1e9, -1e9, 1e9, -1e9])
    assert policy.plan(OBS)[:, 0].tolist() == [2, -2, 2, -2]
    bias[3] = torch.nan
    with pytest.raises(NonFiniteError, match="plan came out as NaN"):
        policy.plan(OBS)


def test_how_a_policy_acts_is_saved_with_it(demos, tmp_path):
    run = trainer(None, small(chunk=6, execute=5), dataset=demos)
    run.pretrain(3)
    for name, policy in {"own": run.policy, "changed": run.policy.with_options(execute=2)}.items():
        policy.save(tmp_path / name)
        returns = [hl.evaluate(x, "Pendulum-v1", 1).mean_return for x in (policy, hl.load_policy(tmp_path / name))]
        assert returns[0] == approx(returns[1])
        assert hl.load_policy(tmp_path / name).controller.plan_steps == {"own": 5, "changed": 2}[name]


class Conv(nn.Module):
    def __init__(self, features, chunk, size):
        super().__init__()
        self.condition, self.conv = nn.Linear(features + 2, size), nn.Conv1d(size, size, 3, padding=1)

    def forward(self, features, noisy, r, t):
        return self.conv(noisy.mT).mT + self.condition(torch.cat([features, r, t], 1))[:, None]


def test_an_actor_of_ones_own(demos, tmp_path):
    run = trainer(None, small(actor=Conv), dataset=demos)
    before = snapshot(run.policy.controller.actor.flow.net)
    run.pretrain(2)
    assert not any(map(torch.equal, before.values(), run.policy.controller.actor.flow.net.state_dict().values()))
    run.policy.save(tmp_path)
    assert np.array_equal(
        hl.load_policy(tmp_path, algorithm=small(actor=Conv), device="cpu").act(OBS), run.policy.act(OBS)
    )
    with pytest.raises(CheckpointError, match="your own actor"):
        hl.load_policy(tmp_path)
    with pytest.raises(SettingError, match="actor must be a function"):
        trainer(None, small(actor=lambda *sizes: None), dataset=demos)
    flat = type("Flat", (Conv,), {"forward": lambda self, features, noisy, r, t: noisy.flatten(1)})
    with pytest.raises(SettingError, match=r"must give the clean chunk, \[rows, 4, 1\]"):
        trainer(None, small(actor=flat), dataset=demos)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"execute": 5}, "more than chunk=4"),
        ({"hidden": ()}, "at least one hidden"),
        ({"actor": Conv, "actor_head": nn.Linear}, "Give only one"),
        ({"share_encoder": False, "resnet": (8,)}, "share_encoder=True"),
        ({"ema": 1.0}, "ema must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(SettingError, match=message):
        small(**changes)


@pytest.mark.parametrize("way", ["in one run", "from a policy", "from a file", "without the demonstrations"])
def test_from_demonstrations_without_rewards_to_practice(way, tmp_path):
    env = partial(Anything, UNIT, UNIT, lambda obs, action: 40.0, length=6)
    episode = {"observations": np.zeros((7, 1), np.float32), "actions": np.full((6, 1), 0.5, np.float32)}
    data = hl.OfflineDataset.from_episodes([episode], observation_space=UNIT, action_space=UNIT)
    practice = small(critics=2, gamma=0.0, learning_starts=12, lr=1e-2)
    run = trainer(env, practice, dataset=data) if way == "in one run" else trainer(None, small(), dataset=data)
    assert "critic_loss" not in run.pretrain(20)
    played = snapshot(run.policy.controller.actor)
    run.policy.save(tmp_path)
    if way != "in one run":
        source = tmp_path if way == "from a file" else run.policy
        run = trainer(env, practice, dataset=None if way.startswith("without") else data, start_from=source)
    run.train(130)
    assert_same(run.policy.controller.actor.state_dict(), played)
    assert run.policy.value([0.0]) == approx(40, rel=0.1)  # 20 if the demonstrations had counted, with rewards of 0
    for search in (BestOfN(2), BeamSearch(), Guided(steps=2), SMC(steps=2, inner_steps=2)):
        assert UNIT.contains(run.policy.with_options(search=search).act([0.0]))


def test_new_demonstrations_are_added_to_a_trained_policy():
    def shown(obs, action):
        rows = np.full((20, 1), obs, np.float32)
        return hl.OfflineDataset.from_transitions(rows, 0 * rows + action, None, rows, action_space=UNIT)

    settings, shows = small(chunk=1, history=1, lr=1e-2), [shown(0, -0.2), shown(1, 0.2), shown(2, -0.5)]
    old = trainer(None, settings, dataset=hl.OfflineDataset.join(shows[:2]))
    old.pretrain(150)
    new = trainer(None, settings, dataset=hl.OfflineDataset.join(shows), start_from=old.policy, pretrain_updates=300)
    assert np.array_equal(*(run.policy.with_options().act([1]) for run in (old, new)))
    new.pretrain()
    assert new.policy.act_batch([[0], [1], [2]])[:, 0] == approx([-0.2, 0.2, -0.5], abs=0.08)
    still = trainer(None, settings, dataset=shows[0]).policy
    with pytest.warns(hl.HotloopWarning, match=r"entries \[0\] far more"):
        trainer(None, settings, dataset=shows[1], start_from=still).pretrain(1)


def test_what_is_left_as_the_preset_has_it_takes_the_saved_value(demos):
    source = trainer(None, small(chunk=8, execute=2, history=1), dataset=demos).policy
    s = trainer("Pendulum-v1", hl.FMQ.imitation(critics=2, trust_radius=0.01), start_from=source).agent.settings
    assert (s.chunk, s.execute, s.history, s.hidden, s.critics, s.trials) == (8, 2, 1, (16,), 2, True)


def test_the_played_network_starts_as_its_teacher_and_is_drawn_towards_it(demos):
    def networks_after_one_update(pull):
        run = trainer(None, small(teacher_pull=pull, lr=0.01, lr_decay=False), dataset=demos)
        flow = run.agent.actor.flow
        assert_same(flow.net.state_dict(), flow.teacher.state_dict())
        with torch.no_grad():
            for weights in flow.net.parameters():
                weights.add_(0.5)
        run.pretrain(1)
        return (nn.utils.parameters_to_vector(net.parameters()).detach() for net in (flow.net, flow.teacher))

    hardly_drawn, teacher = networks_after_one_update(1e-9)
    for pull, share in ((25, 0.25), (1000, 1.0)):  # it never passes the teacher
        drawn, same_teacher = networks_after_one_update(pull)
        torch.testing.assert_close(drawn, hardly_drawn + share * (teacher - hardly_drawn))
        assert torch.equal(same_teacher, teacher)


def test_only_a_network_with_a_teacher_can_be_drawn_towards_it(demos):
    assert trainer(None, small(), dataset=demos).agent.settings.teacher_pull == 0.7
    assert trainer(None, small(network="mlp"), dataset=demos).agent.settings.teacher_pull == 0
    with pytest.raises(SettingError, match="teacher_pull needs a second network"):
        hl.FMQ(teacher_pull=1.0)
