"""Where the episodes in a store begin and end, for a sampler that looks along them."""

import torch
from torch import Tensor

from hotloop.kernels.layout import Lanes


class EpisodeIndex:
    """Where each stored episode began and ends, as times: counts of the slots that its lane had used by then.

    Each slot knows its episode's number, and a table holds each episode's two times. So a step updates one entry.
    """

    def __init__(self, lanes: Lanes, lane_starts: Tensor, history: int) -> None:
        self.lanes, self.lane_starts, self.history = lanes, lane_starts, history
        size = len(lanes.flags) + len(lanes.heads)  # with the spare slots
        self.episode_of, self.first, self.last = (lanes.heads.new_zeros(size) for _ in range(3))
        self.begun = torch.zeros_like(lanes.heads)  # episodes so far, in each lane
        self.rebuild()

    def add(self, slots: Tensor) -> None:
        """After one step of each lane went into `slots`."""
        stored = slots < len(self.lanes.flags)
        begins = stored & (self.lanes.ages[torch.where(stored, slots, 0)] == 0)
        self.begun.add_(begins)
        episode = torch.where(stored, self.lane_starts + self.begun % self.lanes.length, slots)
        time = self._time(slots, self.lanes.heads)
        self.episode_of[slots] = episode
        self.first[episode] = torch.where(begins, time, self.first[episode])
        self.last[episode] = time

    def steps_around(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """How many stored steps of its episode come before each live slot, and how many come after it."""
        heads, episode = self.lanes.heads[slots // self.lanes.length], self.episode_of[slots]
        time, oldest = self._time(slots, heads), heads - self.lanes.length + self.history
        return (time - torch.maximum(self.first[episode], oldest)).clamp_(min=0), self.last[episode] - time

    def rebuild(self) -> None:
        lanes, length = self.lanes, self.lanes.length
        times = lanes.heads[:, None] + torch.arange(-length, 0, device=lanes.heads.device)
        slots = self.lane_starts[:, None] + times % length
        live = lanes.flags[slots] != 0
        begins = live & (lanes.ages[slots] == 0)
        self.begun.copy_(begins.sum(1))
        episode = self.lane_starts[:, None] + begins.cumsum(1) % length
        self.episode_of[slots] = episode
        # The oldest episode may have lost its beginning, and then counts from the oldest slot.
        self.first.fill_(-length).scatter_reduce_(0, episode.flatten(), times.where(begins, -length).flatten(), "amax")
        self.last.fill_(-length).scatter_reduce_(0, episode.flatten(), times.where(live, -length).flatten(), "amax")

    def _time(self, slots: Tensor, heads: Tensor) -> Tensor:
        return heads - 1 - (heads - 1 - slots) % self.lanes.length
