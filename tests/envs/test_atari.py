"""Each protocol against the same actions through its source's own wrappers, and what the log makes of it."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import small_ppo, trainer

import hotloop as hl
from hotloop.envs import Atari
from hotloop.errors import EnvError, SettingError

pytest.importorskip("ale_py")
cv2 = pytest.importorskip("cv2")


class CleanRLSource:
    """CleanRL's stack. Its wrappers are Stable-Baselines3's, and its Gymnasium 0.29 makes grey with OpenCV."""

    def __init__(self, game, seed, **options):
        wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")
        self.recorder = gym.wrappers.RecordEpisodeStatistics(gym.make(f"{game}NoFrameskip-v4", **options))
        env = wrappers.EpisodicLifeEnv(wrappers.MaxAndSkipEnv(wrappers.NoopResetEnv(self.recorder, 30), 4))
        env = wrappers.FireResetEnv(env) if "FIRE" in env.unwrapped.get_action_meanings() else env
        self.env = gym.wrappers.ResizeObservation(wrappers.ClipRewardEnv(env), (84, 84))
        self.obs, self.scores = self.grey(self.env.reset(seed=seed)[0]), self.recorder.return_queue

    def grey(self, frame):
        return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)

    def step(self, action):
        frame, reward, terminated, truncated, _ = self.env.step(action)
        self.obs = self.grey(self.env.reset()[0] if terminated or truncated else frame)
        return self.grey(frame), reward, terminated or truncated


class DopamineSource:
    """Dopamine's own preprocessing, driven as its runner drives it."""

    def __init__(self, game, seed, is_100k):
        if not (package := importlib.util.find_spec("dopamine")) or not importlib.util.find_spec("gin"):
            pytest.skip("needs dopamine-rl and gin-config, without their dependencies")
        importlib.import_module("gin").enter_interactive_mode()
        with pytest.MonkeyPatch.context() as patch:  # the same file holds its networks, which are not needed
            for name in UNNEEDED:
                patch.setitem(sys.modules, name, MagicMock(**{"keras.Model": object}))
            source = runpy.run_path(
                str(Path(package.origin).parent / "discrete_domains" / "atari_lib.py"), run_name="atari_lib"
            )
        self.env = source["create_atari_environment"](game, sticky_actions=not is_100k)
        self.env.terminal_on_life_loss = is_100k
        # It has no way to be seeded, and its reset would start a second game, with other random numbers.
        reset = self.env.environment.reset
        self.env.environment.reset = lambda: reset(seed=seed)
        self.obs, self.env.environment.reset = self.env.reset()[..., 0], reset
        self.scores, self.score = [], 0

    def step(self, action):
        frame, reward, is_terminal, _ = self.env.step(action)
        self.obs, self.score = frame[..., 0], self.score + reward
        if self.env.game_over:
            self.scores.append(self.score)
            self.obs, self.score = self.env.reset()[..., 0], 0
        return frame[..., 0], np.clip(reward, -1, 1), is_terminal


UNNEEDED = ("tensorflow", "gym", "baselines.common", "absl")


def compare(game, protocol, steps, seed=3, **options):
    """Gives how many episodes ended, and the games' scores."""
    is_100k = protocol == "atari-100k"
    source = CleanRLSource(game, seed, **options) if protocol == "cleanrl" else DopamineSource(game, seed, is_100k)
    env, ends, scores = Atari(game, protocol=protocol, device="cpu"), 0, []
    np.testing.assert_array_equal(env.reset(seed)[0][0, 0], source.obs)
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=steps):
        outcome, (frame, reward, ended) = env.step(torch.tensor([action])), source.step(action)
        assert (outcome.reward.item(), (outcome.terminated | outcome.truncated).item()) == (reward, ended)
        assert np.array_equal(outcome.next_obs[0, 0], frame) and np.array_equal(outcome.obs[0, 0], source.obs)
        ends, scores = ends + ended, scores + [env.endings.reports[0, 0]] * bool(env.endings.over[0])
    assert scores == list(source.scores)
    return ends, scores


