"""Settings under which nothing can be learned are repaired, or named before the first step."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from toys import Anything, Counter, random_play, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop.agents import DQNAgent
from hotloop.errors import CapacityError, CaptureError, SettingError, SpaceError
from hotloop.nets.normalizers import FeatureMoments, SparingMoments
from hotloop.testing import check_agent
from hotloop.testing.recorded import Recorded

CARTPOLE, PENDULUM = "hotloop/CartPole-v1", "hotloop/Pendulum-v1"


@pytest.mark.parametrize(("algorithm", "num_envs"), [(hl.PPO(), 8), (hl.PPO(), 1024), (hl.DQN(), 1), (hl.DQN(), 256)])
@pytest.mark.filterwarnings("error")
def test_a_run_that_will_make_no_update_says_so_before_its_first_step(algorithm, num_envs):
    run = trainer(CARTPOLE, algorithm, num_envs=num_envs)
    with pytest.raises(hl.HotloopWarning, match="will make no update"):
        run.train(900)
    assert run.steps == 0


@pytest.mark.parametrize("small", [small_dqn, small_ppo, small_sac, small_fmq, small_mpc])
def test_each_call_of_a_run_with_no_length_learns(small, tmp_path):
    run = trainer(CARTPOLE if small is small_dqn else PENDULUM, small(), num_envs=4)
    for call in range(4):
        weights = [x.clone() for x in run.agent.controller.parameters()]
        run.train(32)
        assert not all(map(torch.equal, weights, run.agent.controller.parameters()))
        if call == 1:
            run.save(tmp_path)
            run = hl.Trainer.load(tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [(small_dqn(lr=0), "lr is 0"), (small_dqn(capacity=2), "Raise capacity"), (small_dqn(n_step=200), "n_step=200")],
)
def test_futile_settings_are_named(algorithm, cause):
    with pytest.warns(hl.HotloopWarning, match=cause):
        trainer(CARTPOLE, algorithm)


def test_fmq_with_many_environments_goes_on_measuring_after_its_start_states():
    run = trainer(PENDULUM, small_fmq(learning_starts=64, updates_per_step=0.1, capacity=10**4), num_envs=64)
    run.train(64 * 40)
    speed = run.agent.controller.normalizer.parts[0].scale[2]
    assert speed > 1.5  # it starts between -1 and 1


@pytest.mark.parametrize("small", [small_fmq, small_mpc])
def test_noise_on_a_feature_that_never_moved_hardly_changes_a_value(small):
    data = random_play().transitions()
    obs, next_obs = (torch.cat([x, torch.full((len(x), 1), 0.3)], 1) for x in (data.obs, data.next_obs))
    run = trainer(
        None, small(), dataset=hl.OfflineDataset.from_transitions(obs, data.action, data.reward, next_obs, *data[4:])
    )
    run.pretrain(20)
    clean, noisy = (run.policy.with_options(seed=0).value([1, 0, 0, 0.3 + noise]) for noise in (0, 0.001))
    assert noisy == pytest.approx(clean, rel=0.01)


@pytest.mark.parametrize("moments", [FeatureMoments, SparingMoments])
def test_any_scale_comes_out_usable_and_a_still_feature_is_not_magnified(moments):
    signal = torch.linspace(-1, 1, 1001, dtype=torch.float64)[:, None]
    rows = (signal * torch.tensor([1, 1e3, 1e-7, 1e12, 0, 0]) + torch.tensor([1e5, 1e5, 0, 0, 0, 1e5])).float()
    normalizer = moments((6,))
    normalizer.update(rows, torch.ones(len(rows), dtype=torch.bool))
    assert normalizer(rows)[:, :4].std(0).tolist() == pytest.approx([1] * 4, abs=0.35)
    assert (normalizer(rows + 0.01) - normalizer(rows))[:, 4:].abs().max() < 0.02


def test_dqn_leaves_usual_features_as_they_are_and_learns_beside_a_huge_one():
    def pay(obs, action):
        return (obs[0] > 0) == action

    env = partial(Anything, Box(np.float32([-1, 99_000]), np.float32([1, 101_000])), Discrete(2), pay, length=1)
    run = trainer(env, small_dqn(n_step=1, gamma=0, lr=0.01, batch_size=64, capacity=1000), num_envs=4)
    run.train(600)
    assert run.evaluate(100).mean_return > 0.9
    assert run.agent.controller.network.normalizer(torch.tensor([[0.3, 1e5]]))[0, 0] == 0.3


class Scheduled(DQNAgent):
    weight = 1.0

    def anneal(self, clock):
        super().anneal(clock)
        self.weight = 1 - clock.steps / clock.total

    def loss(self, predicted, target):
        return self.weight * super().loss(predicted, target)


def own(agent):
    return type("Own", (hl.DQN,), {"build": lambda self, *args: agent(self, *args)})(**vars(small_dqn()))


@pytest.mark.parametrize("mode", [{"capture": Recorded}, {"compile": True}])
def test_a_python_float_that_is_scheduled_in_a_recorded_loss_is_named(mode, monkeypatch):
    monkeypatch.setattr("hotloop.graphs.inductor.compile_fx", lambda graph, *_: graph)
    with pytest.warns(hl.HotloopWarning, match=r"self\.weight has gone from .*Scheduled\.loss") as caught:
        trainer(CARTPOLE, own(Scheduled), log_every=20, **mode).train(100)
    assert len(caught) == 1


def test_the_advice_for_a_discrete_dataset_works():
    dataset = random_play("CartPole-v1")
    for env, algorithm in ((None, small_fmq()), ("CartPole-v1", small_ppo())):
        with pytest.raises((SettingError, SpaceError), match="DQN, MPC and BC learn from a dataset of these actions"):
            trainer(env, algorithm, dataset=dataset)
    for algorithm in (small_dqn(), small_mpc(), hl.BC()):
        assert trainer(None, algorithm, dataset=dataset).pretrain(2)["updates"] == 2
    assert trainer("CartPole-v1", small_dqn(), dataset=dataset).train(30)["updates"]


def test_imitation_keeps_no_replay():
    camera = Box(0, 255, (224, 224, 3), np.uint8)
    episode = {"observations": np.zeros((3, *camera.shape), np.uint8), "actions": np.zeros((2, 1))}
    env, dataset = partial(Anything, camera, Box(-1, 1, (1,))), hl.OfflineDataset.from_episodes([episode])
    assert trainer(env, hl.FMQ(capacity=10**8), dataset=dataset).agent.replay.online is None


@pytest.mark.parametrize("small", [small_dqn, small_ppo, small_sac, small_fmq, small_mpc])
def test_networks_that_cannot_fit_are_refused(small):
    with pytest.raises(CapacityError, match="hidden"):
        trainer(CARTPOLE if small is small_dqn else PENDULUM, small(hidden=(10**6, 10**6)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_where_the_caller_has_switched_gradients_off(mode, tmp_path):
    with mode():
        run = trainer(CARTPOLE, small_dqn(), total_steps=60)
        run.train(30), run.save(tmp_path)
        assert hl.Trainer.load(tmp_path).train()["grad_norm"] > 0 and not torch.is_grad_enabled()


def test_another_default_dtype_is_named():
    run = trainer(Counter, small_dqn())
    torch.set_default_dtype(torch.float64)
    try:
        for call in (partial(trainer, Counter, small_dqn()), partial(run.train, 30)):
            with pytest.raises(SettingError, match="set_default_dtype"):
                call()
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_host_read_in_due_and_a_step_with_no_environment_are_named():
    class Reading(DQNAgent):
        def due(self, clock):
            if self.optimizer.steps < 10**6:
                yield from super().due(clock)

    with pytest.raises(CaptureError, match=r"due reads a tensor(.|\n)*optimizer\.steps"):
        check_agent(own(Reading), CARTPOLE, steps=60)
    with pytest.raises(SettingError, match="no environment"):
        step = hl.contract.Step(*[torch.zeros(1)] * 9)
        trainer(None, small_fmq(), dataset=random_play()).agent.observe(step)
