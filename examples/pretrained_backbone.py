"""Imitation from a camera, on timm's pretrained ResNet-18. It is frozen, so each recorded frame meets it only once.

This needs timm, which downloads the weights. Without `encoder_lr`, the backbone learns at a tenth of the actor's rate.
"""

import gymnasium as gym
import numpy as np
import timm
from torch import nn

import hotloop as hl

SIDE = 64


class Reach(gym.Env):
    """Move the hand to a red square, which only the camera sees. Arriving pays 1."""

    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), hand=gym.spaces.Box(-1, 1, (2,))
    )
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.goal = self.np_random.uniform(-0.7, 0.7, (2, 2)).astype(np.float32)
        self.steps, self.image = 0, np.full((SIDE, SIDE, 3), 200, np.uint8)
        x, y = ((self.goal + 1) * SIDE / 2).astype(int)
        self.image[y - 6 : y + 6, x - 6 : x + 6] = 255, 0, 0
        return {"camera": self.image, "hand": self.hand}, {}

    def step(self, action):
        self.hand, self.steps = np.clip(self.hand + 0.3 * action, -1, 1), self.steps + 1
        arrived = bool(np.linalg.norm(self.hand - self.goal) < 0.15)
        return {"camera": self.image, "hand": self.hand}, float(arrived), arrived, self.steps == 12, {}


def resnet18():
    """Its third stage's feature maps, whose spatial softmax says where things are. Pooling would lose that."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0, global_pool="")
    network.layer4 = nn.Identity()
    return network


env = Reach()
demonstrations = hl.record(lambda obs: np.clip((env.goal - obs["hand"]) / 0.3, -1, 1), env, episodes=200)
settings = hl.FMQ.imitation(backbone=resnet18, encoder_lr=0, crop=1.0, chunk=2, hidden=(128, 128))
with hl.Trainer(Reach, settings, dataset=demonstrations) as trainer:
    trainer.pretrain(3_000)
    print(trainer.evaluate(episodes=20))
