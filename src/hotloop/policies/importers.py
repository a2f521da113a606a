"""Policies that other libraries trained."""

from collections.abc import Sequence

from hotloop.agents.sample_factory import read_sample_factory
from hotloop.io.descriptions import Task
from hotloop.io.paths import PathLike, user_path
from hotloop.policies.policy import Policy
from hotloop.system.devices import DeviceLike, resolve_device


def import_sample_factory(
    path: PathLike, *, button_groups: Sequence[int] | None = None, device: DeviceLike = "auto"
) -> Policy:
    """The Doom policy in an experiment's folder (its latest checkpoint), or in one `.pth` file inside it.

    Its actions are those of `Doom(scenario, button_groups=...)`. Give `button_groups` only for a scenario
    that Sample Factory does not ship: `(n,)` for one choice among n buttons, `(2, 1)` for two choices.
    """
    device = resolve_device(device)
    settings, spec, controller = read_sample_factory(user_path(path), button_groups)
    return Policy(controller.to(device).eval(), settings, Task(spec.observation_space, spec.action_space), device)
