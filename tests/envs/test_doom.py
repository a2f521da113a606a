"""These use the real engine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from toys import small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.envs import Doom, doom, make_env
from hotloop.errors import EnvError

vizdoom = pytest.importorskip("vizdoom")
BASIC = "VizdoomBasic-v1"
CONFIG = Path(vizdoom.scenarios_path, "basic.cfg").read_text()


def processes(env):
    workers = [psutil.Process(engine.process.pid) for engine in env._engines]
    return workers + [child for worker in workers for child in worker.children()]


def survivors(watched, seconds=30):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(alive, watched)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process for process in watched if alive(process)]


def play(env, actions):
    frames = [env.reset(3)[0].clone()]
    for action in actions:
        outcome = env.step(action)
        frames.append(outcome.obs.clone())
    env.close()
    return torch.cat(frames), outcome


THEIR_WRAPPER = f"""
import random, gymnasium, numpy, vizdoom.gymnasium_wrapper
env = gymnasium.make("{BASIC}", frame_skip=4, screen_resolution=vizdoom.ScreenResolution.RES_160X120).unwrapped
env.reset()
env.game.set_seed(random.Random(3).getrandbits(31))
env.game.new_episode()
numpy.save("screens.npy", [env.step(action)[0]["screen"] for action in (3, 3, 2, 0, 1)])
env.close()
"""


def screens_of_their_wrapper():
    """On a busy machine a bare engine can deadlock as it starts, so it gets a process, a deadline and a second try."""
    for _ in range(2):
        with subprocess.Popen([sys.executable, "-c", THEIR_WRAPPER], start_new_session=True) as process:
            try:
                process.wait(30)
                break
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
    return torch.from_numpy(np.load("screens.npy"))


def test_frames_and_actions_match_vizdooms_own_wrapper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames, _ = play(Doom(BASIC, device="cpu"), torch.tensor([[3], [3], [2], [0], [1]]))
    screens = screens_of_their_wrapper()
    assert frames[1:].equal(torch.nn.functional.interpolate(screens.movedim(3, 1), (72, 128), mode="nearest"))


def test_button_groups_count_forwards():
    grouped, _ = play(Doom(BASIC, button_groups=(2, 1), device="cpu"), [(torch.tensor([1]), torch.tensor([0]))] * 2)
    assert grouped.equal(play(Doom(BASIC, device="cpu"), torch.tensor([[3], [3]]))[0])


@pytest.mark.parametrize("screen", ["RGB24", "GRAY8", "CRCGCB"])
def test_a_timeout_is_truncated_only_and_keeps_the_last_real_frame(tmp_path, screen):
    folder = tmp_path / "my maps [é]"
    folder.mkdir()
    (folder / "mine.wad").write_bytes(Path(vizdoom.scenarios_path, "basic.wad").read_bytes())
    text = CONFIG.replace("basic.wad", "mine.wad") + f"\nepisode_timeout = 20\nscreen_format = {screen}\n"
    (folder / "mine.cfg").write_text(text, "utf-8-sig", newline="\r\n")
    frames, last = play(make_env(folder / "mine.cfg", device="cpu"), torch.zeros(5, 1, dtype=torch.int64))
    assert last.truncated and not last.terminated and frames.shape == (6, 3, 72, 128)
    assert last.next_obs[0].equal(frames[4]) and frames[4].any()


@pytest.mark.parametrize(
    "name", ["VizdoomDeathmatch-v1", "VizdoomBasicAudio-MultiBinary-v1", "VizdoomFreedoom2MAP02-S1-v0"]
)
def test_other_action_spaces_train(name):
    with trainer(name, small_ppo(epochs=1), num_envs=2) as run:
        assert run.train(16)["updates"] == 1


def test_every_bundled_scenario_starts():
    make_env(BASIC, device="cpu").close()
    names = [
        name for name in gym.registry if name.startswith("Vizdoom") and name.endswith("-v1") and "Multi" not in name
    ]
    assert len(names) >= 12
    for name in names:
        env = Doom(name, device="cpu")
        assert env.reset(0)[0].any(), name
        env.close()


def test_bad_scenarios_are_named(tmp_path):
    with pytest.raises(EnvError, match="nearest ids are VizdoomBasic-v1"):
        Doom("VizdoomBasik-v1")
    with pytest.raises(EnvError, match="no Doom scenario file"):
        Doom(tmp_path / "absent.cfg")
    for text, message in (
        ("living_reward = uniforms", "did not understand"),
        ("doom_scenario_path = x.wad", r"x\.wad"),
    ):
        (tmp_path / "bad.cfg").write_text(f"{CONFIG}\n{text}\n")
        with pytest.raises(EnvError, match=message):
            Doom(tmp_path / "bad.cfg")


def test_no_engine_outlives_a_close_or_an_exception():
    with pytest.raises(ZeroDivisionError), trainer(BASIC, small_dqn(), num_envs=4, on_log=lambda row: 1 / 0) as run:
        watched = processes(run.env)
        run.train(4)
    assert len(watched) == 8 and not survivors(watched, 0)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_engine_outlives_ctrl_c_or_a_kill(ending, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = f"""if True:
        import hotloop as hl
        run = hl.Trainer("{BASIC}", hl.PPO(), num_envs=2, device="cpu")
        print(flush=True)
        run.train(10**6)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        watched = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
    assert len(watched) == 4 and not survivors(watched)


