import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toys import VECTOR

from hotloop.contract import Offline, Run, Spec, Step
from hotloop.replay import ChunkReplay, Store, action_chunk

SPEC = Spec(VECTOR, Box(-np.inf, np.inf, (1,)))


def counting(live, terminal=(), rewards=None):
    """Each slot's observation and action are its number."""
    numbers = torch.arange(len(live), dtype=torch.float32)
    ends = torch.isin(numbers, torch.tensor(terminal))
    return Offline(
        numbers[:, None], numbers[:, None], torch.tensor(rewards or [1.0] * len(live)), torch.tensor(live) > 0, ends
    )


@pytest.mark.parametrize(
    ("live", "terminal", "target", "valid", "weight"),
    [
        ([1, 1, 1, 1, 0], (), 4, [1, 1, 1], 1),
        ([1, 1, 1, 0, 0], (2,), 3, [1, 1, 1], 1),
        ([1, 1, 1, 0, 0], (), 4, [1, 1, 1], 1),
        ([1, 1, 0, 1, 0], (1,), 2, [1, 1, 0], 1),
        ([1, 1, 1, 1, 0], (1,), 2, [1, 1, 0], 1),
        ([1, 1, 0, 1, 0], (), 3, [1, 1, 0], 0),
    ],
    ids=["no end", "terminated last", "truncated last", "terminated early", "solved, going on", "truncated early"],
)
def test_a_window_stops_at_an_end(live, terminal, target, valid, weight):
    store = Store.from_dataset(counting(live, terminal, [1.0, 2, 4, 100, 100]), torch.device("cpu"))
    chunks = action_chunk(store.window(torch.tensor([0]), after=3), 0.5)
    assert chunks.reward + chunks.discount * 8 == target and chunks.weight == weight
    assert chunks.valid.tolist() == [valid] and chunks.next_obs == sum(valid)
    assert chunks.action.tolist() == [[0, 1, sum(valid) - 1]]


@pytest.mark.parametrize("seed", range(3))
def test_windows_are_uniform_over_both_stores_and_cross_nothing(seed):
    rng, envs, chunk = np.random.default_rng(seed), 2, 4
    replay = ChunkReplay(24, SPEC, Run(torch.device("cpu"), envs, seed, counting([1, 1, 0, 1, 1, 1, 0])), chunk=chunk)
    successor, now = {0: 1, 1: 2, 3: 4, 4: 5, 5: 6}, torch.tensor([[100.0], [1000.0]])
    for _ in range(40):
        terminated, truncated = torch.from_numpy(rng.random((2, envs)) < 0.1)
        replay.store(Step(now, now, torch.ones(envs), now + 1, terminated, truncated, now[:, 0] > 0, None, None))
        successor |= {int(x): int(x) + 1 for x in now}
        now = now + 1 + 5 * (terminated | truncated)[:, None]
    batch = replay.draw(20_000)
    starts, counts = batch.obs.unique(return_counts=True)
    assert len(starts) == 5 + len(replay.online) and counts.min() > 0.8 * counts.max()
    for obs, action, valid, next_obs in zip(
        batch.obs[::50], batch.action[::50], batch.valid[::50], batch.next_obs[::50], strict=True
    ):
        path = [int(obs)]
        while len(path) <= chunk and path[-1] in successor:
            path.append(successor[path[-1]])
        assert action[valid].tolist() == path[:-1] and next_obs == path[-1] and (action[~valid] == path[-2]).all()
