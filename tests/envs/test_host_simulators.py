"""Stable-Baselines3, envpool and ALE, and what holds for every simulator that steps while its caller works."""

import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from toys import VECTOR, Anything, Counter, assert_same, small_dqn, trainer

import hotloop as hl
from hotloop.envs import make_env
from hotloop.errors import EnvError
from hotloop.trees import tree_map

COUNTERS = [partial(Counter, 2, terminates=True), partial(Counter, 3)]


def vec_env(kind, factories):
    sb3 = pytest.importorskip("stable_baselines3.common.vec_env")
    if kind == "subproc":
        if "fork" not in multiprocessing.get_all_start_methods():
            pytest.skip("other start methods take seconds")
        return sb3.SubprocVecEnv(factories, start_method="fork")
    return sb3.VecMonitor(sb3.DummyVecEnv(factories))


def pong(**options):
    return pytest.importorskip("ale_py").AtariVectorEnv("pong", 2, stack_num=1, **options)


def cartpole_pool(**options):
    pytest.importorskip("envpool_assets")  # without it, importing envpool raises FileNotFoundError
    envpool = pytest.importorskip("envpool")
    return envpool.make("CartPole-v1", env_type="gymnasium", num_envs=2, seed=0, **options)


class GymnasiumEnvPoolMixin(VectorEnv, gym.Env):
    """As envpool documents itself: both kinds of environment at once, next-step resets, and no seed at reset."""

    __module__ = "envpool.mock"
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012  (as another environment can leave the base class's)
    single_observation_space, single_action_space, num_envs = VECTOR, Counter.action_space, 2

    def __init__(self, batch_size=2):
        self.config, self.members = {"batch_size": batch_size}, SyncVectorEnv(COUNTERS)

    def reset(self):
        return self.members.reset()

    def send(self, action):
        self.results = self.members.step(action)

    def recv(self):
        return self.results


def outcomes(env, steps, seed=0):
    env.reset(seed)
    actions = torch.randint(2, (steps, env.num_envs), generator=torch.Generator().manual_seed(0))
    each = [tree_map(torch.clone, env.step(action)) for action in actions]
    return tree_map(lambda *parts: torch.stack(parts), *each)


@pytest.mark.parametrize("build", [partial(vec_env, "dummy", COUNTERS), GymnasiumEnvPoolMixin], ids=["sb3", "envpool"])
def test_endings_and_final_observations(build):
    o = outcomes(make_env(build(), device="cpu"), 8)
    short, long = (tree_map(lambda x, i=i: x[o.valid[:, i], i].flatten().tolist()[:6], o) for i in range(2))
    assert short.next_obs == [1, 2] * 3 and short.terminated == [False, True] * 3 and not any(short.truncated)
    assert long.next_obs == [1, 2, 3] * 2 and long.truncated == [False, False, True] * 2 and not any(long.terminated)


@pytest.mark.parametrize("kind", ["dummy", "subproc"])
def test_sb3_gives_what_its_members_do(kind):
    factories = [partial(Anything, gym.spaces.Dict(x=VECTOR), gym.spaces.Discrete(2), length=n) for n in (2, 3)]
    factories = [lambda make=make: Graded(make()) for make in factories]
    adapted, direct = make_env(vec_env(kind, factories), device="cpu"), make_env(SyncVectorEnv(factories), device="cpu")
    found, expected = outcomes(adapted, 7, seed=5), outcomes(direct, 7, seed=5)
    adapted.close()
    assert_same(*(o._replace(success=o.success[o.truncated]) for o in (found, expected)))
    assert adapted.overlaps == (kind == "subproc") and adapted.reports_success


class Graded(gym.Wrapper):
    """Adds masks, which it does not enforce, and a success flag."""

    def reset(self, **options):
        return self.env.reset(**options)[0], {"action_mask": np.array([1, 0], np.int8)}

    def step(self, action):
        *step, _ = self.env.step(action)
        return *step, {"action_mask": np.array([action, 1], np.int8), "is_success": bool(action)}


def test_sb3_trains_and_is_not_rebuilt_for_evaluation():
    run = trainer(vec_env("dummy", COUNTERS), small_dqn())
    assert run.train(48)["episode_length"] == pytest.approx(48 / 20)
    assert len(run.evaluate(1).returns) == 1


@pytest.mark.filterwarnings("error:EnvPool seeds", "ignore:.*precision lowered")
def test_envpool_gives_only_real_transitions():
    o = outcomes(make_env(cartpole_pool(), device="cpu"), 100)
    before, after, valid = o.obs[:-1], o.next_obs[1:], o.valid[1:]
    assert_same(after[valid][:, 0], before[valid][:, 0] + 0.02 * before[valid][:, 1], tolerance=1e-6)
    assert o.terminated.any() and torch.equal(valid, ~o.terminated[:-1])


def test_ale_gives_the_same_first_episode_in_both_modes():
    modes = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
    games = [pong(max_num_frames_per_episode=120, noop_max=0, autoreset_mode=mode) for mode in modes]
    same, later = (outcomes(make_env(game, device="cpu"), 35) for game in games)
    end = same.truncated[:, 0].nonzero()[0].item()
    assert_same(same.next_obs[: end + 1], later.next_obs[: end + 1])
    assert not torch.equal(same.obs[end], same.next_obs[end]) and same.valid.all() and not later.valid[end + 1].any()


@pytest.mark.parametrize("build", [pong, cartpole_pool, GymnasiumEnvPoolMixin])
def test_a_pool_whose_order_depends_on_timing_is_refused(build):
    with pytest.raises(EnvError, match="without batch_size"):
        make_env(build(batch_size=1), device="cpu")


@pytest.mark.filterwarnings("ignore:.*while waiting for a pending call")
@pytest.mark.parametrize(
    "build",
    [pong, lambda: AsyncVectorEnv([Anything] * 2), lambda: vec_env("subproc", [Anything] * 2)],
    ids=["ale", "async", "sb3"],
)
def test_a_reset_discards_the_step_in_flight(build):
    env = make_env(build(), device="cpu")
    expected = outcomes(env, 3)
    env.send(torch.ones(2, dtype=torch.int64))
    assert env.overlaps
    assert_same(outcomes(env, 3), expected)
    env.send(torch.ones(2, dtype=torch.int64))
    env.close()


class Gated(Counter):
    """Pays its action, once it is let through."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def step(self, action):
        return self.obs, float(action) if self.gate.wait(10) else -1.0, False, False, {}


def test_send_returns_before_the_step_and_keeps_its_own_copy_of_the_action():
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("the gate is inherited")
    gate, action = multiprocessing.get_context("fork").Event(), torch.ones(1, dtype=torch.int64)
    env = make_env(AsyncVectorEnv([lambda: Gated(gate)], context="fork"), device="cpu")
    env.reset(0)
    env.send(action)
    action.zero_()
    gate.set()
    assert env.collect().reward.item() == 1
    env.close()


def test_a_wrapped_pool_is_stepped_through_its_wrapper():
    env = make_env(gym.wrappers.vector.TransformReward(pong(), lambda reward: reward + 7), device="cpu")
    assert not env.overlaps and (outcomes(env, 2).reward == 7).all()


class Forgetful(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def test_a_simulator_with_no_final_observation_is_named_once():
    env = make_env(Forgetful(SyncVectorEnv(COUNTERS, autoreset_mode=AutoresetMode.SAME_STEP)), device="cpu")
    with pytest.warns(hl.HotloopWarning, match="SyncVectorEnv gives no final observation.*time limit") as caught:
        o = outcomes(env, 6)
    assert len(caught) == 1 and o.next_obs[:, 1, 0].tolist() == [1, 2, 2] * 2
