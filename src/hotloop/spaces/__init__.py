"""The one border between an environment's units and training units."""

from hotloop.spaces.actions import ActionCodec, extract_action, rescale
from hotloop.spaces.observations import ImageLayout, ObservationCodec

__all__ = ["ActionCodec", "ImageLayout", "ObservationCodec", "extract_action", "rescale"]
