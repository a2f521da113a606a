"""Rank 1 hangs, and rank 0 is left in a graph launch that never returns, as it would be on a card."""

import os
import time

import torch
from toys import small_ppo, trainer

from hotloop.graphs.capture import Captured
from hotloop.system import ranks


class WaitsInNccl(Captured):
    is_stuck = False

    def __call__(self, *args):
        if self.is_stuck:
            print(time.time(), flush=True)
            time.sleep(600)
        return super().__call__(*args)


torch.set_num_threads(1)
run = trainer("hotloop/CartPole-v1", small_ppo(), total_steps=10**6, capture=WaitsInNccl)
run.train(512)
os.environ["HOTLOOP_RANK_TIMEOUT"], ranks.GRACE_SECONDS = "1", 1
run.on_log = lambda row: time.sleep(3)  # long work on the host is no hang
run.train(128)
print("a slow callback passed", flush=True)
WaitsInNccl.is_stuck = True
run.train()
