"""Runs of consecutive actions, drawn uniformly from a dataset and from a replay together."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.contract import Offline, Run, Spec, Step
from hotloop.replay.budget import fit_capacity, row_bytes
from hotloop.replay.transitions import TransitionReplay
from hotloop.runtime import Rng, derive_seed
from hotloop.runtime.state import Buffers, Resident
from hotloop.trees import Tree, tree_map


class Chunks(NamedTuple):
    """Windows of `chunk` steps. The critic's target is `reward + discount * value(next_obs)`."""

    obs: Tree
    action: Tree  # [batch, chunk * size], time first; past an episode's end the last action repeats
    reward: Tensor  # discounted over the valid steps
    next_obs: Tree  # the successor of the last valid step
    discount: Tensor  # gamma ** chunk, or 0 after a termination
    valid: Tensor  # bool [batch, chunk]: the steps that belong to the window's episode
    weight: Tensor  # for the critic: 0 if the window was cut short by anything but a termination, else 1
    indices: Tensor  # the slot of each window's first step


def chunks_at(
    obs: Tree, action: Tree, window: Tensor, reward: Tensor, live: Tensor, terminal: Tensor, gamma: float
) -> Chunks:
    """`window` is [batch, chunk + 1] consecutive slots of `obs` and `action`. The rest are read at all but its last."""
    chunk = window.shape[1] - 1
    steps = torch.arange(chunk, device=window.device)
    stops = ~live | (terminal.cumsum(1) > terminal)
    valid = stops.cumsum(1) == 0
    length = valid.sum(1, keepdim=True)
    terminated = (valid & terminal).any(1)
    taken = window.gather(1, torch.minimum(steps, length - 1).clamp_(min=0))
    first, last = window[:, 0], window.gather(1, length)[:, 0]
    return Chunks(
        obs=tree_map(lambda x: x[first], obs),
        action=tree_map(lambda x: x[first] if chunk == 1 else x[taken].flatten(1), action),
        reward=torch.where(valid, reward * gamma**steps, 0).sum(1),
        next_obs=tree_map(lambda x: x[last], obs),
        discount=torch.where(terminated, 0.0, gamma**chunk),
        valid=valid,
        weight=(valid[:, -1] | terminated).float(),
        indices=first,
    )


def offline_chunks(data: Offline, first: Tensor, chunk: int, gamma: float) -> Chunks:
    """The windows that begin at the slots `first`."""
    window = (first[:, None] + torch.arange(chunk + 1, device=first.device)).clamp_(max=len(data.live) - 1)
    steps = window[:, :-1]
    reward = torch.zeros_like(steps, dtype=torch.float32) if data.reward is None else data.reward[steps]
    return chunks_at(data.obs, data.action, window, reward, data.live[steps], data.terminal[steps], gamma)


class ChunkReplay(Resident):
    """The run's dataset, which is never overwritten, beside a ring of `capacity` online transitions.

    A window never crosses an episode's end, the ring's write position, or from the one store into the other.
    """

    starts: Tensor

    def __init__(self, capacity: int, spec: Spec, run: Run, *, chunk: int = 1, gamma: float = 0.99) -> None:
        super().__init__()
        self.chunk, self.gamma, self.device = chunk, gamma, run.device
        self.rng = Rng(derive_seed(run.seed, "dataset"), run.device)
        self.dataset: Offline | None = None
        self.online: TransitionReplay | None = None
        if run.dataset is not None:
            slot_bytes = row_bytes(tree_map(lambda x: x[0], run.dataset)) + 8
            fit_capacity(len(run.dataset.live), lambda slots: slots * slot_bytes, run.device, setting="dataset")
            self.dataset = tree_map(lambda x: x.to(run.device, copy=True), run.dataset)
            self.offline = Buffers(self.dataset)
            self.register_buffer("starts", run.dataset.live.nonzero()[:, 0].to(run.device))
        if run.num_envs:
            self.online = TransitionReplay(
                capacity,
                spec.observation_space,
                spec.action_space,
                num_envs=run.num_envs,
                prioritized=False,
                device=run.device,
                seed=derive_seed(run.seed, "replay"),
            )

    def store(self, step: Step) -> None:
        assert self.online is not None
        self.online.store(*step[:7])

    def interrupt(self) -> None:
        if self.online is not None:
            self.online.interrupt()

    def contents(self) -> tuple[Tree, Tensor | None, Tensor]:
        """Each slot's observation and reward, and whether it is live: the dataset's, or without one, the ring's."""
        if self.dataset is not None:
            return self.dataset.obs, self.dataset.reward, self.dataset.live
        assert self.online is not None
        lanes = self.online.lanes
        return (
            tree_map(lambda x: x[: len(lanes.flags)], self.online.fields.tree["obs"]),
            lanes.rewards,
            lanes.flags != 0,
        )

    def draw_offline(self, batch_size: int) -> Chunks:
        assert self.dataset is not None
        rows = torch.randint(len(self.starts), (batch_size,), device=self.device, generator=self.rng.generator)
        return offline_chunks(self.dataset, self.starts[rows], self.chunk, self.gamma)

    def draw(self, batch_size: int) -> Chunks:
        """Every stored transition, offline or online, is as likely as any other to begin a window."""
        if self.online is None:
            return self.draw_offline(batch_size)
        fresh = self._draw_online(self.online, batch_size)
        if self.dataset is None:
            return fresh
        online_rows = self.online.tree.sums[-1]  # every leaf is 1
        lots = torch.rand(batch_size, dtype=torch.float64, device=self.device, generator=self.rng.generator)
        is_fresh = lots * (online_rows + len(self.starts)) < online_rows
        return tree_map(
            lambda new, old: torch.where(is_fresh.view(-1, *[1] * (new.dim() - 1)), new, old),
            fresh,
            self.draw_offline(batch_size),
        )

    def _draw_online(self, replay: TransitionReplay, batch_size: int) -> Chunks:
        window, reward, live, terminal = replay.draw_windows(batch_size, self.chunk)
        fields = replay.fields.tree
        return chunks_at(fields["obs"], fields["action"], window, reward, live, terminal, self.gamma)
