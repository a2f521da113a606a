"""The store, its samplers and its windows, against a plain list of episodes."""

import numpy as np
import pytest
import torch
from toys import VECTOR, assert_same

import hotloop as hl
from hotloop.contract import Offline
from hotloop.errors import EmptyReplayError, SettingError
from hotloop.graphs.faults import check_faults
from hotloop.replay import Mixture, Prioritized, Store, Uniform, frame_stack, n_step

CPU = torch.device("cpu")


def filled(seed, lanes=3, length=50, history=1, steps=120, indexed=False):
    """Each observation is a serial number. Gives the store, and every episode's observations in order."""
    rng, store = (
        np.random.default_rng(seed),
        Store({"obs": torch.zeros(())}, lanes, length, device=CPU, history=history),
    )
    if indexed:
        store.index_episodes()
    names = iter(range(1, 10**6))
    running, episodes = [[next(names)] for _ in range(lanes)], []
    for _ in range(steps):
        valid, terminated, truncated = rng.random((3, lanes)) < [[0.9], [0.05], [0.05]]
        now, successor = [episode[-1] for episode in running], [next(names) for _ in running]
        rows = [{"obs": torch.tensor(x, dtype=torch.float32)} for x in (now, successor)]
        store.add(
            *rows,
            torch.from_numpy(rng.random(lanes, np.float32)),
            *map(torch.from_numpy, (terminated, truncated, valid)),
        )
        for lane in np.flatnonzero(valid):
            running[lane].append(successor[lane])
            if terminated[lane] or truncated[lane]:
                episodes.append(running[lane])
                running[lane] = [next(names)]
    return store, episodes + running


def live_slots(store):
    return store.lanes.flags.nonzero()[:, 0]


@pytest.mark.parametrize(("length", "steps"), [(2, 9), (50, 20), (50, 120), (300, 700)])
def test_a_uniform_draw_finds_each_live_slot_equally_often_and_what_a_tree_of_ones_would(length, steps):
    store, _ = filled(length, length=length, steps=steps)
    live = live_slots(store)
    assert len(store) == len(live)
    indices, weights = Uniform(store).draw(3 * len(live))
    assert indices.equal(live.repeat_interleave(3)) and (weights == 1).all()
    draws = [kind(store, torch.Generator().manual_seed(0)).draw(37) for kind in (Uniform, Prioritized)]
    assert_same(*draws)


def test_a_uniform_replay_keeps_no_tree_and_an_empty_one_says_so():
    uniform = hl.TransitionReplay(100_000, VECTOR, VECTOR, prioritized=False, device="cpu")
    assert uniform.online.sum_tree is None
    assert sum(x.nbytes for x in uniform.state_dict().values()) < 100_000 * (4 + 4 + 6.1)
    assert uniform.draw(4).weights.tolist() == [0] * 4
    with pytest.raises(EmptyReplayError):
        check_faults(uniform)


def test_priorities_can_be_switched_on_for_a_saved_uniform_replay():
    uniform, prioritized = (
        hl.TransitionReplay(2000, VECTOR, VECTOR, prioritized=x, device="cpu") for x in (False, True)
    )
    for step in range(1100):
        uniform.add([[step]], [[0]], [0], [[step + 1]], [step % 7 == 0], [False])
    prioritized.load_state_dict(uniform.state_dict())
    assert prioritized.sample(1100).obs.flatten().tolist() == list(range(1100))


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_the_plain_n_step_return_equals_the_fused_one(steps):
    store, _ = filled(steps)
    live = live_slots(store)
    assert_same(
        n_step(store.window(live, after=steps), 0.9), store.kernels.look_ahead(store.lanes, live, steps, 0.9), 1e-6
    )


def test_a_datasets_store_stacks_frames_and_sums_rewards_within_its_episodes():
    live, terminal = torch.tensor([1, 1, 0, 1, 1, 1, 0]).bool(), torch.arange(7) == 1
    numbers = torch.arange(7.0)
    store = Store.from_dataset(Offline(numbers, numbers, torch.ones(7) * live, live, terminal), CPU)
    assert frame_stack(store.window(store.starts, before=2)).tolist() == [
        [0, 0, 0],
        [0, 0, 1],
        [3, 3, 3],
        [3, 3, 4],
        [3, 4, 5],
    ]
    reward, discount, ends = n_step(store.window(store.starts, after=2), 0.5)
    assert (reward.tolist(), discount.tolist(), ends.tolist()) == (
        [1.5, 1, 1.5, 1.5, 1],
        [0, 0, 0.25, 0.25, 0.5],
        [2, 2, 5, 6, 6],
    )
    assert [x.tolist() for x in store.index_episodes().steps_around(store.starts)] == [[0, 1, 0, 1, 2], [1, 0, 2, 1, 0]]
    assert store.largest_return(0.5) == 1.75


@pytest.mark.parametrize("seed", range(6))
def test_each_slot_knows_its_episodes_stored_steps_and_the_same_after_a_load(seed):
    sizes = {"length": [4, 13, 60][seed % 3], "history": 1 + seed % 2}
    store, episodes = filled(seed, **sizes, indexed=True)
    live, obs = live_slots(store), store.fields.tensors["obs"]
    before, after = store.episodes.steps_around(live)
    for slot, earlier, later in zip(live, before.tolist(), after.tolist(), strict=True):
        episode = next(episode for episode in episodes if obs[slot] in episode)
        place = episode.index(obs[slot])
        assert obs[store.moved(slot, torch.arange(-earlier, later + 2))].tolist() == episode[place - earlier :]
    assert (before > 0).any() or sizes["length"] == 4
    loaded, _ = filled(99, **sizes, indexed=True)
    loaded.load_state_dict(store.state_dict())
    assert_same(loaded.episodes.steps_around(live), (before, after))


@pytest.mark.parametrize(("share", "from_dataset"), [(0.0, 0), (0.25, 50), (1.0, 200)])
def test_a_mixture_gives_the_dataset_its_share(share, from_dataset):
    online, live = filled(0)[0], torch.tensor([True, False])
    dataset = Store.from_dataset(Offline(-torch.ones(2), torch.zeros(2), None, live, ~live), CPU)
    readers = (lambda draw, store=store: store.take("obs", draw.indices) for store in (dataset, online))
    obs = Mixture(Uniform(dataset), Prioritized(online), share).read(200, *readers)
    assert len(obs) == 200 and (obs < 0).sum() == from_dataset
    with pytest.raises(SettingError, match="fixed share"):
        Mixture(Uniform(dataset), Prioritized(online), None)
