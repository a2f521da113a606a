"""ManiSkill, MuJoCo Playground and Isaac Lab: mocks of what they document, and the real packages where installed."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import pytest
import torch
from toys import assert_same, small_ppo, trainer

import hotloop as hl
from hotloop.envs import make_env
from hotloop.errors import DeviceError, EnvError
from hotloop.trees import tree_map

ACTIONS = torch.tensor([[1.0], [0.0]])  # in every mock, the first row terminates at step 2 and the second is cut at 3
FINALS = [[1, 1], [2, 2], [1, 3], [2, 1], [1, 2], [2, 3]]


def six_steps(env, seed=0, actions=ACTIONS):
    env.reset(seed)
    return tree_map(lambda *parts: torch.stack(parts), *[tree_map(torch.clone, env.step(actions)) for _ in range(6)])


def check_endings(env):
    """An observation's state is the step count, and a label drawn at each start."""
    o = six_steps(env)
    ended, obs, finals = o.terminated | o.truncated, o.obs["state"], o.next_obs["state"]
    assert finals[..., 0].tolist() == FINALS
    assert o.terminated.T.tolist() == [[False, True] * 3, [False] * 6]
    assert o.truncated.T.tolist() == [[False] * 6, [False, False, True] * 2]
    assert_same(obs[..., 0], finals[..., 0] * ~ended)
    assert_same(obs[..., 1] != finals[..., 1], ended)
    assert len(obs[..., 1].unique()) == 7
    return o


class BaseEnv(gym.Env):
    """ManiSkill's: batched, never resetting itself, reusing its buffer, and drawing on torch's global generator."""

    __module__ = "mani_skill.mock"
    single_observation_space = gym.spaces.Dict(state=gym.spaces.Box(0, 3, (2,)))
    single_action_space, num_envs, device = gym.spaces.Box(-1, 1, (1,)), 2, torch.device("cpu")

    def __init__(self):
        self.state = torch.zeros(2, 2)

    def reset(self, *, seed=None, options=None):
        rows = options["env_idx"] if options else torch.arange(2)
        self.state[rows, 0] = 0
        self.state[rows, 1] = torch.rand(len(rows), generator=seed and torch.Generator().manual_seed(seed[0]))
        return {"state": self.state}, {}

    def step(self, action):
        self.state[:, 0] += 1
        success = (self.state[:, 0] >= 2) & (action[:, 0] > 0)
        return {"state": self.state}, action[:, 0], success, self.state[:, 0] >= 3, {"success": success}


