"""Networks: MLPs, the ConvNet, observation encoders, action distributions and normalisers."""

from hotloop.nets.convnet import ConvEncoder, ConvNetPolicy, LayerSpec
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.ensemble import EnsembleMLP
from hotloop.nets.mlp import MLP

__all__ = ["MLP", "ConvEncoder", "ConvNetPolicy", "Encoder", "EncoderFactory", "EnsembleMLP", "LayerSpec"]
