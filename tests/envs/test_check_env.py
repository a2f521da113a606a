import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from toys import MIXED_ACTIONS, NESTED, VECTOR, Anything, Counter, Walk

import hotloop as hl
from hotloop.errors import EnvError

SOUND = {
    "id": lambda: "CartPole-v1",
    "task": lambda: "hotloop/Pendulum-v1",
    "class": lambda: Counter,
    "nested": lambda: Anything(NESTED, MIXED_ACTIONS),
    "masked": lambda: Anything(masked=True),
    "vector": lambda: gym.make_vec("CartPole-v1", 2, "async"),
    "tensors": lambda: Walk(4, "cpu"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_environment_has_no_findings(name):
    assert hl.check_env(SOUND[name]()) == []


def test_every_fault_is_listed_at_once():
    class Bad(gym.Env):
        observation_space = Dict(place=VECTOR, speed=VECTOR, gear=Discrete(3), lost=VECTOR, warm=Box(0, 1, (1,)))
        action_space = Box(-np.inf, np.inf, (1,))

        def reset(self):
            return {"place": [np.nan], "speed": [1, 2], "gear": 5, "warm": [7.0], "extra": 1}

        def step(self, action):
            return self.reset(), np.inf, False, []

    with pytest.raises(EnvError) as caught:
        hl.check_env(Bad, max_steps=5)
    faults, doubts = str(caught.value).split("Also doubtful")
    for cause in ("reset has the old", "step has the old", "'place' holds nan", "['speed'] has shape", "holds 5"):
        assert cause in faults
    assert all(cause in faults for cause in ("must have 'lost'", "reward was NaN", "info must be a dict"))
    assert all(cause in doubts for cause in ("'extra'", "'warm' ran from 7", "unbounded", "No episode ended"))


def with_observations(change, space):
    return gym.wrappers.TransformObservation(Counter(), change, space)


@pytest.mark.parametrize(
    ("env", "doubt"),
    [
        (with_observations(lambda obs: np.random.rand(1), VECTOR), "will not repeat"),
        (with_observations(np.zeros_like, VECTOR), "never changed"),
        (with_observations(lambda obs: np.full((20, 20), obs[0] / 4), Box(0, 255, (20, 20))), "none was above 1"),
        (with_observations(lambda x: {"action_mask": x}, Dict(action_mask=VECTOR)), "only an input"),
        (Counter(50, terminates=True), "If that is a time limit"),
        (gym.wrappers.NormalizeObservation(Counter()), "NormalizeObservation standardises"),
    ],
)
def test_what_is_only_doubtful_is_a_warning(env, doubt):
    with pytest.warns(hl.HotloopWarning, match=doubt):
        assert any(doubt in text for text in hl.check_env(env))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (Anything(Text(4)), "not supported"),
        (Anything(action_space=Box(0, 3, (1,), np.int64)), "Use MultiDiscrete"),
        (Anything(pay=lambda obs, action: 1 / 0), "ZeroDivisionError"),
        ("Nothing-v0", "Nothing"),
    ],
)
def test_what_ends_the_play_is_reported_too(env, cause):
    with pytest.raises(EnvError, match=cause):
        hl.check_env(env)


def test_only_legal_actions_are_tried():
    class Two(Counter):
        action_space = MultiDiscrete([2, 3])

        def action_masks(self):
            return [0, 1, 0, 0, 1]

        def step(self, action):
            assert action.tolist() == [1, 2]
            return super().step(action)

    assert hl.check_env(Two) == []


def test_an_attribute_named_device_need_not_be_torchs():
    class Robot(Counter):
        device = "left arm"

    assert hl.check_env(Robot()) == []


def test_arguments_and_wrappers_are_part_of_what_is_checked():
    def spoiled(env):
        return gym.wrappers.TransformReward(env, lambda reward: np.nan)

    assert hl.check_env("Pendulum-v1", env_kwargs={"g": 3.7}, wrappers=["TimeLimit(max_episode_steps=5)"]) == []
    with pytest.raises(EnvError, match=r"faults:\n.*nan"):
        hl.check_env("Pendulum-v1", env_kwargs={"g": float("nan")})
    with pytest.raises(EnvError, match=r"faults:\n.*reward was NaN"):
        hl.check_env("Pendulum-v1", wrappers=[spoiled])


@pytest.mark.parametrize("env", ["Pendulum-v1", "hotloop/Pendulum-v1"])
def test_an_argument_that_the_environment_lacks_is_named(env):
    with pytest.raises(EnvError, match="gravitty"):
        hl.check_env(env, env_kwargs={"gravitty": 3.7})


def test_an_environment_that_is_built_already_takes_no_arguments():
    with pytest.raises(hl.errors.SettingError, match="built already"):
        hl.check_env(Counter(), env_kwargs={"length": 3})