@pytest.mark.parametrize(
    ("victim", "how"), [(-1, "kill"), (0, "kill"), (-1, "suspend")], ids=["engine", "worker", "hang"]
)
def test_a_dead_engine_is_a_prompt_error_and_the_run_can_be_saved(tmp_path, victim, how):
    run = trainer(BASIC, small_dqn(), num_envs=2, total_steps=100)
    run.train(10)
    watched = processes(run.env)
    for engine in run.env._engines:
        engine.connection.settimeout(2 if how == "suspend" else doom.REPLY_SECONDS)
    getattr(watched[victim], how)()
    with pytest.raises(EnvError, match="has stopped") as caught:
        run.train()
    assert ("timed out" in str(caught.value)) == (how == "suspend") and not survivors(watched)
    run.save(tmp_path)
    with pytest.warns(hl.HotloopWarning, match="restart"), hl.Trainer.load(tmp_path, device="cpu") as resumed:
        assert resumed.train(10)["steps"] == run.steps + 10


def test_an_id_of_your_own_has_the_actions_and_the_skip_of_vizdooms_wrapper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    basic = make_env(f"vizdoom.gymnasium_wrapper:{BASIC}", device="cpu")
    basic.close()
    own = {"scenario_config_file": "basic.cfg", "frame_skip": 7, "max_buttons_pressed": 2}
    spec = gym.envs.registration.EnvSpec("VizdoomMine-v0", gym.spec(BASIC).entry_point, max_episode_steps=3, kwargs=own)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    ours, theirs = make_env(spec.id, device="cpu"), gym.make(spec.id).unwrapped
    theirs.close()
    assert ours.action_space == theirs.action_space != basic.action_space
    assert ours._combinations.tolist() == [row.tolist() for row in theirs.button_map]
    _, outcome = play(ours, torch.zeros(3, 1, dtype=torch.int64))
    assert outcome.reward.item() == -7 and outcome.truncated.item()


def test_a_game_in_the_working_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doom.wad").symlink_to(Path(vizdoom.root_path, "freedoom2.wad"))
    (tmp_path / "maps").mkdir()
    config = Path(vizdoom.scenarios_path, "basic.cfg").read_text() + "\ndoom_game_path = doom.wad\n"
    (tmp_path / "maps/mine.cfg").write_text(config)
    frames, _ = play(Doom("maps/mine.cfg", device="cpu"), torch.zeros(1, 1, dtype=torch.int64))
    assert frames.any()
