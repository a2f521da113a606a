"""What an environment hands in is right, or is converted without loss, or is refused with its cause."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from toys import VECTOR, Anything, Counter, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop.errors import EnvError, NonFiniteError, SettingError, SpaceError
from hotloop.testing import check_agent

PUSH = Box(-1, 1, (1,))
AGENTS = {"ppo": partial(small_ppo, minibatch_size=8), "sac": small_sac, "fmq": small_fmq, "mpc": small_mpc}
AGENTS["dqn"] = small_dqn


class Changed(gym.Env):
    """A `Counter` whose results pass through `change`, which also gets the number of steps so far."""

    def __init__(self, change, space=VECTOR, actions=Counter.action_space, length=6):
        self.observation_space, self.action_space = space, actions
        self.inner, self.change, self.actions = Counter(length), change, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inner.reset()
        return hl.trees.tree_map(torch.Tensor.numpy, hl.spaces.structure.example_of(self.observation_space)), {}

    def step(self, action):
        self.actions.append(action)
        result = dict(zip(("obs", "reward", "terminated", "truncated", "info"), self.inner.step(action), strict=True))
        return tuple((result | self.change(len(self.actions), result)).values())


def at_step(number, **values):
    return lambda step, result: values if step == number else {}


def always(**values):
    return lambda step, result: values


def stored_pairs(run):
    data = hl.OfflineDataset.from_replay(run.agent.replay, action_space=run.policy.action_space).transitions()
    return data.obs.flatten().tolist(), data.next_obs.flatten().tolist()


def is_finite(run):
    return all(not x.isnan().any() for x in run.agent.state_dict().values())


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("name", AGENTS)
def test_a_bad_observation_stops_the_run_at_once_and_leaves_no_trace(name, bad):
    env = Changed(at_step(10, obs=np.array([bad])), actions=Discrete(2) if name == "dqn" else PUSH)
    run = trainer(env, AGENTS[name](), total_steps=40)
    with pytest.raises(NonFiniteError, match="observation held NaN or an infinity"):
        run.train()
    assert run.steps == len(env.actions) == 10
    row = run.train()
    assert (row["steps"], row["dropped_steps"]) == (40, 1) and run.updates and is_finite(run)
    assert np.isfinite(env.actions).all()
    if name != "ppo":
        obs, next_obs = stored_pairs(run)
        assert len(obs) == 39 and next_obs == [x + 1 for x in obs]


@pytest.mark.parametrize(
    ("space", "good", "bad", "error", "cause"),
    [
        (Discrete(3), 1, 5, SpaceError, r"lay outside Discrete\(3\)"),
        (Discrete(3), 1, -1, SpaceError, "lay outside"),
        (Discrete(3), 1.0, 1.5, EnvError, "holds 1.5, but its space has whole numbers"),
        (MultiDiscrete([2, 9]), [1, 8], [8, 1], SpaceError, "lay outside"),
        (MultiBinary(2), [True, False], [0, 2], SpaceError, "lay outside"),
        (Box(0, 255, (1,), np.uint8), [7], [300], EnvError, "holds 300"),
        (Box(0, 255, (1,), np.uint8), [7.0], [0.5], EnvError, "holds 0.5"),
        (VECTOR, torch.ones(1, requires_grad=True), ["one"], EnvError, "real numbers"),
        (VECTOR, [1], [None], EnvError, "real numbers"),
        (Dict(a=VECTOR, b=VECTOR), {"b": [1], "a": [1]}, {"a": [1], "b": [np.nan]}, NonFiniteError, "'b' held NaN"),
        (Dict(a=VECTOR, b=VECTOR), {"b": [1], "a": [1]}, {"a": [1], "b": [1, 2]}, EnvError, r"\['b'\] has shape"),
        (Dict(a=VECTOR, b=VECTOR), {"b": [1], "a": [1], "c": 0}, {"a": [1]}, EnvError, "must have 'b'"),
    ],
)
def test_a_value_outside_its_space_is_named_in_training_in_evaluation_and_in_acting(space, good, bad, error, cause):
    env = partial(Changed, lambda step, result: {"obs": bad if step == 3 else good}, space)
    run = trainer(env, small_dqn(), total_steps=50)
    with pytest.raises(error, match=cause):
        run.train()
    assert run.steps in (2, 3)
    with pytest.raises(error, match=cause):
        run.evaluate(1)
    with pytest.raises((SpaceError, NonFiniteError), match="observation"):
        run.policy.act(bad)


@pytest.mark.parametrize(
    "values",
    [
        {"reward": np.array([1.0])},
        {"reward": torch.ones(1, 1, requires_grad=True)},
        {"reward": True},
        {"terminated": np.array([False])},
        {"terminated": torch.tensor(0)},
        {"info": None},
        {"info": {"episode": 7, "lives": "many"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("by_id", [False, True])
def test_results_in_another_form_train(values, by_id):
    make = partial(Changed, always(**values))
    env = (lambda: gym.make(gym.envs.registration.EnvSpec("Mine-v0", make))) if by_id else make
    assert trainer(env, small_dqn()).train(24)["episode_return"] == 6


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"reward": None}, "reward must hold real"), ({"reward": [1, 2]}, r"shape \(2,\)"), ({"info": [1]}, "a dict")],
)
def test_results_with_no_meaning_are_named(values, cause):
    with pytest.raises(EnvError, match=cause):
        trainer(Changed(always(**values)), small_dqn()).train(24)


class NoSeed(Counter):
    def reset(self):
        return self.obs


class NoInfo(Counter):
    def reset(self, **options):
        return self.obs


class FourValues(Counter):
    def step(self, action):
        return self.obs, 1.0, False, {}


@pytest.mark.parametrize("wrap", [lambda env: env, partial(gym.wrappers.TimeLimit, max_episode_steps=5)])
@pytest.mark.parametrize(("old", "change"), [(NoSeed, "seed=None"), (NoInfo, "observation, info"), (FourValues, "two")])
def test_the_old_gym_api_is_told_what_to_change(old, change, wrap):
    with pytest.raises(EnvError, match=f"old Gym API.*{change}"):
        trainer(wrap(old()), small_dqn()).train(24)


class OlderGenerator(Counter):
    np_random = property(lambda self: self.generator)

    def reset(self, *, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.RandomState(seed % 2**32)
        self.obs[:] = -self.generator.randint(3)
        return self.obs, {}

    def state_dict(self):
        return {"obs": self.obs}

    def load_state_dict(self, state):
        self.obs = state["obs"].copy()


def test_a_random_state_trains_and_resumes(tmp_path):
    run = trainer(OlderGenerator, small_dqn(), total_steps=60)
    run.train(25)
    run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, OlderGenerator)
    run.train(), resumed.train()
    assert stored_pairs(resumed) == stored_pairs(run)


class Brittle(hl.envs.DeviceTask):
    """Counts to 20, but the physics of the first `brittle` copies blow up at 5."""

    observation_space, action_space, time_limit, brittle, ends = VECTOR, PUSH, 20, 1, True

    def start(self, noise):
        return 0 * noise

    def advance(self, state, action):
        blown = (torch.arange(self.num_envs, device=state.device) < self.brittle) & (state[:, 0] == 4)
        reward = torch.where(blown, torch.nan, 1 + 0 * action[:, 0])
        return torch.where(blown[:, None], torch.nan, state + 1), reward, blown & self.ends


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_physics_that_blow_up_in_one_of_many_copies_are_counted_and_left_out(name, ends, device):
    settings = {"capacity": 4000, "updates_per_step": 0.01} if name == "sac" else {"minibatch_size": 256}
    env = type("Task", (Brittle,), {"ends": ends})
    run = trainer(env, AGENTS[name](**settings), num_envs=64, device=device, log_every=10**6)
    with pytest.warns(hl.HotloopWarning, match="left out of learning"):
        row = run.train(64 * 24)
    assert row["dropped_steps"] == (4 if ends else 16) and np.isfinite(row["episode_return"]) and is_finite(run)
    if name == "sac":
        obs, next_obs = stored_pairs(run)
        assert len(obs) == 64 * 24 - row["dropped_steps"] and next_obs == [x + 1 for x in obs]


@pytest.mark.filterwarnings("ignore:.*left out of learning")
def test_it_is_an_error_if_it_keeps_happening(device):
    run = trainer(type("Task", (Brittle,), {"brittle": 40}), small_ppo(), num_envs=64, device=device)
    with pytest.raises(NonFiniteError, match=r"reward was NaN.*keeps happening"):
        run.train(64 * 8)


def test_one_bad_ending_of_a_lone_environment_is_no_error_either():
    run = trainer(Changed(at_step(6, reward=np.nan)), small_dqn())
    with pytest.warns(hl.HotloopWarning, match="reward was NaN"):
        assert run.train(24)["dropped_steps"] == 1


@pytest.mark.filterwarnings("ignore:.*left out of learning")
def test_dropping_steps_keeps_the_rules_of_a_graph():
    check_agent(small_sac(), type("Task", (Brittle,), {"time_limit": 5}), steps=36)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_action_that_is_nan_is_never_sent(on_device):
    sent = []

    class Recording(Brittle):
        brittle = 0

        def advance(self, state, action):
            sent.append(action.clone())
            return super().advance(state, action)

    env = Changed(always(), actions=PUSH)
    run = trainer(Recording if on_device else env, small_ppo(minibatch_size=8), total_steps=64)
    with torch.no_grad():
        next(run.agent.controller.network.actor.parameters()).fill_(torch.nan)
    for call in (run.train, partial(run.evaluate, 1), partial(run.policy.act, [1.0])):
        with pytest.raises(NonFiniteError, match="NaN or infinite"):
            call()
    assert not env.actions and all(action.isfinite().all() for action in sent)


class Loose(hl.envs.TensorEnv):
    observation_space, action_space, num_envs, device = VECTOR, Discrete(2), 2, torch.device("cpu")

    def __init__(self, reward):
        self.reward = reward

    def reset(self, seed):
        return torch.zeros(2, 1, dtype=torch.float64), None

    def step(self, action):
        obs, yes = torch.zeros(2, 1, dtype=torch.float64), torch.ones(2, 1, dtype=torch.int64)
        return hl.envs.Outcome(obs, obs, self.reward, yes, 0 * yes, yes)


def test_a_tensor_environments_columns_are_reshaped_or_named():
    assert trainer(Loose(torch.full((2, 1), 3, dtype=torch.float64)), small_dqn()).train(24)["episode_return"] == 3
    with pytest.raises(EnvError, match=r"reward has shape \(\)"):
        trainer(Loose(torch.ones(())), small_dqn()).train(24)


class MaskMethod(Anything):
    def __init__(self):
        super().__init__(masked=True)

    def look(self):
        return super().look()[0], {}

    def action_masks(self):
        return self.mask


def sb3(kind, factories):
    return getattr(pytest.importorskip("stable_baselines3.common.vec_env"), kind)(factories)


CONTAINERS = {
    "singles": lambda make: make,
    "async": lambda make: AsyncVectorEnv([make] * 2),
    "same step": lambda make: gym.vector.VectorWrapper(
        SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "disabled": lambda make: gym.vector.VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.DISABLED)),
    "list of infos": lambda make: gym.wrappers.vector.DictInfoToList(SyncVectorEnv([make] * 2)),
    "sb3": lambda make: sb3("DummyVecEnv", [make] * 2),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("masked", [MaskMethod, partial(Anything, masked=True)], ids=["method", "info"])
def test_masks_are_used_wherever_they_come_from(masked, container):
    with trainer(CONTAINERS[container](masked), small_dqn()) as run:
        assert run.train(60)["episode_length"] == 5  # the environment insists on legal actions
        with pytest.warns(hl.HotloopWarning, match="trained with a mask") as caught:
            run.policy.act([0.0]), run.policy.act([0.0])
    assert len(caught) == 1


def test_a_mask_that_cannot_be_used_is_named():
    with pytest.warns(hl.HotloopWarning, match="reset does not give it"):
        trainer(Changed(always(info={"action_mask": [1, 0]})), small_dqn()).train(24)


def test_workers_without_shared_memory_count_no_reset_as_a_step():
    policy, env = trainer(Counter, small_dqn()).policy, AsyncVectorEnv([partial(Counter, 5)] * 2, shared_memory=False)
    for _ in range(2):
        assert hl.evaluate(policy, env, 4).lengths.tolist() == [5] * 4
    env.close()


def test_supersuit_trains_from_its_seed_and_keeps_its_time_limits():
    supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class Pair(pettingzoo.ParallelEnv):
        metadata, render_mode, possible_agents = {"name": "pair"}, None, ["a", "b"]
        observation_space, action_space = staticmethod(lambda agent: VECTOR), staticmethod(lambda _: Discrete(2))

        def each(self, value):
            return {agent: dict(value) if value == {} else value for agent in self.possible_agents}

        def reset(self, seed=None, options=None):
            self.agents, self.time, self.start = self.possible_agents, 0, self.start if seed is None else seed % 100
            return {agent: np.float32([self.start]) for agent in self.agents}, self.each({})

        def step(self, actions):
            self.time += 1
            obs = {agent: np.float32([self.start + self.time]) for agent in self.agents}
            return obs, *map(self.each, (1.0, False, self.time == 3, {}))

    def pairs(seed):
        env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Pair()), 1, 0, "stable_baselines3")
        run = trainer(env, small_dqn(), seed=seed)
        assert run.train(24)["episode_return"] == 3
        assert not hl.OfflineDataset.from_replay(run.agent.replay).transitions().terminated.any()
        return stored_pairs(run)

    obs, next_obs = pairs(0)
    assert next_obs == [x + 1 for x in obs] and pairs(0)[0] == obs != pairs(1)[0]


def test_dm_control_trains_through_shimmy():
    pytest.importorskip("shimmy"), pytest.importorskip("dm_control")
    run = trainer(lambda: gym.wrappers.TimeLimit(gym.make("shimmy:dm_control/cartpole-balance-v0"), 9), small_sac())
    assert run.train(27)["episode_length"] == 9


def test_evaluating_leaves_a_stable_baselines_environment_open():
    closed = []
    env = sb3("DummyVecEnv", [type("Env", (Counter,), {"close": lambda self: closed.append(self)})])
    assert hl.evaluate(trainer(Counter, small_dqn()).policy, env, 1).mean_return == 3 and not closed


def test_a_worker_that_has_died_is_named_and_closes():
    env = AsyncVectorEnv([Counter] * 2)
    with trainer(env, small_dqn(), total_steps=100) as run:
        run.train(10)
        env.processes[0].kill(), env.processes[0].join()
        with pytest.raises(EnvError, match="has died"):
            run.train()


@pytest.mark.parametrize(
    ("name", "sticky"), [("PongNoFrameskip-v4", 0), ("Pong-v0", 0.25), ("ale_py:ALE/Pong-v5", 0.25)]
)
def test_every_atari_id_is_preprocessed_and_keeps_its_own_sticky_actions(name, sticky):
    pytest.importorskip("ale_py")
    env = hl.envs.make_env(name, 1, "cpu")
    assert env.observation_space.shape == (1, 84, 84)
    assert env._games.games[0].ale.getFloat("repeat_action_probability") == sticky


def test_an_id_in_a_file_of_format_1_keeps_its_meaning():
    pytest.importorskip("ale_py")
    task = hl.io.descriptions.Task(VECTOR, VECTOR, env_id="ale_py:ALE/Pong-v5", input_rules="format-1")
    assert hl.envs.make_env(task.recipe("ale_py:ALE/Pong-v5"), 1, "cpu").observation_space.shape == (210, 160, 3)
    assert hl.envs.make_env(task.recipe("PongNoFrameskip-v4"), 1, "cpu").observation_space.shape == (1, 84, 84)


def test_millions_of_simulators_are_refused_before_one_is_built():
    with pytest.raises(SettingError, match="at most 65,536"):
        trainer(lambda: pytest.fail("built"), small_dqn(), num_envs=10**7)


def test_a_mask_to_add_to_the_logits_is_refused_and_a_property_is_used():
    with pytest.raises(SpaceError, match="not values to add"):
        trainer(type("Env", (Counter,), {"action_masks": lambda self: [0, -np.inf]}), small_dqn())
    assert trainer(type("Env", (MaskMethod,), {"action_masks": property(lambda env: env.mask)}), small_dqn()).train(24)
