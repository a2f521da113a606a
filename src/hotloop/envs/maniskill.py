"""ManiSkill, bare or inside its `ManiSkillVectorEnv`. Every tensor stays on the simulator's device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hotloop.envs.base import Outcome, TensorEnv
from hotloop.envs.origin import is_a, layers
from hotloop.system.devices import resolve_device
from hotloop.system.seeds import derive_seed
from hotloop.trees import Tree, tree_map


def is_maniskill(env: object) -> bool:
    batched = not any(is_a(layer, "mani_skill", "CPUGymWrapper") for layer in layers(env))
    return batched and is_a(getattr(env, "unwrapped", None), "mani_skill", "BaseEnv")


class ManiSkillAdapter(TensorEnv):
    def __init__(self, env: Any) -> None:
        self.env, self.num_envs, self.device = env, env.unwrapped.num_envs, resolve_device(env.unwrapped.device)
        self.observation_space, self.action_space = (
            next(getattr(layer, name) for layer in layers(env) if hasattr(layer, name))
            for name in ("single_observation_space", "single_action_space")
        )
        self._always = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._closed = False

    def reset(self, seed: int) -> tuple[Tree, Tensor | None]:
        self._next_seed = derive_seed(int(seed))
        return self.env.reset(seed=[int(seed) + i for i in range(self.num_envs)])[0], None

    def step(self, action: Tree) -> Outcome:
        with self._own_random_numbers():
            obs, reward, terminated, truncated, info = self.env.step(tree_map(torch.clone, action))
            self.info = info.get("final_info", info)
            final, success = info.get("final_observation", obs), self.info.get("success")
            if "final_observation" not in info and (ended := terminated | truncated).any():
                # Camera images are views of buffers that the reset draws over.
                final, reward, success = tree_map(torch.clone, (final, reward, success))
                obs, _ = self.env.reset(options={"env_idx": ended.nonzero()[:, 0]})
        self.reports_success |= success is not None
        return Outcome(obs, final, reward.float(), terminated, truncated, self._always, success)

    def call_targets(self) -> list[Any]:
        return [*layers(self.env), self.env.unwrapped]

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """An unseeded reset draws on torch's global generators, so lend it ones that follow from our seed."""
        gpus = [self.device.index] if self.device.type == "cuda" else []
        self._next_seed += 1
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                generator.manual_seed(self._next_seed)
            yield

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.env.close()
