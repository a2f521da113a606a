"""A streamed store against a resident one, and runs that stream."""

import numpy as np
import pytest
import torch
from robot_data import CAMERA, SIDE, STATE, rows_shown, write_lerobot

import hotloop as hl
from hotloop.errors import CapacityError, DatasetError, HotloopWarning, SettingError
from hotloop.graphs.faults import check_faults
from hotloop.replay import Store, Uniform
from hotloop.replay.on_disk import on_disk
from hotloop.system.ranks import Ranks
from hotloop.training.shards import Task, shard_of
from hotloop.trees import tree_leaves

FRAME = SIDE * SIDE * 3
MEMORY = 320 * FRAME  # which cuts episodes of 34 steps or more, and brings 2 steps before a part and 8 after
LENGTHS = [*np.random.default_rng(0).integers(2, 30, 50).tolist(), 150, 35]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("set"), LENGTHS, "v3.0")


def offline(folder, memory=MEMORY, seed=0, ranks=None):
    dataset = hl.load_dataset(folder, memory=memory)
    return shard_of(dataset, Task(dataset.observation_space, dataset.action_space), ranks or Ranks(), seed)


def drawable(store):
    first, count = store.stream.span.tolist()
    return store.stream.drawable.roll(-first)[:count]


def test_every_window_that_can_be_drawn_is_the_resident_stores(folder, device):
    streamed, resident = (Store.from_dataset(offline(folder, memory), device) for memory in (MEMORY, 2**30))
    stream, times_held = streamed.stream, torch.zeros(resident.size)
    assert sum(x.nbytes for x in (*stream.ring, *stream.staging)) <= MEMORY < resident.size * FRAME / 2.5
    addresses = [x.data_ptr() for x in (*stream.ring, stream.span, stream.drawable, stream.row_of_slot)]
    for updates in range(0, 300, 3):
        stream.advance(updates)
        slots = drawable(streamed)
        window = streamed.window(slots, before=2, after=8)
        ahead = torch.where(torch.cat([window.valid[:, :1], window.valid], 1), window.slots, slots[:, None])
        for places in (slots, window.history, ahead):
            ours, theirs = streamed.take("obs", places[::3]), resident.take("obs", places[::3])
            assert all(map(torch.equal, tree_leaves(ours), tree_leaves(theirs)))
        times_held += torch.bincount(slots.cpu(), minlength=resident.size)
    check_faults(streamed)
    assert addresses == [x.data_ptr() for x in (*stream.ring, stream.span, stream.drawable, stream.row_of_slot)]
    live = times_held[resident.starts.cpu()]
    assert live.sum() == times_held.sum() and 0.65 * live.mean() < live.min() < live.max() < 1.35 * live.mean()


def test_what_is_held_follows_from_the_seed_and_the_count_of_updates(folder, device):
    walked, jumped, other = (Store.from_dataset(offline(folder, seed=seed), device) for seed in (0, 0, 1))
    for updates in range(71):
        walked.stream.advance(updates)
    for updates in (7, 300, 70):
        jumped.stream.advance(updates)
    other.stream.advance(70)
    everything = torch.arange(walked.size, device=device)[None]
    assert torch.equal(walked.take("obs", everything)[CAMERA], jumped.take("obs", everything)[CAMERA])
    assert drawable(walked).tolist() == drawable(jumped).tolist() != drawable(other).tolist()


def test_a_captured_draw_sees_the_new_frames(folder, device):
    store = Store.from_dataset(offline(folder), device)
    sampler, seen = Uniform(store), set()
    with pytest.raises(SettingError, match="advance"):
        sampler.draw(1)
    read = hl.capture(lambda rows: store.take("obs", sampler.draw(len(rows)).indices))
    for updates in range(0, 120, 2):
        store.stream.advance(updates)
        obs = read(torch.zeros(256, device=device))
        assert rows_shown(obs[CAMERA].cpu(), channels_first=True).tolist() == obs[STATE][:, 0].tolist()
        seen |= set(obs[STATE][:, 0].tolist())
    assert len(seen) == sum(LENGTHS) - len(LENGTHS)


def test_each_rank_streams_its_own_part(folder, device):
    parts = []
    for index in range(2):
        store, rows = Store.from_dataset(offline(folder, ranks=Ranks(index, 2)), device), set()
        for updates in range(0, 90, 5):
            store.stream.advance(updates)
            obs = store.take("obs", drawable(store) + 1)
            assert rows_shown(obs[CAMERA].cpu(), channels_first=True).tolist() == obs[STATE][:, 0].tolist()
            rows |= set(obs[STATE][:, 0].tolist())
        parts.append(rows)
    assert not parts[0] & parts[1] and len(parts[0] | parts[1]) == sum(LENGTHS) - len(LENGTHS)
    assert not on_disk(offline(folder, ranks=Ranks(0, 4)).obs)


def test_limits_are_named(folder, device):
    with pytest.raises(CapacityError, match=f"memory={128 * FRAME} or more"):
        Store.from_dataset(offline(folder, 127 * FRAME), device)
    store = Store.from_dataset(offline(folder), device)
    store.stream.advance(0)
    with pytest.raises(SettingError, match=r"9 after reaches beyond the 2 steps before and 8 after.*more memory="):
        store.window(drawable(store), after=9)
    store.take("obs", store.starts)
    with pytest.raises(DatasetError, match="that were read lay beyond"):
        check_faults(store)


def test_a_streamed_run_resumes_exactly_and_holds_no_frames(folder, device, tmp_path):
    dataset = hl.load_dataset(folder, memory=MEMORY, refresh=100)
    options = {"dataset": dataset, "pretrain_updates": 12, "device": device, "progress": False, "deterministic": True}
    with hl.Trainer(None, hl.FMQ(hidden=(16,), batch_size=4, chunk=2), **options) as whole:
        whole.pretrain(5)
        whole.save(tmp_path)
        whole.pretrain()
    with hl.Trainer.load(tmp_path) as resumed:
        resumed.pretrain()
    assert all(map(torch.equal, whole.agent.parameters(), resumed.agent.parameters()))
    assert CAMERA.rpartition(".")[2] not in str(hl.io.archive.Archive(tmp_path).manifest["groups"]["rank0"])
    with pytest.warns(HotloopWarning, match=r"2 updates will see only \d+%.*refresh="):
        hl.Trainer(None, hl.FMQ(hidden=(16,), batch_size=4, chunk=2), **options | {"pretrain_updates": 2}).pretrain()
