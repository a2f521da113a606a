"""A flow and a reward, bound to a batch of states, for any number of particles of each."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from hotloop.errors import PlanningError, warn
from hotloop.flow.actor import Flow, transport
from hotloop.graphs.guard import inside_graph
from hotloop.trees import Tree, tree_leaves, tree_map

Reward: TypeAlias = Callable[[Any, Tensor], Tensor]  # from observations and actions [rows, size] to [rows]

COLLAPSED = 1.1  # an effective sample size


@dataclass(frozen=True)
class Particles:
    """Points are [states, particles, size]."""

    flow: Flow
    reward: Reward
    obs: Tree
    reward_obs: Tree
    size: int
    generator: torch.Generator | None
    clip: bool
    temperature: float | Tensor = 1.0  # or one for each state, [states, 1]

    def noise(self, count: int) -> Tensor:
        leaf = tree_leaves(self.obs)[0]
        dtype = torch.float64 if leaf.dtype == torch.float64 else torch.float32
        shape = (leaf.shape[0], count, self.size)
        return torch.randn(shape, dtype=dtype, device=leaf.device, generator=self.generator)

    def uniforms(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, dtype=like.dtype, device=like.device, generator=self.generator)

    def velocity(self, x: Tensor, r: float, t: float) -> Tensor:
        return self.flow(_repeated(self.obs, x.shape[1]), x.flatten(0, 1), r, t).view(x.shape)

    def finish(self, x: Tensor, t: float, denoise: bool = False) -> Tensor:
        """The jump from time t to 1, or with `denoise`, the mean of the actions that `x` may have come from."""
        return x.add(self.velocity(x, t, t if denoise else 1.0), alpha=1 - t)

    def score(self, x: Tensor, t: float) -> Tensor:
        """The gradient of the log-density at time t."""
        return (t * self.velocity(x, t, t) - x) / (1 - t)

    def sample(self, count: int, steps: int = 1) -> Tensor:
        """The flow's own actions."""
        return self.clipped(transport(lambda _, *point: self.velocity(*point), None, self.noise(count), steps))

    def clipped(self, x: Tensor) -> Tensor:
        return x.clamp(-1, 1) if self.clip else x

    def rewards(self, actions: Tensor) -> Tensor:
        """Of actions that are already clipped. A NaN ranks last."""
        rows = actions.flatten(0, 1)
        found = self.reward(_repeated(self.reward_obs, actions.shape[1]), rows)
        if not isinstance(found, Tensor) or found.shape not in (rows.shape[:1], (rows.shape[0], 1)):
            got = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise PlanningError(f"The reward must give a tensor of {len(rows)} values, one for each row, not {got}.")
        return found.to(actions.dtype).reshape(actions.shape[:2]).nan_to_num(-math.inf, math.inf, -math.inf)

    def logits(self, x: Tensor) -> Tensor:
        """The log of the factor that tilts the policy at the end points `x`."""
        return self.rewards(self.clipped(x)) / self.temperature

    def at_temperature(self, temperature: float | None, probes: int) -> Self:
        """Without a temperature, each state takes the deviation of the rewards of `probes` of its actions."""
        with torch.inference_mode(False), torch.no_grad():  # a backward pass will need it
            return replace(self, temperature=temperature or spread(self.rewards(self.sample(probes))))


def spread(rewards: Tensor) -> Tensor:
    """The deviation of each row's finite values, [rows, 1]. Where they are all the same it is 1."""
    finite = torch.where(rewards.isfinite(), rewards, math.nan)
    deviation = (finite - finite.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    rounding = finite.abs().nanmean(1, keepdim=True) * torch.finfo(rewards.dtype).eps
    return torch.where(deviation > rounding, deviation, 1)


def pick(x: Tensor, indices: Tensor) -> Tensor:
    """The particles [states, count] of each state."""
    # take_along_dim would fix an export's batch size.
    return x.gather(1, indices[:, :, None].expand(-1, -1, x.shape[2]))


@contextmanager
def differentiating(x: Tensor) -> Iterator[Tensor]:
    """A copy of `x` that records gradients, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield x.detach().clone().requires_grad_()


def gradient(values: Tensor, x: Tensor, keep_graph: bool = False) -> Tensor:
    """Of each particle's value. No weight receives a gradient."""
    if values.requires_grad:
        (found,) = torch.autograd.grad(values.sum(), x, retain_graph=keep_graph, allow_unused=True)
        if found is not None:
            return found
    raise PlanningError(
        "The reward has no gradient with respect to the action. Write it in differentiable torch operations, "
        "or use a search that needs none: BestOfN, Softmax or SMC."
    )


def warn_of_collapse(effective_size: Tensor, particles: int, remedy: str) -> None:
    if particles > 2 and not inside_graph() and effective_size.mean() < COLLAPSED:
        warn(f"The particles' weights have collapsed onto one sample, so the result is biased. {remedy}")


def _repeated(obs: Tree, count: int) -> Tree:
    return tree_map(lambda x: x.repeat_interleave(count, 0), obs)
