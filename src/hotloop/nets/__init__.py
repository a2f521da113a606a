"""Networks: MLPs, the ConvNet, observation encoders, action distributions and normalisers."""

from hotloop.nets.convnet import ConvEncoder, ConvNetPolicy, LayerSpec
from hotloop.nets.distributions import ActionDistribution, SquashedGaussian
from hotloop.nets.encoders import Encoder, EncoderFactory
from hotloop.nets.mlp import MLP, EnsembleMLP, HeadFactory
from hotloop.nets.modes import eval_mode

__all__ = [
    "MLP",
    "ActionDistribution",
    "ConvEncoder",
    "ConvNetPolicy",
    "Encoder",
    "EncoderFactory",
    "EnsembleMLP",
    "HeadFactory",
    "LayerSpec",
    "SquashedGaussian",
    "eval_mode",
]
