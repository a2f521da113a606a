"""A flow map that predicts the clean action chunk, and the losses that it learns from.

With D that prediction, the jump from time r to t has the average velocity (D - x) / (1 - r). So one pass from noise
gives the action itself, and the network never has to reproduce its noise.

There are two such networks. The teacher learns the flow, and the other learns the jumps from it, as in FQL (Park et
al., 2025). One network for both would cost less, but its jumps then spoil the flow that they learn from. The two
have the same form, so an agent can also draw the second's weights towards the teacher's.

A network sees noise that is `NOISE` times the actions' range. That is the same flow with time reparametrised, so
that more of it is spent near the data. Callers use unit noise and the usual time, so any search works on this flow.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from hotloop.errors import SettingError
from hotloop.flow.actor import Time, transport
from hotloop.nets.mlp import CustomHead, HeadFactory
from hotloop.nets.modes import eval_mode
from hotloop.nets.precision import Network, reduced_precision
from hotloop.nets.sizes import require_room_for_layers

ActorFactory: TypeAlias = Callable[[int, int, int], nn.Module]  # from the features, the chunk's steps and their size

NOISE = 0.2
SMALLEST_RANGE = 0.01  # of an action's coordinate, so that one which the data never moves is not magnified without end
FROM_THE_START, TO_THE_END = 0.8, 0.9  # the shares of the jumps that begin at 0 and that end at 1: acting takes those
FARTHEST = 5.0  # half ranges from the centre of the first data, beyond which later data are learned badly
TEACHER_STEPS = 4
MIXING = 0.3  # how far the state of a jump may move towards another row's, or away from it
_TINY = 1e-6


class ResidualMLP(nn.Module):
    """Between two linear layers, a block of LayerNorm, linear, SiLU and linear for each entry of `hidden`.

    Each entry is its block's inner width, and the first is also the width between the blocks.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        width = hidden[0]
        require_room_for_layers([inputs, *(side for inner in hidden for side in (width, inner)), width, outputs])
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.norm = nn.LayerNorm(width)  # without it, training diverges at the default rate
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.SiLU(), nn.Linear(inner, width))
            for inner in hidden
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(self.norm(x))


