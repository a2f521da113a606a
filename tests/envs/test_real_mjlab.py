"""The adapter against mjlab's own stepping, and against plain MuJoCo. Warp compiles its kernels on the first run."""

import random

import numpy as np
import pytest
import torch
from toys import assert_same, trainer

import hotloop as hl
from hotloop.envs import make_env
from hotloop.errors import EnvError
from hotloop.trees import tree_map

registry = pytest.importorskip("mjlab.tasks.registry")
mjlab = pytest.importorskip("mjlab")
mujoco = pytest.importorskip("mujoco")

pytestmark = pytest.mark.xdist_group("mjlab")  # so that one worker compiles
CARTPOLE, GO1 = "Mjlab-Cartpole-Balance", "Mjlab-Velocity-Flat-Unitree-Go1"
LIMIT = 5
PUSHES = torch.tensor([[1.0], [0.2], [-0.5]])  # the first cart gets too fast at step 3


def cartpole(*, ends=True, noise=False):
    """Every episode starts alike. The actor's terms have a history, and one is late. The critic's are kept apart."""
    config = registry.load_env_cfg(CARTPOLE)
    config.scene.num_envs, config.episode_length_s = len(PUSHES), (LIMIT - 0.5) * 0.05
    for event in config.events.values():
        event.params |= {"position_range": (0.02, 0.02), "velocity_range": (0.0, 0.0)}
    config.observations["critic"] = registry.load_env_cfg(CARTPOLE).observations["critic"]
    config.observations["critic"].concatenate_terms = False
    actor = config.observations["actor"]
    actor.history_length = 3
    actor.terms["cart_vel"].delay_min_lag = actor.terms["cart_vel"].delay_max_lag = 1
    if noise:
        actor.terms["cart_pos"].noise = mjlab.utils.noise.GaussianNoiseCfg(std=0.1)
    too_fast = mjlab.managers.TerminationTermCfg(func=lambda env: env.sim.data.qvel[:, 0] > 1.2)
    config.terminations = config.terminations | {"too_fast": too_fast} if ends else {}
    return mjlab.envs.ManagerBasedRlEnv(config, "cpu")


def stacked(step, count, actions=PUSHES):
    return tree_map(lambda *x: torch.stack(x), *[tree_map(torch.clone, step(actions)) for _ in range(count)])


def through_the_adapter(simulator, count, seed=0):
    env = make_env(simulator, device="cpu")
    env.reset(seed)
    simulator.episode_length_buf.zero_()
    return stacked(env.step, count)


def by_itself(simulator, count):
    simulator.reset()
    return stacked(lambda action: simulator.step(action)[:4], count)


@pytest.fixture(scope="module")
def outcomes():
    return through_the_adapter(cartpole(), 2 * LIMIT + 1)


def test_the_agent_meets_what_mjlabs_own_resets_give(outcomes):
    o = outcomes
    assert_same((o.obs, o.reward, o.terminated, o.truncated), by_itself(cartpole(), len(o.reward)), tolerance=1e-6)
    assert o.terminated.nonzero().tolist() == [[2, 0], [5, 0], [8, 0]]
    assert o.truncated.nonzero().tolist() == [[4, 1], [4, 2], [9, 1], [9, 2]]


def test_a_final_observation_is_what_an_episode_without_an_end_shows(outcomes):
    endless = by_itself(cartpole(ends=False), LIMIT)[0]
    for row, length in enumerate([3, LIMIT, LIMIT]):
        ages = torch.arange(len(outcomes.reward)) % length
        expected = tree_map(lambda x, row=row, ages=ages: x[ages, row], endless)
        assert_same(tree_map(lambda x, row=row: x[:, row], outcomes.next_obs), expected, tolerance=1e-6)


def test_a_final_observation_is_where_plain_mujoco_ends(outcomes):
    model = cartpole().sim.mj_model
    data = mujoco.MjData(model)
    data.qpos[:], data.ctrl[:] = 0.02, PUSHES[2].item()
    mujoco.mj_step(model, data, nstep=5 * LIMIT)
    final = torch.cat([term[LIMIT - 1, 2] for term in outcomes.next_obs["critic"].values()])
    (position, angle), speeds = data.qpos, data.qvel
    np.testing.assert_allclose(final, [position, np.cos(angle), np.sin(angle), *speeds], atol=1e-4)


def test_noise_follows_the_seed_and_spares_the_global_generators():
    simulator = cartpole(noise=True)
    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    first, again, other = (through_the_adapter(simulator, 4, seed) for seed in (0, 0, 1))
    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()) == before
    assert_same(first, again)
    assert not torch.equal(first.obs["actor"], other.obs["actor"])
    assert_same(first.obs["actor"][:, 1:], first.next_obs["actor"][:, 1:])  # though the first cart was reset


def test_a_trainer_evaluates_in_the_one_simulator_and_goes_on():
    simulator = cartpole()
    with pytest.raises(EnvError, match="inside it"):
        make_env(mjlab.rl.RslRlVecEnvWrapper(simulator), device="cpu")
    run = trainer(simulator, hl.PPO.rsl_rl(hidden=(8,), rollout_steps=4, actor_keys=("actor",)), log_info=("log",))
    run.train(12)
    assert run.evaluate(3).lengths.tolist() == [LIMIT] * 3 and run.call("common_step_counter") == [4]
    assert run.train(24)["info/log/Episode_Reward/smooth_reward"] > 0 and simulator.cfg.auto_reset


@pytest.mark.slow
def test_a_legged_robot_by_its_id():
    def frictions(run):
        return run.env.simulator.sim.model.geom_friction.clone()

    settings = hl.PPO.rsl_rl(hidden=(8,), rollout_steps=4, actor_keys=("actor",), critic_keys=("critic",))
    run, same, other = (trainer(GO1, settings, num_envs=2, seed=seed, log_info=("log",)) for seed in (0, 0, 1))
    assert torch.equal(frictions(run), frictions(same)) and not torch.equal(frictions(run), frictions(other))

    # The first robot meets its time limit at once. The second's command metrics must grow by one step, not by two.
    simulator = run.env.simulator
    simulator.episode_length_buf[:] = torch.tensor([simulator.max_episode_length - 1, 0])
    command = simulator.command_manager.get_term("twist")
    before = command.metrics["error_vel_xy"][1].item()
    outcome = run.env.step(torch.zeros(2, 12))
    error = (command.command[1, :2] - command.robot.data.root_link_lin_vel_b[1, :2]).norm().item()
    one_step = error * simulator.step_dt / command.cfg.resampling_time_range[1]
    assert outcome.truncated.tolist() == [True, False] and one_step > 0
    assert command.metrics["error_vel_xy"][1].item() - before == pytest.approx(one_step, rel=1e-3)

    same.env.simulator.episode_length_buf[0] = simulator.max_episode_length - 2
    logged = "Episode_Reward/upright", "Metrics/twist/error_vel_xy", "Metrics/slip_velocity_mean"
    assert {f"info/log/{name}" for name in logged} <= same.train(8).keys() and same.updates == 20
