"""Rank 1 hangs, and rank 0 is left in a graph launch that never returns, as it would be on a card."""

import os
import sys
import time
from pathlib import Path

import torch
from toys import small_ppo, trainer

from hotloop.graphs.capture import Captured
from hotloop.system import ranks

# A file for each rank, because what two ranks print can end up in one line.
STUCK = Path(sys.argv[1], f"stuck-{os.environ['RANK']}")


class WaitsInNccl(Captured):
    is_stuck = False

    def __call__(self, *args):
        if self.is_stuck:
            STUCK.touch()
            time.sleep(600)
        return super().__call__(*args)


torch.set_num_threads(1)
run = trainer("hotloop/CartPole-v1", small_ppo(), total_steps=10**6, capture=WaitsInNccl)
run.train(512)
os.environ["HOTLOOP_RANK_TIMEOUT"], ranks.GRACE_SECONDS = "3", 1
run.on_log = lambda row: time.sleep(5)  # long work on the host is no hang
run.train(128)
WaitsInNccl.is_stuck = True
run.train()
