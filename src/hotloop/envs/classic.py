"""Gymnasium's classic control tasks, with the same spaces, equations and time limits, in float32 on the device.

Each operation is a kernel launch, so constants are folded and `addcmul(a, b, c, value=k)`, a + k b c, is common.
A spin is an angular velocity.
"""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, addcmul

from hotloop.envs.task import DeviceTask


def _symmetric(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % math.tau - math.pi


class CartPole(DeviceTask):
    """Gymnasium's `CartPole-v1` as a batch on the device: push a cart left or right to keep its pole upright.

    The observation is the cart's position and velocity, and the pole's angle and angular velocity. Each step earns 1,
    and an episode is truncated after 500.

    Args:
        num_envs: How many copies are stepped at once.
        device: Where the task runs. `"auto"` takes a GPU if there is one, and otherwise the CPU.
    """

    TRACK, LEAN = 2.4, math.radians(12)  # the episode ends beyond either
    observation_space, action_space = _symmetric(2 * TRACK, np.inf, 2 * LEAN, np.inf), Discrete(2)
    start_noise, time_limit = 4, 500

    def start(self, noise: Tensor) -> Tensor:
        return 0.1 * noise - 0.05

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gravity, force, mass, pole_mass, half_length, dt = 9.8, 10.0, 1.1, 0.1, 0.5, 0.02
        lever = pole_mass * half_length / mass
        _, speed, angle, spin = state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        push = addcmul((action - 0.5) * (2 * force / mass), spin * spin, sin, value=lever)
        inertia = torch.rsub(cos * cos, 4 / 3 * half_length, alpha=lever)
        spin_rate = addcmul(gravity * sin, cos, push, value=-1) / inertia
        speed_rate = addcmul(push, spin_rate, cos, value=-lever)
        state = state.add(torch.stack([speed, speed_rate, spin, spin_rate], 1), alpha=dt)
        size = state.abs()
        return state, torch.ones_like(push), (size[:, 0] > self.TRACK) | (size[:, 2] > self.LEAN)


class Pendulum(DeviceTask):
    """Gymnasium's `Pendulum-v1` as a batch on the device: swing a pendulum up with a torque from -2 to 2.

    The observation is the cosine and the sine of the angle from upright, and the angular velocity. An episode never
    terminates, and is truncated after 200 steps.

    Args:
        num_envs: How many copies are stepped at once.
        device: Where the task runs. `"auto"` takes a GPU if there is one, and otherwise the CPU.
    """

    observation_space, action_space = _symmetric(1, 1, 8), _symmetric(2)
    start_noise, time_limit = 2, 200

    def start(self, noise: Tensor) -> Tensor:
        angle, spin = (2 * noise - 1).unbind(1)
        return torch.stack([math.pi * angle, spin], 1)

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gravity, dt = 10.0, 0.05
        angle, spin, torque = _wrapped(state[:, 0]), state[:, 1], action[:, 0].clamp(-2, 2)
        cost = (angle * angle).addcmul(spin, spin, value=0.1).addcmul(torque, torque, value=0.001)
        spin = spin.add(angle.sin(), alpha=1.5 * gravity * dt).add(torque, alpha=3 * dt).clamp(-8, 8)
        return torch.stack([angle.add(spin, alpha=dt), spin], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(DeviceTask):
    """Gymnasium's `Acrobot-v1` as a batch on the device: swing a chain of two links up by a torque at its elbow.

    The observation is the cosine and the sine of each joint's angle, and then the two angular velocities. Each step
    before the goal earns -1, and an episode is truncated after 500.

    Args:
        num_envs: How many copies are stepped at once.
        device: Where the task runs. `"auto"` takes a GPU if there is one, and otherwise the CPU.
    """

    TOP_SPINS = 4 * math.pi, 9 * math.pi
    observation_space, action_space = _symmetric(1, 1, 1, 1, *TOP_SPINS), Discrete(3)
    start_noise, time_limit = 4, 500

    def start(self, noise: Tensor) -> Tensor:
        return 0.2 * noise - 0.1

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        torque, dt = action - 1.0, 0.2
        k1 = self._rates(state, torque)  # one step of fourth-order Runge-Kutta
        k2 = self._rates(state.add(k1, alpha=dt / 2), torque)
        k3 = self._rates(state.add(k2, alpha=dt / 2), torque)
        k4 = self._rates(state.add(k3, alpha=dt), torque)
        state = state.add(k1 + k4, alpha=dt / 6).add(k2 + k3, alpha=dt / 3)
        shoulder, elbow = _wrapped(state[:, :2]).unbind(1)
        spins = [spin.clamp(-top, top) for spin, top in zip(state[:, 2:].unbind(1), self.TOP_SPINS, strict=True)]
        swung_up = shoulder.cos() + (shoulder + elbow).cos() < -1
        return torch.stack([shoulder, elbow, *spins], 1), swung_up.float() - 1, swung_up

    @staticmethod
    def _rates(state: Tensor, torque: Tensor) -> Tensor:
        """Sutton and Barto's equations, for links of unit mass, length and inertia, each balanced at its middle."""
        gravity = 9.8
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(1)
        sin, cos, outer = elbow.sin(), elbow.cos(), (shoulder + elbow).sin()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        whirl = elbow_spin * shoulder_spin.add(elbow_spin, alpha=0.5)
        on_shoulder = (sin * whirl).sub(outer.add(shoulder.sin(), alpha=3), alpha=gravity / 2)
        on_elbow = addcmul(torque.sub(outer, alpha=gravity / 2), sin, shoulder_spin * shoulder_spin, value=-0.5)
        share = coupling / inertia
        elbow_rate = addcmul(on_elbow, share, on_shoulder, value=-1) / (1.25 - share * coupling)
        shoulder_rate = addcmul(on_shoulder, coupling, elbow_rate, value=-1) / inertia
        return torch.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate], 1)

    def observe(self, state: Tensor) -> Tensor:
        angles, spins = state[:, :2], state[:, 2:]
        return torch.cat([torch.stack([angles.cos(), angles.sin()], 2).flatten(1), spins], 1)


