from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from pytest import approx
from toys import NESTED, Anything, assert_same, random_play, small_fmq, snapshot, trainer

import hotloop as hl
from hotloop.errors import EnvError, SettingError, SpaceError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax
from hotloop.replay import Chunks

UNIT = Box(-1, 1, (1,))
OBS = [1.0, 0.0, 0.0]


@pytest.fixture(scope="module")
def dataset():
    return random_play()


def bandit_data(actions, rewards=None, terminated=True, space=UNIT):
    obs, rows = np.zeros((len(actions), 1), np.float32), len(actions)
    flags = {"terminated": np.full(rows, terminated), "truncated": np.full(rows, not terminated)}
    return hl.OfflineDataset.from_transitions(
        obs, np.float32(actions)[:, None], rewards, obs, **flags, action_space=space
    )


def draws(policy, count=400, **options):
    return policy.with_options(**options).act_batch(np.zeros((count, 1)))[:, 0]


def test_imitation_keeps_both_modes_and_can_be_steered(tmp_path):
    data = bandit_data([2.5, 5.5] * 20, space=Box(2, 6, (1,)))
    run = trainer(None, hl.FMQ(hidden=(32, 32), lr=1e-2), dataset=data)
    assert "critic_loss" not in run.pretrain(500) and run.agent.controller.critics is None
    run.policy.save(tmp_path)
    policy = hl.load_policy(tmp_path, device="cpu")
    actions = draws(policy)
    assert np.mean(actions < 3) > 0.3 and np.mean(actions > 5) > 0.3
    for search in (BestOfN(8), Guided(temperature=0.8, particles=16)):
        assert np.mean(draws(policy, 100, search=search, reward=lambda obs, action: action[:, 0]) > 5) > 0.85
    with pytest.raises(SettingError, match="no critic"):
        draws(policy, search=BestOfN(2))
    with pytest.raises(SettingError, match="only a dataset"):
        run.train(1)
    with pytest.raises(EnvError, match="no environment"):
        run.evaluate()


@pytest.mark.parametrize(("terminated", "value"), [(True, 50), (False, 100)])
def test_values_are_in_reward_units_and_a_time_limit_bootstraps(terminated, value):
    data = bandit_data(np.linspace(-1, 1, 20), np.full(20, 50.0), terminated)
    run = trainer(None, small_fmq(gamma=0.5, lr=3e-3, target_tau=0.2, candidates=1), dataset=data)
    row = run.pretrain(300)
    assert run.agent.controller.reward_scale == approx(1 / 50)
    assert [run.policy.value([0.0]), row["q_mean"]] == approx([value] * 2, rel=0.05)


def test_online_learning_moves_the_one_step_action_to_the_best():
    env = partial(Anything, UNIT, Box(2, 6, (1,)), lambda obs, action: -((action[0] - 5) ** 2))
    run = trainer(env, small_fmq(gamma=0.0, lr=1e-2, batch_size=64, anchor_tau=0.05, hidden=(32, 32)), num_envs=2)
    run.train(400)
    assert np.abs(draws(run.policy, search=BestOfN(1)) - 5).mean() < 0.4  # 1.5 before training
    with pytest.raises(SettingError, match="never learned"):
        run.policy.with_options(search=Guided())


@pytest.mark.parametrize(("tau", "moves"), [(0.0, False), (0.1, True)])
def test_the_first_online_update_and_the_anchors(dataset, tau, moves):
    algorithm = small_fmq(
        learning_starts=0, trust_radius=0.5, radius_caution=0, anchor_tau=tau, normalize_gradient="row"
    )
    run = trainer("Pendulum-v1", algorithm, dataset=dataset, total_steps=10)
    run.pretrain(10)
    controller, pretrained = run.agent.controller, snapshot(run.agent.controller.actor)
    assert run.train(1)["actor_loss"] == approx(0.25, rel=1e-3)
    guided = run.policy.with_options(search=Guided(steps=2), reward=lambda obs, action: action[:, 0])
    before = guided.with_options().act(OBS)
    run.train()
    assert_same(controller.offline_actor.state_dict(), pretrained)
    assert guided.with_options().act(OBS) == before
    assert all(parameter.grad is None for parameter in run.agent.parameters())
    changed = [
        not torch.equal(net.flow.net.weight0, pretrained["flow.net.weight0"])
        for net in (controller.actor, run.agent.anchor)
    ]
    assert changed == [True, moves]


@pytest.mark.parametrize(
    ("settings", "rule"), [({}, "batch"), ({"chunk": 2}, "row"), ({"anchor_tau": 0.1}, "row")], ids=str
)
def test_only_single_actions_from_a_frozen_anchor_share_a_radius(dataset, settings, rule):
    assert trainer("Pendulum-v1", small_fmq(**settings), dataset=dataset).agent.settings.normalize_gradient == rule


class Planted(torch.nn.Module):
    """Two critics, whose values are known functions of a one-dimensional action."""

    encoder = staticmethod(lambda obs: obs)

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, features, action):
        return torch.stack(self.function(action[:, 0]))


