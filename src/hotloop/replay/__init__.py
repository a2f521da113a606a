"""Device-resident memories: prioritized rows, n-step transitions and on-policy rollouts."""

from hotloop.replay.chunks import ChunkReplay, Chunks
from hotloop.replay.prioritized import PrioritizedReplay, Sample
from hotloop.replay.rollout import Rollout
from hotloop.replay.transitions import TransitionReplay, Transitions

__all__ = ["ChunkReplay", "Chunks", "PrioritizedReplay", "Rollout", "Sample", "TransitionReplay", "Transitions"]