class MountainCar(DeviceTask):
    """Gymnasium's `MountainCar-v0` as a batch on the device: rock a weak car to and fro until it climbs the hill.

    The observation is the car's position and velocity. Each step earns -1, and an episode is truncated after 200.

    Args:
        num_envs: How many copies are stepped at once.
        device: Where the task runs. `"auto"` takes a GPU if there is one, and otherwise the CPU.
    """

    LEFT, RIGHT, GOAL, TOP_SPEED = -1.2, 0.6, 0.5, 0.07
    observation_space = Box(np.array([LEFT, -TOP_SPEED], np.float32), np.array([RIGHT, TOP_SPEED], np.float32))
    action_space = Discrete(3)
    start_noise, time_limit = 1, 200

    def start(self, noise: Tensor) -> Tensor:
        return torch.cat([0.2 * noise - 0.6, torch.zeros_like(noise)], 1)

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        force, gravity = 0.001, 0.0025
        position, speed = state.unbind(1)
        speed = speed.add(action - 1.0, alpha=force).sub((3 * position).cos(), alpha=gravity)
        speed = speed.clamp(-self.TOP_SPEED, self.TOP_SPEED)
        position = (position + speed).clamp(self.LEFT, self.RIGHT)
        speed = torch.where(position <= self.LEFT, speed.relu(), speed)  # the wall stops it
        arrived = (position >= self.GOAL) & (speed >= 0)
        return torch.stack([position, speed], 1), torch.full_like(speed, -1), arrived


TASKS: dict[str, type[DeviceTask]] = {
    "hotloop/CartPole-v1": CartPole,
    "hotloop/Pendulum-v1": Pendulum,
    "hotloop/Acrobot-v1": Acrobot,
    "hotloop/MountainCar-v0": MountainCar,
}