class _OnJoinedInputs(nn.Module):
    """Makes a network of one input into one of the form that `actor=` gives."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, features: Tensor, noisy: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return self.net(torch.cat([features, noisy.flatten(1), r, t - r], 1)).view_as(noisy)


class Denoiser(Network):
    """A flow `u(obs, x, r, t)`, like `FlowMapActor`.

    Args:
        obs_dim: The size of an observation's features.
        chunk: The steps of an action chunk.
        size: The size of each step's action.
        hidden: The widths of the `ResidualMLP`.
        head: Makes a network of your own in the place of that.
        actor: Makes, for each of the two, a module that is called with the features [rows, obs_dim], the noisy chunk
            [rows, chunk, size] and both times [rows, 1], and that gives the clean chunk.
    """

    center: Tensor
    half_range: Tensor

    def __init__(
        self,
        obs_dim: int,
        chunk: int,
        size: int,
        hidden: Sequence[int],
        head: HeadFactory | None = None,
        actor: ActorFactory | None = None,
    ) -> None:
        super().__init__()
        self.obs_dim, self.action_dim, self.shape = obs_dim, chunk * size, (chunk, size)
        self.register_buffer("center", torch.zeros(size))
        self.register_buffer("half_range", torch.ones(size))
        inputs = obs_dim + self.action_dim + 2

        def network() -> nn.Module:
            if actor is not None:
                return _checked_actor(actor, obs_dim, chunk, size)
            if head is not None:
                return _OnJoinedInputs(CustomHead(head, inputs, self.action_dim, "actor_head"))
            return _OnJoinedInputs(ResidualMLP(inputs, hidden, self.action_dim))

        self.net, self.teacher = network(), network()

    def set_range(self, low: Tensor, high: Tensor) -> None:
        """The network works in units in which these actions [size] are -1 and 1."""
        self.center.copy_((low + high) / 2)
        self.half_range.copy_(((high - low) / 2).clamp(min=SMALLEST_RANGE))

    def beyond_range(self, low: Tensor, high: Tensor) -> list[int]:
        """The entries in which these actions lie too far outside the network's units. This reads the device."""
        reach = torch.maximum(high - self.center.cpu(), self.center.cpu() - low) / self.half_range.cpu()
        return (reach > FARTHEST).nonzero()[:, 0].tolist()

    def forward(self, obs: Tensor, x: Tensor, r: Time, t: Time) -> Tensor:
        """With two numbers that are equal, this is the velocity field. Times that are tensors ask for jumps."""
        net = self.teacher if not isinstance(r, Tensor) and not isinstance(t, Tensor) and r == t else self.net
        r, t = (time.reshape(-1, 1) if isinstance(time, Tensor) else x.new_full((1, 1), time) for time in (r, t))
        r, t = r.expand(x.shape[0], 1), t.expand(x.shape[0], 1)
        noise = self._noise()
        shrinking = noise / (1 - r + noise * r)
        clean = self.denoise(net, obs, shrinking * x, shrinking * r, noise * t / (1 - t + noise * t))
        return (clean - x) / (1 - r).clamp(min=_TINY)

    def sample(
        self, obs: Tensor, steps: int = 1, *, generator: torch.Generator | None = None, euler: bool = False
    ) -> Tensor:
        """An action chunk for each row, clipped to [-1, 1]."""
        noise = torch.randn(obs.shape[0], self.action_dim, device=obs.device, generator=generator)
        return transport(self, obs, noise, steps, euler=euler).clamp(-1, 1)

    def denoise(self, net: nn.Module, obs: Tensor, x: Tensor, r: Tensor, t: Tensor) -> Tensor:
        """D by one of the two networks, for a point and times at the networks' own scale of noise."""
        start = r[:, :, None]
        scale = self.half_range.mean().lerp(self.half_range, start)
        clean = self._predict(obs, (x.unflatten(1, self.shape) - start * self.center) / scale, r, t, net)
        return torch.addcmul(self.center, clean, self.half_range).flatten(1)

    def losses(self, obs: Tensor, action: Tensor, generator: torch.Generator, mixes: bool) -> tuple[Tensor, Tensor]:
        """Two scalars: the teacher's flow matching, and how far the jumps are from the teacher's Euler steps.

        A policy meets states between the data's, and it is there that the teacher must choose between two ways. With
        `mixes` the jumps are learned at such states, or else they would only learn the data's own by heart.
        """
        noise = self._noise() * torch.randn(action.shape, device=action.device, generator=generator)
        time, length, starts, ends = torch.rand(4, action.shape[0], 1, device=action.device, generator=generator)
        matching = self._distance(self.denoise(self.teacher, obs, noise.lerp(action, time), time, time), action)
        r = torch.where(starts < FROM_THE_START, 0, time)
        t = torch.where(ends < TO_THE_END, 1, r + (1 - r) * length)
        obs, x = obs.detach(), noise.lerp(action, r)  # only the data shape an encoder
        if mixes:
            obs = obs.lerp(obs.roll(1, 0), torch.empty_like(time).uniform_(-MIXING, MIXING, generator=generator))
        with torch.no_grad(), eval_mode(self):
            target = self._by_euler_steps(obs, x, r, t)
        return matching, self._distance(self.denoise(self.net, obs, x, r, t), target)

    def _by_euler_steps(self, obs: Tensor, x: Tensor, r: Tensor, t: Tensor) -> Tensor:
        """The prediction for which one jump from r to t lands where the teacher's flow does."""
        point, step, total = x, (t - r) / TEACHER_STEPS, torch.zeros_like(x)
        for number in range(TEACHER_STEPS):
            time = r + number * step
            velocity = (self.denoise(self.teacher, obs, point, time, time) - point) / (1 - time).clamp(min=_TINY)
            point, total = point + step * velocity, total + velocity
        return x + (1 - r) * total / TEACHER_STEPS

    def _distance(self, chunk: Tensor, target: Tensor) -> Tensor:
        """The mean over rows. Unlike its square, it lets no stray demonstration outweigh those that need precision."""
        error = (chunk - target).unflatten(1, self.shape) / self.half_range
        return (error.square().mean((1, 2)) + 1e-5).sqrt().mean()

    def _noise(self) -> Tensor:
        return NOISE * self.half_range.mean()

    @reduced_precision
    def _predict(self, obs: Tensor, noisy: Tensor, r: Tensor, t: Tensor, net: nn.Module) -> Tensor:
        return net(obs, noisy, r, t)


def _checked_actor(factory: ActorFactory, obs_dim: int, chunk: int, size: int) -> nn.Module:
    module = None if isinstance(factory, nn.Module) else factory(obs_dim, chunk, size)
    if not isinstance(module, nn.Module):
        raise SettingError("actor must be a function from (features, chunk, action_size) to a torch.nn.Module.")
    times = torch.zeros(2, 1)
    with torch.no_grad():
        output = module.cpu().eval()(torch.zeros(2, obs_dim), torch.zeros(2, chunk, size), times, times)
    if (found := getattr(output, "shape", "no tensor")) != (2, chunk, size):
        raise SettingError(
            f"actor's module is called with (features, noisy_chunk, r, t), and must give the clean chunk, "
            f"[rows, {chunk}, {size}]. For 2 rows it gave {found}."
        )
    return module
