"""What DeviceTask does for its subclasses."""

import gymnasium as gym
import pytest
import torch
from toys import assert_same, small_dqn, small_ppo, snapshot, trainer

import hotloop as hl
from hotloop.envs import CartPole, DeviceTask, make_env
from hotloop.errors import EnvError, SettingError


class Climb(DeviceTask):
    """Action 1 climbs, and height 2 is the top. The label is drawn at the start, and passed through untouched."""

    observation_space = gym.spaces.Dict(height=gym.spaces.Box(0, 2, ()), label=gym.spaces.Box(0, 1, (1,)))
    action_space, time_limit = gym.spaces.Discrete(2), 3

    def start(self, noise):
        return {"height": torch.zeros_like(noise[:, 0]), "label": noise}

    def advance(self, state, action):
        state["height"] += action
        return state, action.float(), state["height"] >= 2


def test_an_ending_step_gives_the_final_observation_and_the_next_start():
    task, ends = Climb(2, device="cpu"), []
    label = task.reset(0)[0]["label"].clone()
    for _ in range(6):
        o = task.step(torch.tensor([1, 0]))
        ended = o.terminated | o.truncated
        assert_same(o.next_obs["label"], label)
        assert_same(o.obs["label"][:, 0] != label[:, 0], ended)
        assert (o.next_obs["height"][o.terminated] == 2).all() and not o.obs["height"][ended].any()
        label = o.obs["label"].clone()
        ends.append((o.terminated.tolist(), o.truncated.tolist()))
    assert [terminated for terminated, _ in ends] == [[False, False], [True, False]] * 3
    assert [truncated for _, truncated in ends] == [[False, False], [False, False], [False, True]] * 2


def test_environment_i_starts_from_seed_plus_i_whatever_the_batch():
    many = CartPole(5, device="cpu").reset(10)[0]
    assert_same(CartPole(2, device="cpu").reset(13)[0], many[3:])
    assert len(many.unique()) == many.numel()


@pytest.mark.parametrize(
    ("env", "again", "algorithm"), [("hotloop/CartPole-v1", None, small_dqn()), (Climb, Climb, small_ppo())]
)
def test_a_run_resumes_exactly_in_mid_episode(env, again, algorithm, tmp_path):
    run = trainer(env, algorithm, num_envs=4, total_steps=256)
    run.train(96)
    assert run.env.elapsed.any()
    run.save(tmp_path / "run")
    run.train()
    resumed = hl.Trainer.load(tmp_path / "run", again, device="cpu", progress=False)
    resumed.train()
    assert_same(snapshot(resumed.agent), snapshot(run.agent))
    assert resumed.evaluate(2).returns.tolist() == run.evaluate(2).returns.tolist()


def test_the_state_of_another_batch_is_declined():
    small, large = CartPole(1, device="cpu"), CartPole(3, device="cpu")
    small.reset(0), large.reset(0)
    assert not large.load_state_dict(small.state_dict()) and not large.load_state_dict({"envs": []})


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("state", lambda state, reward, terminated: (state.double(), reward, terminated)),
        ("reward", lambda state, reward, terminated: (state, reward[:, None], terminated)),
        ("terminated", lambda state, reward, terminated: (state, reward, False)),
    ],
)
def test_a_wrong_result_of_advance_is_named(name, spoil):
    class Spoiled(CartPole):
        def advance(self, state, action):
            return spoil(*super().advance(state, action))

    with pytest.raises(EnvError, match=f"Spoiled.advance must return {name} as"):
        trainer(Spoiled, small_dqn(), num_envs=2).train(2)


def test_other_mistakes_are_named():
    with pytest.raises(EnvError, match="hotloop/CartPole-v1, hotloop/Pendulum-v1"):
        make_env("hotloop/Cartpole", device="cpu")
    with pytest.raises(SettingError, match="num_envs"):
        CartPole(0)
    with pytest.raises(EnvError, match="Call reset"):
        CartPole().step(torch.zeros(1))
    with pytest.raises(EnvError, match="tensors of 2 rows"):
        type("Unbatched", (CartPole,), {"start": lambda self, noise: noise[0]})(2).reset(0)
