"""PPO's KL rules, value clipping, networks and frame stacks."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from torch import distributions
from toys import VECTOR, Anything, Counter, assert_same, small_dqn, small_ppo, snapshot, trainer

import hotloop as hl
from hotloop.errors import ChangeError, SettingError
from hotloop.losses import clipped_value_loss
from hotloop.nets.distributions import ActionDistribution
from hotloop.testing import check_agent

RAW = {"normalize_observations": False, "normalize_returns": False}
GREY = Box(0, 255, (40, 40), np.uint8)


def test_the_clipped_value_loss_gains_nothing_beyond_the_clip():
    value = torch.tensor([1.5, 1.1, 0.5], requires_grad=True)
    loss = clipped_value_loss(value, torch.ones(3), torch.full((3,), 2.0), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.64, 0.81, 2.25]) and value.grad.tolist() == pytest.approx([0, -1.8, -3])


@pytest.mark.parametrize("std_type", ["log", "scalar"])
def test_the_divergence_of_two_gaussians(std_type):
    old, new = (ActionDistribution(VECTOR, std, std_type) for std in (1.0, 2.0))
    assert old.divergence(torch.zeros(1, 1), new, torch.ones(1, 1)).item() == pytest.approx(0.4431, abs=1e-4)


def test_the_divergence_of_choices_and_flags_is_torchs():
    own = ActionDistribution(Dict(a=MultiDiscrete([2, 3]), b=MultiBinary(2)))
    old, new = torch.randn(2, 6, 7, generator=torch.Generator().manual_seed(0))

    def kl(kind, columns):
        return distributions.kl_divergence(kind(logits=old[:, columns]), kind(logits=new[:, columns]))

    choices = kl(distributions.Categorical, slice(2)) + kl(distributions.Categorical, slice(2, 5))
    torch.testing.assert_close(own.divergence(old, own, new), choices + kl(distributions.Bernoulli, slice(5, 7)).sum(1))


@pytest.mark.parametrize(
    ("kl", "lr", "adapted"),
    [
        (0.021, 3e-3, 2e-3),
        (0.004, 2e-3, 3e-3),
        (0.019, 1e-3, 1e-3),
        (0, 1e-3, 1e-3),
        (1, 1.2e-5, 1e-5),
        (1e-4, 9e-3, 1e-2),
    ],
)
def test_the_rate_adapts_within_its_bounds(kl, lr, adapted):
    rules, rate = trainer("Pendulum-v1", small_ppo(adaptive_kl=0.01), num_envs=2).agent.kl_rules, torch.tensor(lr)
    for divergence in (1e-12, float(kl)):  # the first is of a policy that has not moved
        rules.apply(torch.tensor(divergence), rate)
    assert rate.item() == pytest.approx(adapted)


def test_stopping_early_is_as_if_the_later_updates_were_not_made(as_on_card):
    """The first update starts from a divergence of 0, and every later one from above this limit."""
    whole = {"rollout_steps": 16, "minibatches": 1, "minibatch_size": 128, "lr": 0.01}
    stopped = trainer("Pendulum-v1", small_ppo(target_kl=1e-9, epochs=5, **whole), num_envs=2, total_steps=32)
    once = trainer("Pendulum-v1", small_ppo(target_kl=1e9, epochs=1, **whole), num_envs=2, total_steps=32)
    assert stopped.train()["stopped_fraction"] == 0.8 and once.train()["stopped_fraction"] == 0
    assert_same(snapshot(stopped.agent.optimizer), snapshot(once.agent.optimizer))
    assert_same(snapshot(stopped.agent.controller), snapshot(once.agent.controller))


def test_each_rollout_starts_again_after_an_early_stop():
    run = trainer("Pendulum-v1", small_ppo(target_kl=1e-7, lr=0.01, epochs=3), num_envs=2)
    run.train(64)
    assert run.agent.optimizer.steps == 4


@pytest.mark.parametrize("env", ["hotloop/Pendulum-v1", "hotloop/CartPole-v1"])
def test_all_of_it_keeps_to_the_rules_of_a_graph(env):
    extras = {"target_kl": 0.02, "frame_stack": 2, "weight_decay": 0.1, "clip": lambda progress: 0.2 - progress / 10}
    check_agent(hl.PPO.rsl_rl(hidden=(8,), rollout_steps=4, epochs=2, minibatches=2, **extras), env, steps=160)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_stack_holds_its_own_episode_and_a_time_limit_bootstraps_from_the_final_one(recurrent):
    settings = small_ppo(frame_stack=3, hidden=(), lr=0, rollout_steps=4, minibatch_size=4, recurrent=recurrent, **RAW)
    run = trainer(Counter(3), settings)
    run.train(4)
    assert run.agent.rows.obs[:, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    for obs in range(3):
        run.policy.act([obs])
    assert run.agent.rows.final_value[2].item() == pytest.approx(run.policy.value([3.0]), abs=1e-6)


def test_learning_recomputes_what_acting_did_with_stacks_and_a_privileged_critic():
    env = partial(Anything, Dict(seen=VECTOR, hidden=VECTOR), length=3)
    run = trainer(env, small_ppo(frame_stack=2, actor_keys=("seen",), lr=0, **RAW), num_envs=2)
    run.agent.controller.network.actor.weight1.data.normal_(0, 3)
    assert run.train(32)["approx_kl"] < 1e-7
    assert run.policy.act({"seen": [0.5]}) in range(4)


def test_a_lone_greyscale_image_is_stacked_unless_something_else_expects_one_frame():
    def frames(**settings):
        return trainer(partial(Anything, GREY), small_ppo(**settings), num_envs=2).agent.controller.frame_stack

    assert (frames(), frames(recurrent=True), frames(encoder=lambda _: torch.nn.Flatten())) == (4, 1, 1)


def test_a_stacked_policy_is_saved_exported_and_resumed(tmp_path):
    run = trainer("hotloop/Pendulum-v1", small_ppo(frame_stack=2, adaptive_kl=0.01), num_envs=2, total_steps=96)
    run.train(40)
    run.save(tmp_path / "run")
    resumed = hl.Trainer.load(tmp_path / "run")
    assert resumed.train()["lr"] == run.train()["lr"]
    assert_same(snapshot(resumed.agent), snapshot(run.agent))
    runtime = pytest.importorskip("onnxruntime")
    run.policy.export_onnx(tmp_path / "policy.onnx")
    obs = np.float32([[1, 0, 0.5]])
    inputs = {"obs": obs, "carry/frames": np.zeros((1, 2, 3), np.float32), "first": np.ones(1, bool)}
    action, _ = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    np.testing.assert_allclose(action, run.policy.act_batch(obs), atol=1e-5)


def test_the_networks_are_as_asked_and_stay_so(tmp_path):
    settings = small_ppo(activation="elu", critic_hidden=(5, 7), initial_std=0.3, lr=0, **RAW)
    run = trainer("Pendulum-v1", settings, num_envs=2)
    assert run.train(16)["action_std"] == pytest.approx(0.3)
    actor, obs = run.agent.controller.network.actor, torch.tensor([1.0, 0, -3])
    mean = actor.weight1 @ torch.nn.functional.elu(actor.weight0 @ obs + actor.bias0) + actor.bias1
    assert run.policy.act(obs) == pytest.approx(2 * mean.item(), abs=1e-6)
    assert run.agent.controller.network.critic.widths == [3, 5, 7, 1]
    run.save(tmp_path)
    with pytest.raises(ChangeError, match="activation"):
        hl.Trainer.load(tmp_path, changes={"activation": "relu"})
    assert trainer("Pendulum-v1", hl.PPO(), start_from=tmp_path).agent.settings.activation == "elu"


def test_weight_decay_shrinks_a_weight_that_has_no_gradient():
    run = trainer("Pendulum-v1", small_ppo(weight_decay=0.5, lr=0.1, value_weight=0, epochs=1), num_envs=2)
    before = run.agent.controller.network.critic.weight0.clone()
    run.train(16)
    torch.testing.assert_close(run.agent.controller.network.critic.weight0, 0.95 * before)


def test_clipped_rewards_are_learned_from_and_true_ones_logged():
    env = partial(Anything, pay=lambda obs, action: -7.0)
    ppo, dqn = trainer(env, small_ppo(reward_clip=1), num_envs=2), trainer(env, small_dqn(reward_clip=2, n_step=1))
    assert ppo.train(16)["episode_return"] == dqn.train(30)["episode_return"] == -35
    assert ppo.agent.rows.reward.unique() == -1 and dqn.agent.replay.sample(8).reward.unique() == -2
    offline = trainer(None, small_dqn(reward_clip=2, n_step=1), dataset=hl.record(lambda obs: 0, env, 2))
    assert offline.agent.draw_offline().reward.unique() == -2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adaptive_kl": 0.01, "lr": lambda progress: 1e-3}, "sets the rate itself"),
        ({"minibatches": 4, "minibatch_size": 64}, "Give only one"),
        ({"minibatches": 5000}, "holds no 5000 minibatches"),
        ({"activation": "swish"}, "one of"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        trainer("CartPole-v1", hl.PPO(**settings))


def jointed(joints):
    return partial(Anything, action_space=Box(-1, 1, (joints,)))


def test_the_rate_falls_with_the_joints_and_the_defaults_fit_a_short_rollout_that_is_given():
    rates = [trainer(jointed(joints), hl.PPO()).agent.settings.lr for joints in (2, 3, 6, 12, 100)]
    assert rates == pytest.approx([2e-3, 4e-4, 4e-4, 2e-4, 1e-4])
    settings = trainer(jointed(3), hl.PPO(rollout_steps=16, hidden=(8,))).agent.settings
    assert (settings.minibatch_size, settings.critic_hidden, settings.initial_std) == (128, None, 0.6)


def test_a_jointed_run_from_before_those_defaults_goes_on_as_it_was(tmp_path, monkeypatch):
    former = {"lr": 2e-3, "rollout_steps": 128, "minibatch_size": 128, "gae_lambda": 0.95, "hidden": (64, 64)}
    trainer(jointed(3), hl.PPO(**former, initial_std=1)).save(tmp_path)

    def as_format_1_had_it(manifest, version):
        manifest["trainer"]["defaults"] = {}
        for name in hl.PPO.settings_of_older_files.keys() - former.keys():
            del manifest["algorithm"]["settings"][name]

    monkeypatch.setattr("hotloop.io.archive.upgrade_manifest", as_format_1_had_it)
    for algorithm in (None, hl.PPO()):
        settings = hl.Trainer.load(tmp_path, jointed(3), algorithm=algorithm).agent.settings
        assert {name: getattr(settings, name) for name in former} == former and settings.critic_hidden is None


def test_a_run_from_saved_weights_keeps_the_learned_deviation_unless_it_is_given_a_new_one(tmp_path):
    run = trainer("Pendulum-v1", hl.PPO.rsl_rl(hidden=(8,), initial_std=0.5))
    run.agent.controller.distribution.parts[0].std.data.fill_(0.25)
    run.save(tmp_path)
    for settings, std in (
        (hl.PPO(), 0.25),
        (hl.PPO.rsl_rl(lr=lambda progress: 1e-3), 0.25),
        (hl.PPO.rsl_rl(initial_std=0.125), 0.125),
    ):
        controller = trainer("Pendulum-v1", settings, start_from=tmp_path).agent.controller
        assert controller.distribution.deviations()[0].item() == std
        assert_same(snapshot(controller.network), snapshot(run.agent.controller.network))
    resumed = hl.Trainer.load(tmp_path, changes={"adaptive_kl": None, "lr": lambda progress: 0.125})
    assert resumed.train(24 * 8)["lr"] == 0.125 and hl.PPO.rsl_rl(clip=0.1).value_clip == 0.1
