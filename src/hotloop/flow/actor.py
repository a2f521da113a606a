"""The flow map. Time runs from 0, which is noise, to 1, which is an action in [-1, 1].

A flow is any function `u(obs, x, r, t)`: the average velocity of the jump that takes `x` from time r to t.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotloop.errors import FieldError, SettingError
from hotloop.graphs.private import aten
from hotloop.kernels.shortcuts import gelu
from hotloop.nets.mlp import MLP, CustomHead, HeadFactory
from hotloop.nets.precision import Network, reduced_precision
from hotloop.settings import require_count, require_widths

Time: TypeAlias = Tensor | float  # one for all rows, or [rows, 1]
Flow: TypeAlias = Callable[[Any, Tensor, Any, Any], Tensor]


class FlowMapActor(Network):
    """A flow map as an MLP (Boffi et al., 2025).

    Time runs from 0, which is noise, to 1, which is an action. The network gives the average velocity of the jump
    between two times, so one pass from 0 to 1 turns noise into an action.

    Args:
        obs_dim: The size of an observation, or of its features.
        action_dim: The size of an action, or of a whole chunk of actions.
        hidden: The MLP's layer widths.
        time_features: How many sines and cosines stand for each time. It must be even, and 0 gives the raw times.
        head: A function from the numbers of inputs and outputs to a module, which replaces the MLP.
    """

    frequencies: Tensor

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        *,
        hidden: Sequence[int] = (512, 512, 512, 512),
        time_features: int = 64,
        head: HeadFactory | None = None,
    ) -> None:
        super().__init__()
        require_count(0, obs_dim=obs_dim, time_features=time_features)
        require_count(1, action_dim=action_dim)
        require_widths(hidden=hidden)
        if time_features % 2:
            raise SettingError(f"time_features must be even, for cosines and sines, not {time_features}.")
        self.obs_dim, self.action_dim, self.time_features = obs_dim, action_dim, time_features
        self.register_buffer("frequencies", 10_000 ** -torch.linspace(0, 1, time_features // 2), persistent=False)
        inputs = obs_dim + action_dim + 2 * (time_features or 1)
        self.net: nn.Module
        if head is not None:
            self.net = CustomHead(head, inputs, action_dim, "actor_head")
        else:
            self.net = MLP(inputs, hidden, action_dim, activation=gelu)
            for parameter in self.net.parameters():
                (nn.init.xavier_uniform_ if parameter.dim() == 2 else nn.init.zeros_)(parameter)

    def forward(self, obs: Tensor, x: Tensor, r: Time, t: Time) -> Tensor:
        """Give the average velocity `u` of a jump, which takes `x` to `x + (t - r) * u`.

        Args:
            obs: The observations, `[rows, obs_dim]`.
            x: The points at time `r`, `[rows, action_dim]`.
            r: The time at which the jump starts: a number, or `[rows, 1]`.
            t: The time at which the jump ends. Where it equals `r`, the result is the instantaneous velocity.

        Returns:
            The velocities, `[rows, action_dim]`.
        """
        return self.net(self._inputs(obs, x, r, t))

    def sample(
        self, obs: Tensor, steps: int = 1, *, generator: torch.Generator | None = None, euler: bool = False
    ) -> Tensor:
        """Draw an action for each observation.

        Args:
            obs: The observations, `[rows, obs_dim]`.
            steps: How many equal jumps lead from the noise to the action.
            generator: The source of the random numbers. None uses torch's global generator.
            euler: Take Euler steps of the instantaneous velocity instead of jumps. This suits an actor that has learned
                only by flow matching.

        Returns:
            The actions `[rows, action_dim]`, clipped to the range from -1 to 1.
        """
        noise = torch.randn(obs.shape[0], self.action_dim, dtype=obs.dtype, device=obs.device, generator=generator)
        return transport(self, obs, noise, steps, euler=euler).clamp(-1, 1)

    @reduced_precision
    def derivative(self, obs: Tensor, x: Tensor, r: Tensor, t: Tensor, dx: Tensor | None) -> tuple[Tensor, Tensor]:
        """See the function `derivative`. Carrying the tangent by hand is quicker than `torch.func.jvp`."""
        time_slope = self._embedding_slope(t if dx is None else r)
        still = torch.zeros_like(time_slope)
        moving = (torch.zeros_like(x), still, time_slope) if dx is None else (dx, time_slope, still)
        value, tangent = self._inputs(obs, x, r, t), torch.cat([torch.zeros_like(obs), *moving], 1)
        parameters = list(self.net.parameters())
        for layer, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            if layer:
                value, tangent = gelu(value), aten.gelu_backward(tangent, value, approximate="tanh")
            value, tangent = functional.linear(value, weight, bias), functional.linear(tangent, weight)
        return value, tangent

    def _inputs(self, obs: Tensor, x: Tensor, r: Time, t: Time) -> Tensor:
        if obs.shape != (x.shape[0], self.obs_dim) or x.shape[1:] != (self.action_dim,):
            raise FieldError(
                f"The actor takes obs [rows, {self.obs_dim}] and x [rows, {self.action_dim}], not "
                f"{tuple(obs.shape)} and {tuple(x.shape)}. Flatten them, or build it with those sizes."
            )
        times = (time.reshape(-1, 1) if isinstance(time, Tensor) else x.new_full((1, 1), time) for time in (r, t))
        return torch.cat([obs, x, *(self._embedding(time).expand(x.shape[0], -1) for time in times)], 1)

    def _embedding(self, time: Tensor) -> Tensor:
        if not self.time_features:
            return time
        angles = time * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1)

    def _embedding_slope(self, time: Tensor) -> Tensor:
        if not self.time_features:
            return torch.ones_like(time)
        angles = time * self.frequencies
        return torch.cat([-self.frequencies * angles.sin(), self.frequencies * angles.cos()], 1)


def transport(flow: Flow, obs: Any, noise: Tensor, steps: int = 1, *, euler: bool = False) -> Tensor:
    """From time 0 to 1 in equal jumps, or in Euler steps along the diagonal. Nothing is clipped."""
    require_count(1, steps=steps)
    for step in range(steps):
        noise = noise.add(flow(obs, noise, step / steps, (step + (not euler)) / steps), alpha=1 / steps)
    return noise


def derivative(flow: Flow, obs: Any, x: Tensor, r: Tensor, t: Tensor, dx: Tensor | None) -> tuple[Tensor, Tensor]:
    """The flow and its forward-mode derivative: as the start moves with velocity `dx`, or without it, as t moves."""
    if type(flow) is FlowMapActor and type(flow.net) is MLP:
        return flow.derivative(obs, x, r, t, dx)
    one, zero = torch.ones_like(r), torch.zeros_like(r)
    tangents = (torch.zeros_like(x), zero, one) if dx is None else (dx, one, zero)
    return torch.func.jvp(lambda *point: flow(obs, *point), (x, r, t), tangents)[:2]