@pytest.mark.parametrize(
    ("online", "temperature", "value"),
    [(False, None, 0.5 + 2), (True, None, 0.5), (True, 2.0, 2 * np.log(np.mean(np.exp([-1 / 2, 0.5 / 2, 1 / 2]))))],
)
def test_the_current_critics_choose_and_the_targets_evaluate(dataset, online, temperature, value):
    settings = small_fmq(target_candidates=3, reward_scale=1.0, soft_temperature=temperature)
    agent = trainer(None, settings, dataset=dataset).agent
    agent.actor.flow.sample = lambda obs, generator: torch.tensor([[-1.0], [0.5], [1.0]] * 2)
    agent.controller.critics = Planted(lambda a: (-(a - 0.4).abs(),) * 2)
    agent.target = Planted(lambda a: (a, a + 4))
    agent.controller.online.fill_(online)
    batch = Chunks(None, None, torch.ones(2), torch.zeros(2, 3), torch.tensor([0.5, 0]), None, None, None)
    assert agent.q_target(batch).tolist() == approx([1 + 0.5 * value, 1])


def test_chunks_play_open_loop_and_an_episodes_start_drops_the_rest(dataset):
    policy = trainer(None, small_fmq(chunk=3), dataset=dataset).policy
    plans = []

    def plan(obs, generator):
        plans.append(len(obs))
        return (torch.tensor([0.0, 0.01, 0.02]) + len(plans) / 10).expand(len(obs), 3)

    policy.controller.plan = plan
    played = [policy.act_batch([OBS] * 2, first=[False, step == 1])[:, 0] / 2 for step in range(4)]
    assert np.transpose(played) == approx(np.array([[0.1, 0.11, 0.12, 0.3], [0.1, 0.2, 0.21, 0.22]]))
    shorter = policy.with_options(execute=2)
    assert [shorter.act(OBS)[0] / 2 for _ in range(3)] == approx([0.4, 0.41, 0.5])
    with pytest.raises(SettingError, match="execute"):
        policy.with_options(execute=4)


@pytest.mark.parametrize(("share_encoder", "encoders"), [(True, 1), (False, 2)])
def test_every_search_works_on_a_saved_policy_with_images(share_encoder, encoders, tmp_path):
    env = partial(Anything, NESTED, Box(2, 6, (2, 1)), lambda obs, action: action.sum())
    settings = small_fmq(chunk=2, batch_size=4, learning_starts=0, share_encoder=share_encoder)
    run = trainer(env, settings, dataset=random_play(env))
    convolutions = [
        m.weight for m in run.agent.controller.modules() if isinstance(m, torch.nn.Conv2d) and m.weight.requires_grad
    ]
    before = [weight.detach().clone() for weight in convolutions]
    run.pretrain(2)
    run.train(2)
    assert len(convolutions) == 3 * encoders and not any(map(torch.equal, before, convolutions))
    run.save(tmp_path)
    policy = hl.load_policy(tmp_path, device="cpu")
    searches = BestOfN(1, steps=2), Softmax(), BeamSearch(), Guided(steps=2), SMC(steps=2, inner_steps=2)
    returns = {hl.evaluate(policy.with_options(search=search), env, 1).mean_return for search in searches}
    assert len(returns) == len(searches)


def test_a_run_without_an_environment_can_be_given_one_later(dataset, tmp_path):
    offline, whole = (trainer(env, small_fmq(), dataset=dataset) for env in (None, "Pendulum-v1"))
    for run in (offline, whole):
        run.pretrain(10)
    offline.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, "Pendulum-v1", device="cpu", progress=False)
    for run in (resumed, whole):
        run.train(30)
    assert_same(resumed.agent.state_dict(), whole.agent.state_dict())


def test_bad_setups_are_refused(dataset):
    with pytest.raises(SpaceError, match="Box actions"):
        trainer("CartPole-v1", small_fmq())
    with pytest.raises(SpaceError, match="dimension 1 is unbounded"):
        trainer(partial(Anything, UNIT, Box(np.float32([0, 0]), np.float32([1, np.inf]))), small_fmq())
    with pytest.raises(SettingError, match="no rewards"):
        trainer(None, small_fmq(critics=2), dataset=bandit_data([0.0]))
    with pytest.raises(SettingError, match="only imitates"):
        trainer("Pendulum-v1", small_fmq(critics=0), dataset=dataset).train(1)
    with pytest.raises(SettingError, match="nothing to pretrain on"):
        trainer("Pendulum-v1", small_fmq()).pretrain(1)
    with pytest.raises(SettingError, match="PPO cannot learn from a dataset"):
        trainer("Pendulum-v1", hl.PPO(), dataset=dataset)
    with pytest.raises(SettingError, match="only to a flow policy"):
        trainer("Pendulum-v1", hl.PPO()).policy.with_options(search=BestOfN(2))
    run = trainer("Pendulum-v1", small_fmq(), dataset=dataset)
    run.train(1)
    with pytest.raises(SettingError, match="comes before"):
        run.pretrain(1)
