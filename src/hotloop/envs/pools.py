"""envpool and ALE's vector environment, whose threads step while the caller works."""

from typing import Any

import torch
from gymnasium.vector import AutoresetMode

from hotloop.envs.origin import is_a
from hotloop.envs.vector import VectorAdapter
from hotloop.errors import EnvError
from hotloop.trees import Tree


def is_pool(env: object) -> bool:
    return _is_envpool(env) or is_a(env, "ale_py", "AtariVectorEnv")


def _is_envpool(env: object) -> bool:
    return is_a(env, "envpool", "GymnasiumEnvPoolMixin")


class PoolAdapter(VectorAdapter):
    def __init__(self, env: Any, device: torch.device) -> None:
        pool = env.unwrapped
        batch_size = pool.config["batch_size"] if _is_envpool(pool) else pool.batch_size
        if batch_size not in (0, pool.num_envs):
            raise EnvError(
                f"{type(pool).__name__} gives whichever {batch_size} of its {pool.num_envs} environments finish "
                "first, so results would depend on timing. Build it without batch_size."
            )
        super().__init__(env, device)
        self.overlaps = env is pool  # a wrapper does its work in `step`
        if _is_envpool(pool):  # whatever another environment has written into the metadata that it inherits
            self.mode = AutoresetMode.NEXT_STEP

    def _start(self, seed: int) -> tuple[Tree, Any]:
        # envpool takes its seed when it is made, and warns of any other.
        return self.env.reset() if _is_envpool(self.env.unwrapped) else super()._start(seed)

    def _dispatch(self, action: Tree) -> None:
        self.env.send(action)

    def _receive(self) -> tuple[Any, ...]:
        return self.env.recv()