class AutoReset(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if (ended := terminated | truncated).any():
            info = {"final_observation": tree_map(torch.clone, obs), "final_info": info}
            obs, _ = self.env.reset(options={"env_idx": ended.nonzero()[:, 0]})
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("wrap", [gym.Wrapper, AutoReset])
def test_maniskill_endings_follow_the_seed_and_spare_the_global_generator(wrap):
    env, before = make_env(wrap(BaseEnv()), device="cpu"), torch.get_rng_state()
    o = check_endings(env)
    assert_same(o.success, o.terminated)
    assert_same(torch.get_rng_state(), before)
    torch.rand(1)
    assert_same(six_steps(env), o)
    assert "success_rate" in trainer(wrap(BaseEnv()), small_ppo()).train(32)


def test_maniskill_on_another_device_or_from_a_factory_is_refused():
    with pytest.raises(DeviceError, match="on cpu, not meta"):
        make_env(BaseEnv(), device="meta")
    with pytest.raises(EnvError, match="batched simulator, itself"):
        make_env(BaseEnv, device="cpu")


def test_a_dataset_takes_its_spaces_from_a_simulator_on_another_device():
    simulator, zeros = BaseEnv(), torch.zeros(3)
    simulator.device = torch.device("meta")
    arrays = {"observations": {"state": torch.ones(3, 2)}, "actions": zeros, "terminals": zeros, "timeouts": zeros}
    assert hl.load_dataset(arrays, gym.Wrapper(simulator)).action_space == BaseEnv.single_action_space


def test_the_real_maniskill_gives_the_same_steps_bare_and_wrapped():
    pytest.importorskip("mani_skill.envs")
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    bare = gym.make("PushCube-v1", obs_mode="state_dict", sim_backend="cpu", render_backend="none", max_episode_steps=3)
    wrapped = [bare, ManiSkillVectorEnv(bare), ManiSkillVectorEnv(bare, auto_reset=False)]
    first, *others = (six_steps(make_env(env, device="cpu"), actions=torch.ones(1, 8)) for env in wrapped)
    assert_same(others, [first, first], tolerance=1e-5)
    assert first.truncated[:, 0].tolist() == [False, False, True] * 2
    assert not first.obs["agent"]["qvel"][2].any() and first.next_obs["agent"]["qvel"][2].any()
    assert trainer(CPUGymWrapper(bare), small_ppo(minibatch_size=8)).train(8)["episode_length"] == 3


class Data(NamedTuple):
    state: Any

    def where(self, done, other):
        return Data(pytest.importorskip("jax").numpy.where(done, other.state, self.state))


class State(NamedTuple):
    data: Data
    obs: Any
    reward: Any
    done: Any


class MjxEnv:
    """Playground's: pure functions of one environment, whose time limit is only in its config."""

    __module__ = "mujoco_playground.mock"
    action_size = 1

    def __init__(self, repeats=1):
        self.jax, self.unwrapped = pytest.importorskip("jax"), self
        self._config = {"episode_length": 3, "action_repeat": repeats}

    def reset(self, key):
        state = self.jax.random.uniform(key, (2,)).at[0].set(0)
        return State(Data(state), {"state": state}, state[0], state[0])

    def step(self, before, action):
        state = before.data.state.at[0].add(1)
        return State(Data(state), {"state": state}, action[0], ((state[0] >= 2) & (action[0] > 0)).astype(float))


def test_playground_endings_seeds_and_saved_state():
    simulator = MjxEnv()
    env = make_env(simulator, 2, "cpu")
    check_endings(env)
    assert_same(make_env(simulator, 2, "cpu").reset(1)[0]["state"][0], env.reset(0)[0]["state"][1])
    env.step(ACTIONS)
    saved, expected = env.state_dict(), env.step(ACTIONS)
    assert env.load_state_dict(saved) and not env.load_state_dict({})
    assert_same(env.step(ACTIONS), expected)


def test_playground_repeats_actions_as_its_config_says():
    o = six_steps(make_env(MjxEnv(repeats=2), 2, "cpu"), actions=-ACTIONS)
    assert o.reward[:, 0].tolist() == [-2] * 6 and o.truncated[:, 0].tolist() == [False, True] * 3


def test_playgrounds_training_wrapper_is_refused():
    wrapper = type("BraxAutoResetWrapper", (MjxEnv,), {"__module__": MjxEnv.__module__})
    with pytest.raises(EnvError, match="overwrites final observations"):
        make_env(wrapper(), device="cpu")


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_the_real_playground_keeps_its_final_observations(impl):
    registry = pytest.importorskip("mujoco_playground").registry
    simulator = registry.load("CartpoleBalance", config_overrides={"impl": impl, "episode_length": 3})
    o = six_steps(make_env(simulator, 2, "cpu"), actions=torch.ones(2, 1))
    assert o.truncated.T.tolist() == [[False, False, True] * 2] * 2
    pushes = (o.next_obs[..., 3] / 0.1).round()  # each adds about 0.1 to the cart's speed
    assert pushes.T.tolist() == [[1, 2, 3] * 2] * 2 and (o.obs[2, :, 3].abs() < 0.05).all()
    assert len(o.obs[2::3, :, 0].unique()) == 4


class Isaac(BaseEnv):
    """Resets within the step, and leaves final_obs in its extras for good."""

    is_vector_env, common_step_counter, curriculum_manager, max_episode_length = True, 0, None, 1

    def __init__(self, **config):
        super().__init__()
        self.cfg, self.extras = SimpleNamespace(**{"is_finite_horizon": False} | config), {}
        self.episode_length_buf = torch.zeros(2, dtype=torch.int64)

    def reset(self, *, seed=None, options=None):
        return super().reset(options=options)

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        if (ended := terminated | truncated).any():
            self.extras["final_obs"] = tree_map(torch.clone, obs)
            self.reset(options={"env_idx": ended.nonzero()[:, 0]})
        return obs, reward, terminated, truncated, self.extras


def test_the_isaac_lab_example_against_a_mock():
    adapter = runpy.run_path(Path(__file__).parents[2] / "examples/simulators/isaac_lab.py")["IsaacLab"]
    check_endings(adapter(Isaac(compute_final_obs=True)))
    o = six_steps(adapter(Isaac(is_finite_horizon=True)))
    assert o.terminated[:, 1].tolist() == [False, False, True] * 2
    with pytest.warns(hl.HotloopWarning, match="Isaac Lab gives no final observation"):
        assert six_steps(adapter(Isaac())).next_obs["state"][:, 1, 0].tolist() == [1, 2, 2] * 2


def test_a_batched_simulator_with_no_adapter_is_refused():
    with pytest.raises(EnvError, match="examples/simulators"):
        make_env(type("Batched", (gym.Env,), {"is_vector_env": True})(), device="cpu")
