"""What a newcomer types on the first day."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from toys import small_ppo, trainer

import hotloop as hl
from hotloop.cli import main


class Shop(gym.Env):
    action_space = MultiDiscrete([2, 3])

    def __init__(self, info=None, mask_is_observed=False):
        self.info = info or {}
        self.observation_space = Dict({"action_mask": MultiBinary(5)}) if mask_is_observed else Box(0, 1, (1,))
        self.obs = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.obs, self.info

    def step(self, action):
        return self.obs, 0.0, True, False, self.info


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"info": {"action_masks": np.ones(5)}}, "rules no action out"), ({"mask_is_observed": True}, "only an input")],
)
def test_a_mask_in_the_wrong_place_warns_once_at_the_users_line(arguments, message):
    with pytest.warns(hl.HotloopWarning, match=message) as said:
        trainer(lambda: Shop(**arguments), small_ppo())
    assert len(said) == 1 and said[0].filename.endswith("toys.py")
    with pytest.warns(hl.HotloopWarning):
        assert sum(message in text for text in hl.check_env(Shop(**arguments))) == 1


def test_a_mask_is_announced_or_its_length_explained(capsys):
    hl.Trainer(lambda: Shop({"action_mask": np.ones(5)}), small_ppo(), device="cpu")
    assert "with action masks" in capsys.readouterr().err
    with pytest.raises(hl.HotloopError, match=r"5 flags \(2 \+ 3, .* holds 6"):
        trainer(lambda: Shop({"action_mask": np.ones(6)}), small_ppo())


def test_another_librarys_name_is_translated(capsys):
    with pytest.raises(hl.HotloopError, match="Did you mean 'entropy_bonus'"):
        hl.PPO(ent_coef=0.01)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "ppo", "CartPole-v1", "--learning-rate", "1e-3"])
    assert "Did you mean --lr?" in capsys.readouterr().err


def test_a_count_may_have_an_exponent_and_a_folders_name_stays_as_typed(cli):
    cli("train dqn CartPole-v1 --steps 2.4e1 --capacity 1e2 --learning-starts 8 --episodes 1 --run-dir 1e3")
    assert hl.load_metrics("1e3")["steps"][-1] == 24
    assert hl.load_policy("1e3").to_json()["algorithm"]["settings"]["capacity"] == 100
    with pytest.raises(SystemExit):
        main(["train", "dqn", "CartPole-v1", "--steps", "2.45e1"])


def test_a_class_in_the_place_of_settings_is_told_its_parentheses():
    with pytest.raises(hl.HotloopError, match=r"Add parentheses: PPO\(\)"):
        hl.Trainer("CartPole-v1", hl.PPO)
