"""Conversions between an environment's own units and the training units in which agents work."""

from hotloop.spaces.actions import ActionCodec, extract_action, rescale
from hotloop.spaces.batches import PolicyBatch, policy_batch
from hotloop.spaces.images import ImageLayout
from hotloop.spaces.observations import ObservationCodec

__all__ = ["ActionCodec", "ImageLayout", "ObservationCodec", "PolicyBatch", "extract_action", "policy_batch", "rescale"]
