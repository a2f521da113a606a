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
    """Read a Doom policy that Sample Factory 2 has trained. Its actions are those of `hl.envs.Doom`.

    Args:
        path: An experiment's folder, whose latest checkpoint is read. Or one `.pth` file, with the experiment's
            `config.json` beside it or one folder up.
        button_groups: How many buttons each choice of the action covers: `(3,)` is one choice among three buttons, and
            `(2, 1)` is two choices. None looks that up, for a scenario that Sample Factory ships.
        device: Such as `"cpu"` or `"cuda:1"`. `"auto"` takes a CUDA GPU if there is one, and otherwise the CPU.
    """
    device = resolve_device(device)
    settings, spec, controller = read_sample_factory(user_path(path), button_groups)
    return Policy(controller.to(device).eval(), settings, Task(spec.observation_space, spec.action_space), device)