@pytest.mark.parametrize("protocol", ["cleanrl", "dopamine", "atari-100k"])
@pytest.mark.parametrize(
    ("game", "steps"),
    [
        ("Qbert", 600),
        ("Breakout", 350),
        *(
            pytest.param(game, 3000, marks=pytest.mark.exhaustive)
            for game in ("Pong", "MsPacman", "Seaquest", "Freeway")
        ),
    ],
)
def test_frames_rewards_ends_and_scores_are_the_sources(game, steps, protocol):
    ends, scores = compare(game, protocol, steps)
    has_lives = game not in ("Pong", "Freeway")
    assert scores and (ends > len(scores)) == (has_lives and protocol != "dopamine")


def test_a_game_that_runs_out_of_frames_is_truncated(monkeypatch):
    monkeypatch.setattr("hotloop.envs.atari_game.MOST_FRAMES", 90)
    assert len(compare("Pong", "cleanrl", 50, max_num_frames_per_episode=90)[1]) > 1
    env = Atari("Pong", device="cpu")
    env.reset(0)
    outcome = [env.step(torch.tensor([0])) for _ in range(23)][-1]
    assert outcome.truncated and not outcome.terminated


def test_learning_sees_lives_and_clipped_rewards_but_the_log_whole_games(tmp_path):
    flat = {"encoder": lambda _: torch.nn.Flatten(), "hidden": (), "epochs": 1, "lr": 0}
    run = trainer(Atari("qbert", protocol="atari-100k"), small_ppo(rollout_steps=600, **flat), num_envs=1)
    row, rows = run.train(600), run.agent.rows
    games, lives = int(row["episodes"]), rows.terminated.nonzero()[:, 0]
    assert games == len(lives) // 4 > 0 and rows.reward.max() == 1
    steps = lives[4 * games - 1].item() + 1  # a game has four lives, and each cube pays 25
    assert (games * row["episode_length"], games * row["episode_return"]) == (steps, 25 * rows.reward[:steps].sum())
    run.policy.save(tmp_path)
    assert hl.load_policy(tmp_path, algorithm=run.algorithm).task.saved_env() == "atari-100k/Qbert"


@pytest.mark.parametrize("protocol", ["dopamine", "atari-100k"])
def test_a_policy_that_never_launches_the_ball_still_finishes_its_game(protocol):
    idle = small_ppo(encoder=lambda _: torch.nn.Flatten(), hidden=())
    run = trainer(Atari("Breakout", 2, protocol=protocol), idle)
    run.agent.controller.network.actor.bias0.data[0] = 1e6
    assert 5 * 100 < run.evaluate(1).lengths[0] < 4000


def test_workers_play_what_one_process_plays_and_a_dead_one_is_named(monkeypatch):
    alone = Atari("Breakout", 3, device="cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    shared = Atari("Breakout", 3, device="cpu")
    assert torch.equal(alone.reset(1)[0], shared.reset(1)[0]) and len(shared._workers) == 2
    workers = shared._workers
    for action in torch.randint(4, (40, 3), generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(alone.step(action), shared.step(action))
    workers[0].kill()
    with pytest.raises(EnvError, match="has died"):
        shared.step(action)
    assert all(worker.poll() is not None for worker in workers)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("PongNoFrameskip-v4", "cleanrl"),
        ("Pong-v0", "dopamine"),
        ("ale_py:Pong", "dopamine"),
        ("ale_py:ALE/Pong-v5", "dopamine"),
        ("atari-100k/Pong", "atari-100k"),
    ],
)
def test_what_an_id_means(name, protocol):
    env = hl.envs.make_env(name, device="cpu")
    assert (env.game, env.protocol, env.observation_space.shape) == ("Pong", protocol, (1, 84, 84))


def test_a_bad_name_is_refused():
    with pytest.raises(EnvError, match="Did you mean 'Breakout'"):
        Atari("Brakeout")
    with pytest.raises(SettingError, match="protocol must be one of"):
        Atari("Pong", protocol="nature")
    with pytest.raises(SettingError, match="names its protocol"):
        Atari("atari-cleanrl/Pong", protocol="dopamine")
