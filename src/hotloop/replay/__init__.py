"""Storage on the device: one store with its samplers and windows, the replays made of them, and rollouts."""

from hotloop.replay.chunks import ChunkReplay
from hotloop.replay.hindsight import Hindsight
from hotloop.replay.prioritized import PrioritizedReplay, Sample
from hotloop.replay.rollout import Rollout
from hotloop.replay.samplers import Draw, Mixture, Prioritized, Uniform
from hotloop.replay.store import Store, Window
from hotloop.replay.transitions import TransitionReplay, Transitions
from hotloop.replay.windows import Chunks, action_chunk, frame_stack, n_step, relabel

__all__ = [
    "ChunkReplay",
    "Chunks",
    "Draw",
    "Hindsight",
    "Mixture",
    "Prioritized",
    "PrioritizedReplay",
    "Rollout",
    "Sample",
    "Store",
    "TransitionReplay",
    "Transitions",
    "Uniform",
    "Window",
    "action_chunk",
    "frame_stack",
    "n_step",
    "relabel",
]
