import itertools
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from toys import NESTED, Anything, Counter, Walk, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.envs import make_env
from hotloop.errors import DeviceError, EnvError, SettingError

COUNTERS = [partial(Counter, 2, terminates=True), partial(Counter, 3)]
VECTORS = {
    "members": lambda fns, mode: SyncVectorEnv(fns, autoreset_mode=mode),
    "wrapped": lambda fns, mode: VectorWrapper(SyncVectorEnv(fns, autoreset_mode=mode, copy=False)),
    "async": lambda fns, mode: AsyncVectorEnv(fns, autoreset_mode=mode),
}
every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


class Copying(gym.Wrapper):
    """Gymnasium's same-step mode keeps a reference to the final observation, which a reset may overwrite."""

    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs.copy(), *rest


def counters(kind, mode):
    copying = mode is AutoresetMode.SAME_STEP and kind == "async"
    return VECTORS[kind]([(lambda fn=fn: Copying(fn())) if copying else fn for fn in COUNTERS], mode)


def real_transitions(env, steps):
    lanes, obs = [[] for _ in range(env.num_envs)], env.reset(0)[0].clone()
    for _ in range(steps):
        o = env.step(torch.zeros(env.num_envs, dtype=torch.int64))
        assert not o.reward[~o.valid].any()
        for i in o.valid.nonzero()[:, 0]:
            lanes[i].append((obs[i].item(), o.next_obs[i].item(), o.terminated[i].item(), o.truncated[i].item()))
        obs = o.obs.clone()
    env.close()
    return lanes


@every_mode
@pytest.mark.parametrize("kind", VECTORS)
def test_every_mode_gives_the_same_real_transitions(kind, mode):
    short, long = real_transitions(make_env(counters(kind, mode), device="cpu"), 12)
    assert short[:6] == [(0, 1, False, False), (1, 2, True, False)] * 3
    assert long[:6] == [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)] * 2


def test_a_final_observation_overwritten_in_another_process_is_noticed():
    with pytest.warns(hl.HotloopWarning, match="reuses its observation array"):
        real_transitions(make_env(VECTORS["async"](COUNTERS, AutoresetMode.SAME_STEP), device="cpu"), 4)


def test_the_true_mode_beats_shared_metadata():
    env = counters("wrapped", AutoresetMode.SAME_STEP)
    env.unwrapped.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert real_transitions(make_env(env, device="cpu"), 4)[0] == [(0, 1, False, False), (1, 2, True, False)] * 2


@every_mode
def test_no_filler_row_reaches_the_replay_or_a_normaliser(mode):
    dqn = trainer(counters("wrapped", mode), small_dqn(n_step=1))
    row = dqn.train(48)
    sample = dqn.agent.replay.sample(500)
    assert (sample.next_obs - sample.obs == 1).all() and row["episode_return"] == row["episode_length"]

    ppo = trainer(counters("wrapped", mode), small_ppo(rollout_steps=12))
    ppo.train(24)
    moments, with_fillers = ppo.agent.controller.normalizer.parts[0], mode is AutoresetMode.NEXT_STEP
    assert moments.count == (17 if with_fillers else 24) == ppo.agent.targets[:, 3].count_nonzero()
    assert moments.mean.item() == pytest.approx(13 / 17 if with_fillers else 18 / 24)


class Succeeds(Anything):
    def step(self, action):
        *step, info = super().step(action)
        return *step, info | ({"is_success": self.length == 2} if step[3] else {})


@every_mode
@pytest.mark.parametrize("kind", ["members", "wrapped"])
def test_nested_observations_masks_and_successes_carry_through(kind, mode):
    def envs():
        return VECTORS[kind]([partial(Succeeds, NESTED, length=n, masked=True) for n in (2, 3)], mode)

    if mode is AutoresetMode.NEXT_STEP or kind == "members":
        assert trainer(envs(), small_ppo(recurrent=True)).train(24)["success_rate"] > 0.5
    run = trainer(envs(), small_dqn())
    assert 0.5 < run.train(48)["success_rate"] < 0.7
    assert (run.agent.replay.sample(50).next_legal.sum(1) == 2).all()
    result = run.evaluate(3, env=envs())
    assert result.successes.tolist() == [True, False, True] and result.lengths.tolist() == [2, 3, 2]


def test_gymnasiums_native_vector_environment():
    run = trainer(gym.make_vec("CartPole-v1", 4), small_dqn(n_step=1))
    run.train(400)
    sample = run.agent.replay.sample(500)
    assert torch.allclose(sample.next_obs[:, 0], sample.obs[:, 0] + 0.02 * sample.obs[:, 1], atol=1e-6)


def test_atari_frames_are_stored_once_and_stacked():
    pytest.importorskip("ale_py")
    with trainer("ALE/Pong-v5", hl.DQN(capacity=200, learning_starts=40, batch_size=4), num_envs=2) as run:
        assert run.train(64)["updates"] == 6
        replay = run.agent.replay
    assert replay.online.fields.tensors["obs"].nbytes < 1.1 * 200 * 84 * 84
    assert replay.sample(3).obs.shape == (3, 4, 1, 84, 84) and replay.sample(3).obs.dtype == torch.uint8


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("CartPol-v1",), EnvError, "Did you mean: `CartPole`"),
        (("nowhere:Thing-v0",), EnvError, "nowhere"),
        ((Counter(), 2), SettingError, "num_envs"),
        ((itertools.repeat(Counter()).__next__, 2), EnvError, "same environment twice"),
        ((lambda: 3,), EnvError, "factory must return"),
        ((Walk(2, "meta"),), DeviceError, "on meta"),
    ],
)
def test_bad_environments_are_refused(args, error, message):
    with pytest.raises(error, match=message):
        make_env(*args, device="cpu")


@pytest.mark.parametrize(
    ("module", "name", "extra"), [("vizdoom", "VizdoomBasic-v1", "doom"), ("ale_py", "ALE/Pong-v5", "atari")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EnvError, match=rf'pip install "\.\[{extra}\]"'):
        make_env(name, device="cpu")


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    env = Counter()
    env.observation_space = gym.spaces.Box(0, 1, (3,))
    with pytest.raises(EnvError, match=r"shape \(1,\)"):
        trainer(env, small_dqn())


class Stuck(Anything):
    def look(self):
        obs, info = super().look()
        return obs, {"action_mask": info["action_mask"] * np.int8(self.time != 3)}


class StuckWalk(Walk):
    def reset(self, seed):
        return super().reset(seed)[0], torch.ones(self.num_envs, 2, dtype=torch.bool)

    def step(self, action):
        outcome = super().step(action)
        return outcome._replace(legal=(outcome.obs == 0).expand(-1, 2), next_legal=(outcome.obs == 0).expand(-1, 2))


@pytest.mark.parametrize("env", [Stuck(masked=True), StuckWalk(2, "cpu")], ids=["host", "tensor"])
def test_a_row_with_no_legal_action_is_reported(env):
    with pytest.raises(EnvError, match="no legal action"):
        trainer(env, small_dqn()).train(10)


def test_a_final_observation_needs_no_legal_action():
    assert np.isfinite(trainer(Stuck(masked=True, length=3), small_dqn()).train(60)["loss"])
