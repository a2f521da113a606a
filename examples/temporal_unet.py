"""Your own network as a flow policy's actor: a temporal U-Net in the manner of Diffusion Policy (Chi et al., 2023)."""

import torch
from torch import nn
from two_routes import demonstrations, play

import hotloop as hl


class Block(nn.Module):
    """Two convolutions along the chunk. Between them, the condition scales and shifts each channel (FiLM)."""

    def __init__(self, inputs, outputs, condition):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv1d(width, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())
            for width in (inputs, outputs)
        )
        self.film, self.skip = nn.Linear(condition, 2 * outputs), nn.Conv1d(inputs, outputs, 1)

    def forward(self, x, condition):
        scale, shift = self.film(condition)[:, :, None].chunk(2, 1)
        return self.skip(x) + self.second(self.first(x) * (1 + scale) + shift)


class TemporalUNet(nn.Module):
    """hotloop builds it from the three sizes. It halves the chunk once, so that must be even."""

    def __init__(self, features, chunk, action_size, width=16, condition=64):
        super().__init__()
        self.condition = nn.Sequential(
            nn.Linear(features + 2, condition), nn.SiLU(), nn.Linear(condition, condition), nn.SiLU()
        )
        self.down, self.shorten = Block(action_size, width, condition), nn.Conv1d(width, width, 2, stride=2)
        self.middle, self.lengthen = Block(width, 2 * width, condition), nn.ConvTranspose1d(2 * width, width, 2, 2)
        self.up, self.last = Block(2 * width, width, condition), nn.Conv1d(width, action_size, 1)

    def forward(self, features, noisy_chunk, r, t):
        """The clean chunk, [rows, chunk, action_size], for the jump from time r to t, which are each [rows, 1]."""
        condition = self.condition(torch.cat([features, r, t - r], 1))
        fine = self.down(noisy_chunk.mT, condition)
        coarse = self.lengthen(self.middle(self.shorten(fine), condition))
        return self.last(self.up(torch.cat([fine, coarse], 1), condition)).mT


if __name__ == "__main__":
    training, held_out = demonstrations().split(0.9)
    settings = hl.FMQ.imitation(actor=TemporalUNet, lr=3e-3)
    trainer = hl.Trainer(None, settings, dataset=training, validation=held_out)
    trainer.pretrain(3_000)
    print("return {:.2f}, left {:.0%}, right {:.0%}".format(*play(trainer.best_policy())[1]))
