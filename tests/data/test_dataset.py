import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import hotloop as hl
from hotloop.cli.inspect import Inspect
from hotloop.contract import Run, Spec, Step
from hotloop.data import OfflineDataset, load_dataset
from hotloop.errors import DatasetError, HotloopWarning, SettingError, SlotError
from hotloop.policies.recording import record
from hotloop.replay.chunks import ChunkReplay

LINE = Box(-np.inf, np.inf, (1,))


def episode(start, rewards, terminated=False):
    obs = start + np.arange(len(rewards) + 1, dtype=np.float32)[:, None]
    return {"observations": obs, "actions": obs[:-1] / 100, "rewards": rewards, "terminations": terminated}


def assert_same(one, other):
    torch.testing.assert_close(one.transitions()._asdict(), other.transitions()._asdict(), rtol=0, atol=0)


@pytest.fixture
def three():
    return OfflineDataset.from_episodes([episode(0, [1, 2, 4]), episode(10, [1, 2], True), episode(20, [100])])


def test_chunks_by_index_match_the_closed_form(three):
    chunks = three.sample([0, 1, 3, 5], chunk=3, gamma=0.5)
    assert chunks.reward.tolist() == [3, 4, 2, 100] and chunks.next_obs[:, 0].tolist() == [3, 3, 12, 21]
    assert chunks.weight.tolist() == [1, 0, 1, 0] and chunks.discount[[0, 2]].tolist() == [0.125, 0]
    for indices in ([6], [-1], [0.5], [[0]], []):
        with pytest.raises(SlotError):
            three.sample(indices)


def test_sampling_is_uniform_and_follows_its_generator(three):
    first, second = (three.sample(6000, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first.indices, second.indices) and torch.equal(first.obs, three.transitions().obs[first.indices])
    assert (first.indices.bincount() - 1000).abs().max() < 120


def test_transitions_give_the_dataset_back_and_shuffled_ones_stay_whole(three):
    table = three.transitions()
    assert_same(OfflineDataset.from_transitions(*table), three)
    backwards = OfflineDataset.from_transitions(*(column.flip(0) for column in table))
    assert backwards.num_episodes == 6 and torch.equal(backwards.transitions().next_obs, table.next_obs.flip(0))


def test_a_split_shares_out_whole_episodes(three):
    big, small = three.split(0.7, seed=3)
    assert (big.num_episodes, small.num_episodes, big.action_space) == (2, 1, three.action_space)
    assert sorted([*big.episode_returns, *small.episode_returns]) == [3, 7, 100]
    assert len({three.split(0.1, seed=seed)[0].episode_returns.item() for seed in range(20)}) == 3
    with pytest.raises(SettingError, match="empty"):
        small.split(0.5)


def test_bad_episodes_are_named():
    for change, message in [
        ({"rewards": [1, 2, 3]}, "'episode 1/rewards' has 3"),
        ({"rewards": [1, np.nan]}, "'episode 1/rewards' holds nan in row 1"),
        ({"rewards": None}, "episode 1 and episode 0 differ"),
        ({"observations": np.zeros((5, 1))}, "episode 1 has 2 actions and 5 observations"),
        ({"observations": [[1], [2, 3], [4]]}, "'episode 1/observations' is not an array"),
        ({"actions": None}, "episode 1 has the keys"),
    ]:
        with pytest.raises(DatasetError, match=message):
            OfflineDataset.from_episodes([episode(0, [1]), episode(0, [1, 2]) | change])


def test_training_units():
    image = np.zeros((48, 64, 3), np.uint8)
    image[5, 40, 1] = 51
    steps = [{"image": image, "mode": mode, "spare": 0.0} for mode in (-2, 0, -1)]
    dataset = OfflineDataset.from_episodes([{"obs": steps, "action": np.array([[4.0, -5], [6, -10]])}])
    observations = Dict(image=Box(0, 255, image.shape, np.uint8), mode=Discrete(3, start=-2))
    data = dataset.for_training(observations, Box(np.float32([2, -10]), np.float32([6, 0])))
    assert data.action[:2].tolist() == [[0, 0], [1, -1]] and data.obs["mode"].tolist() == [0, 2, 1]
    assert data.obs["image"].dtype == torch.uint8 and data.obs["image"][0].nonzero().tolist() == [[1, 5, 40]]
    assert data.reward is None and data.live.tolist() == [True, True, False] and "spare" not in data.obs


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([[-0.25], [0.125]], Box(-0.25, 0.125, (1,))),
        ([[-1.9375], [2.00001]], Box(-1.9375, 2, (1,))),
        ([[12.25, 7.0], [511.0, 7.0]], Box(np.float32([12.25, 7]), np.float32([511, 7]))),
        ([[1], [3]], Discrete(4)),
    ],
)
def test_inferred_action_spaces(actions, space):
    assert OfflineDataset.from_episodes([{"obs": np.zeros((3, 1)), "action": actions}]).action_space == space


def test_inferred_bounds_hold_the_data_and_never_leave_it():
    random = np.random.default_rng(0)
    actions = (random.normal(size=(3, 500)) + random.normal(0, 20, 500)) * 10.0 ** random.integers(-6, 7, 500)
    dataset = OfflineDataset.from_episodes([{"obs": np.zeros((4, 1)), "action": actions}])
    space = dataset.action_space
    assert (actions.min(0) <= space.low).all() and (space.high <= actions.max(0)).all()
    assert dataset.for_training(dataset.observation_space, space).action.abs().amax(0).min() > 0.999


