"""The prioritized replay, through its public methods."""

import numpy as np
import pytest
import torch
from scipy import stats
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.errors import CapacityError, NonFiniteError, SlotError
from hotloop.kernels import kernel_name, kernels_for, reference
from hotloop.kernels.layout import FAN_OUT
from hotloop.kernels.selfcheck import exercise

EXACT = {"alpha": 1, "epsilon": 0}


def numbered(rows, device, capacity=None, **settings):
    """Row i holds the number i."""
    replay = hl.PrioritizedReplay(capacity or rows, {"n": torch.tensor(0)}, device=device, seed=0, **settings)
    replay.add({"n": torch.arange(rows)})
    return replay


def draws(replay, count, batch=1000):
    return torch.cat([replay.sample(batch).indices for _ in range(count // batch)]).cpu().numpy()


def total(replay):
    return replay.sampler.sum_tree.sums[-1].item()


def test_insert_sample_update_cycle(device):
    rows = {"obs": torch.randn(200, 4), "action": np.arange(200), "done": np.arange(200) % 2 == 0}
    replay = hl.PrioritizedReplay(1000, {name: x[0] for name, x in rows.items()}, device=device, seed=0)
    replay.add(rows)
    sample = replay.sample(64)
    assert len(replay) == 200 and sample.weights.device == sample.data["obs"].device == device
    assert_same(sample.data, {name: torch.as_tensor(x)[sample.indices.cpu()] for name, x in rows.items()})
    replay.update_priorities(sample, -sample.data["action"].float())
    assert_same(replay.sampler.sum_tree.leaves[sample.indices], (sample.indices + 1e-6) ** 0.6, 1e-6)


def test_one_high_priority_is_drawn_more(device):
    replay = numbered(100, device)
    replay.update_priorities([0], [100.0])
    assert np.mean(draws(replay, 100_000) == 0) == pytest.approx(0.137998, abs=1e-3)
    sample = replay.sample(256)
    assert sample.weights[sample.indices == 0].tolist()[0] == pytest.approx(0.331131, abs=1e-5)


def test_skewed_distribution_differs_from_uniform_and_matches_the_exact_one(device):
    replay = numbered(50, device)
    replay.update_priorities(np.arange(50), np.arange(1.0, 51))
    drawn = draws(replay, 4000, batch=1)  # one at a time, since the tests assume independent draws
    assert stats.ks_2samp(drawn, np.random.default_rng(0).integers(50, size=4000)).pvalue < 1e-10
    exact = np.arange(1, 51) ** 0.6
    assert stats.chisquare(np.bincount(drawn, minlength=50), 4000 * exact / exact.sum()).pvalue > 1e-3
    assert draws(replay, 100_000).mean() == pytest.approx(30.0916, abs=0.02)


@pytest.mark.parametrize("batch", [1, 64, 5000])
def test_weights_lie_in_the_unit_interval_with_maximum_one(device, batch):
    replay = numbered(200, device)
    replay.update_priorities(np.arange(200), np.linspace(1, 10, 200))
    for _ in range(30):
        sample = replay.sample(batch)
        leaves = replay.sampler.sum_tree.leaves[sample.indices]
        assert sample.weights.max() == 1 and sample.weights.min() > 0
        assert_same(sample.weights, (leaves.min() / leaves) ** 0.4, 1e-5)


def test_the_ring_overwrites_its_oldest_rows(device):
    replay = numbered(40, device, capacity=50)
    replay.add({"n": torch.arange(40, 80)})
    replay.add({"n": torch.arange(80, 120)})
    sample = replay.sample(500)
    assert len(replay) == 50 and set(sample.data["n"].tolist()) == set(range(70, 120))
    assert_same(sample.indices, sample.data["n"] % 50)
    replay.add({"n": torch.arange(120, 245)})
    assert set(replay.sample(500).data["n"].tolist()) == set(range(195, 245))


def test_an_absurd_capacity_is_refused(device):
    row = {"obs": torch.zeros(4), "next": torch.zeros(4), "action": 0, "reward": 0.0, "done": False}
    with pytest.raises(CapacityError, match=r"needs [\d,]+ bytes.*4,294,967,296.*capacity of [\d,]+ or less"):
        hl.PrioritizedReplay(5 * 10**8, row, max_bytes=4 * 2**30, max_halvings=2, device=device)
    with pytest.raises(CapacityError, match="free memory"):
        hl.PrioritizedReplay(10**15, row, device=device)


@pytest.mark.parametrize(("lanes", "length", "rows"), [(1, 20, 7), (5, 100, 33), (40, 500, 256), (700, 3000, 5000)])
def test_kernels_equal_the_reference(device, lanes, length, rows):
    kernels = kernels_for(device)
    assert kernel_name(kernels) == {"cuda": "Triton", "cpu": "Numba"}[device.type]
    for seed in range(3):
        expected = exercise(reference, torch.device("cpu"), lanes, length, rows, seed)
        for back_end in (kernels, reference):
            found = exercise(back_end, device, lanes, length, rows, seed)
            assert_same(found, expected, 1e-6)
            assert_same([found["indices"], found["leaves"]], [expected["indices"], expected["leaves"]])


@pytest.mark.parametrize("repeats", [1, 60, 400])
def test_the_largest_of_repeated_indices_wins_every_time(device, repeats):
    replay = numbered(4, device, **EXACT)
    sample = replay.sample(3 * repeats)
    sample.indices.fill_(2)
    errors, totals = torch.tensor([5.0, 7.0, 3.0], device=device).repeat(repeats), []
    for _ in range(1000):
        replay.update_priorities(sample, errors * 2)
        replay.update_priorities(sample, errors)
        totals.append(replay.sampler.sum_tree.sums[-1].clone())
    assert torch.stack(totals).unique().tolist() == [10]


def test_sums_do_not_drift(device):
    replay = numbered(1024, device, **EXACT)
    for i in range(10_000):
        replay.update_priorities(replay.sample(8), torch.full((8,), 1e-3 if i % 2 else 1e6, device=device))
    assert_same(
        replay.sampler.sum_tree.sums[:FAN_OUT], replay.sampler.sum_tree.leaves.view(-1, FAN_OUT).double().sum(1), 1e-12
    )
    replay.update_priorities(np.arange(1024), np.ones(1024))
    assert total(replay) == 1024 and replay.sample(1024).indices.tolist() == list(range(1024))


def test_empty_and_zero_priority_slots_are_never_drawn(device):
    replay = numbered(5, device, capacity=1000, **EXACT)
    replay.update_priorities(np.arange(5), [0.0, 2, 0, 6, 0])
    assert np.bincount(draws(replay, 100_000)).tolist() == [0, 25_000, 0, 75_000]
    assert replay.sample(100).weights.isfinite().all()


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_priority_is_skipped_and_reported(device, bad, alpha):
    replay = numbered(4, device, alpha=alpha, epsilon=0)
    with pytest.raises(NonFiniteError, match="1 TD error"):
        replay.update_priorities([1], [bad])
        replay.check()
    replay.update_priorities([1], [-2.0])
    assert total(replay) == 4 + alpha and replay.sampler.sum_tree.largest.item() == 1 + alpha


def test_a_non_finite_priority_is_reported_without_asking(device):
    replay = numbered(4, device)
    with pytest.raises(NonFiniteError):
        for error in (np.nan, 1.0, 1.0):
            replay.update_priorities([1], [error])


def test_a_late_update_skips_overwritten_rows(device):
    replay = numbered(4, device, **EXACT)
    replay.add({"n": [4, 5, 6]})
    sample = replay.sample(4)
    replay.add({"n": [7, 8]})
    replay.update_priorities(sample, torch.full((4,), 0.25))
    assert replay.sampler.sum_tree.leaves[:4].tolist() == [1, 0.25, 0.25, 1]
    replay.add({"n": [9, 10, 11, 12]})
    replay.update_priorities(sample, torch.full((4,), 0.001))
    assert total(replay) == 4


def test_new_rows_get_the_largest_priority_with_alpha_applied_once(device):
    replay = numbered(2, device, capacity=4, alpha=0.5, epsilon=0)
    replay.update_priorities([0], [6.25])
    replay.update_priorities([0], [1.0])
    replay.add({"n": [2]})
    assert replay.sampler.sum_tree.leaves[2].item() == 2.5


def test_a_captured_loop_equals_an_eager_one(device):
    def run(wrap):
        replay = numbered(3, device, capacity=500, beta_steps=20)

        def step(rows):
            replay.add({"n": rows})
            sample = replay.sample(64)
            replay.update_priorities(sample, sample.data["n"] * sample.weights)
            replay.step()
            return sample

        step = wrap(step)
        return [step(torch.arange(i, i + 30, device=device)) for i in range(30)], snapshot(replay)

    assert_same(run(hl.capture), run(lambda step: step))


def test_a_bad_index_inside_a_graph_is_skipped_and_reported(device):
    replay = numbered(4, device, capacity=100, **EXACT)
    update = hl.capture(replay.update_priorities)
    for _ in range(5):
        update(torch.tensor([1, 1, 1, 1], device=device), torch.full((4,), 2.0, device=device))
    with pytest.raises(SlotError):
        update(torch.tensor([1, 4, -1, 10**12], device=device), torch.full((4,), 2.0, device=device))
        replay.check()
    assert total(replay) == 5


def test_rows_past_two_gibibytes_are_addressed(cuda):
    replay = hl.PrioritizedReplay(2100, {"frame": torch.zeros(2**20, dtype=torch.uint8)}, device=cuda)
    for block in range(21):
        replay.add({"frame": torch.full((100, 2**20), block, dtype=torch.uint8, device=cuda)})
    sample = replay.sample(105)
    assert_same(sample.data["frame"][:, -1].long(), sample.indices // 100)
