"""The one border between an environment's units and training units."""

from hotloop.spaces.actions import ActionCodec, extract_action, rescale
from hotloop.spaces.batches import PolicyBatch, policy_batch
from hotloop.spaces.images import ImageLayout
from hotloop.spaces.observations import ObservationCodec

__all__ = ["ActionCodec", "ImageLayout", "ObservationCodec", "PolicyBatch", "extract_action", "policy_batch", "rescale"]