def test_a_wrapped_replay_gives_its_episodes_oldest_first():
    replay, rng = hl.TransitionReplay(24, LINE, Discrete(2), num_envs=2, device="cpu"), np.random.default_rng(0)
    added, obs = {}, np.float32([[0], [1000]])
    for _ in range(30):
        terminated, truncated = rng.random((2, 2)) < 0.15
        replay.add(obs, [0, 1], obs[:, 0] * 2, obs + 1, terminated, truncated)
        added |= {obs[i, 0]: (terminated[i], truncated[i] and not terminated[i]) for i in range(2)}
        obs = obs + 1 + 5 * (terminated | truncated)[:, None].astype(np.float32)
    table = OfflineDataset.from_replay(replay).transitions()
    seen = table.obs[:, 0].tolist()
    lanes = [sorted(x for x in added if (x >= 1000) == lane) for lane in (0, 1)]
    kept = [lane[lane.index(min(set(lane) & set(seen))) :] for lane in lanes]
    assert len(seen) == len(replay) and seen == kept[0] + kept[1]
    assert torch.equal(table.next_obs, table.obs + 1) and torch.equal(table.reward, table.obs[:, 0] * 2)
    for x, terminated, truncated in zip(seen, table.terminated, table.truncated, strict=True):
        assert terminated == added[x][0] and (truncated == added[x][1] or x in (kept[0][-1], kept[1][-1]))


def test_a_prioritized_replay_with_the_usual_fields(three):
    rows = three.transitions()._asdict()
    replay = hl.PrioritizedReplay(4, {name: column[0] for name, column in rows.items()}, device="cpu")
    replay.add(rows)
    assert_same(OfflineDataset.from_replay(replay), OfflineDataset.from_transitions(*(x[2:] for x in rows.values())))
    with pytest.raises(DatasetError, match=r"\['state'\].*next_obs"):
        OfflineDataset.from_replay(hl.PrioritizedReplay(4, {"state": torch.zeros(1)}, device="cpu"))


def test_a_chunk_replay_gives_both_stores_in_the_environments_units(three):
    actions, one, no = Box(-2, 2, (1,)), torch.ones(1, 1), torch.tensor([False])
    run = Run(torch.device("cpu"), 1, 0, three.for_training(LINE, actions))
    replay = ChunkReplay(8, Spec(LINE, Box(-1, 1, (1,))), run)
    replay.store(Step(50 * one, one / 2, one[0], 51 * one, no, no, ~no, None, None))
    dataset = OfflineDataset.from_replay(replay, action_space=actions)
    torch.testing.assert_close(dataset.transitions().action, torch.cat([three.transitions().action, one]))
    assert dataset.episode_returns.tolist() == [7, 3, 100, 1]
    with pytest.warns(HotloopWarning, match="training units"):
        OfflineDataset.from_replay(replay)


def test_recording_a_function_matches_a_plain_loop():
    def lean(obs):
        return int(obs[2] > 0)

    episodes, env = [], gym.make("CartPole-v1", max_episode_steps=40)
    for seed in range(5, 9):
        seen, actions, terminated, truncated = [env.reset(seed=seed)[0]], [], False, False
        while not (terminated or truncated):
            actions.append(lean(seen[-1]))
            obs, _, terminated, truncated, _ = env.step(actions[-1])
            seen.append(obs)
        episodes.append({"obs": seen, "action": actions, "reward": [1] * len(actions), "terminated": terminated})
    assert {episode["terminated"] for episode in episodes} == {True, False}
    for recorded in (env, gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=40)):
        assert_same(record(lean, recorded, 4, seed=5), OfflineDataset.from_episodes(episodes))


def test_recording_a_policy_matches_its_evaluation():
    with hl.Trainer("CartPole-v1", hl.PPO(), num_envs=1, device="cpu", progress=False) as trainer:
        dataset = record(trainer.policy, "CartPole-v1", 3, seed=2)
        assert (
            dataset.episode_returns.tolist() == hl.evaluate(trainer.policy, "CartPole-v1", 3, seed=2).returns.tolist()
        )
    assert dataset.env_id == "CartPole-v1"


def test_recording_clips_actions_and_refuses_misshapen_ones():
    with pytest.warns(HotloopWarning, match="cut after 3 steps"):
        assert record(lambda obs: 9, "Pendulum-v1", 1, max_steps=3).transitions().action.tolist() == [[2]] * 3
    with pytest.raises(DatasetError, match=r"policy's actions have shape \(3,\)"):
        record(lambda obs: obs, "Pendulum-v1", 1)


@pytest.mark.parametrize("rewards", [[1.0, 2, 4], None])
def test_saving_keeps_what_minari_has_no_place_for(tmp_path, three, rewards):
    dataset = OfflineDataset.from_transitions(np.arange(3.0), np.zeros(3), rewards)
    three.save(tmp_path / "my demos [é]")
    dataset.save(tmp_path / "my demos [é]")
    loaded = load_dataset(tmp_path / "my demos [é]")
    assert_same(loaded, dataset)
    assert loaded.episode_returns == (7 if rewards else None)


def test_saving_spares_other_peoples_datasets(tmp_path, three):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/metadata.json").write_text("{}")
    with pytest.raises(DatasetError, match="did not write"):
        three.save(tmp_path)


def test_inspect(tmp_path, capsys):
    obs, actions = np.float32([[0, 7], [1, 7], [2, 7], [3e5, 7]]), np.float32([[1], [-1], [0.5], [0]])
    np.savez(path := tmp_path / "[é] a.npz", observations=obs, actions=actions, rewards=[1, 2, 3, 4], terminals=[0] * 4)
    assert Inspect(str(path)).run() == 0
    shown = capsys.readouterr().out
    for fact in (
        str(path),
        "D4RL",
        "0 terminated, 1 cut",
        "mean 10,",
        "no 'timeouts'",
        "dimensions [1]",
        "3e+05",
        "67%",
    ):
        assert fact in shown
