"""What an environment's id stands for."""

import importlib
import re
from contextlib import suppress

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from hotloop.errors import EnvError

_OGBENCH = re.compile(r"(visual-)?((point|ant|humanoid)maze|antsoccer|cube|scene|puzzle|powderworld|online)-")
_OLDER_ATARI = re.compile(r"(?P<game>[A-Z]\w+?)(NoFrameskip)?-v[04]")


class FormerId(str):
    """The id in a file of format 1, which keeps the meaning that it had then."""


def registered(name: str) -> str:
    """Import what registers the id, if that is needed. Gives it without its `module:`."""
    module, _, name = name.rpartition(":")
    if module:
        importlib.import_module(module)
    for pattern, package in ((_OGBENCH, "ogbench"), (_OLDER_ATARI, "ale_py")):
        if name not in gym.registry and pattern.match(name):
            with suppress(ImportError):  # the id is then reported as unknown
                importlib.import_module(package)
    return name


def is_atari(name: str) -> bool:
    """Of an id that is `registered`."""
    entry_point = str(gym.registry[name].entry_point) if name in gym.registry else ""
    is_older = entry_point.startswith("ale_py") and _newer_atari(name) in gym.registry
    return name.startswith("ALE/") or is_older or ("NoFrameskip-v" in name and not entry_point)


def make_atari(name: str, count: int) -> VectorEnv:
    """ALE's own preprocessing, with game scores as rewards, and single frames so that each is stored once."""
    try:
        importlib.import_module("ale_py")
    except ImportError:
        raise EnvError('Atari needs the atari extra. In the hotloop folder, run: pip install ".[atari]"') from None
    own = {"stack_num": 1, "reward_clipping": False, "autoreset_mode": AutoresetMode.SAME_STEP}
    if not name.startswith("ALE/"):
        own["repeat_action_probability"] = gym.spec(name).kwargs["repeat_action_probability"]
    return gym.make_vec(_newer_atari(name), count, **own)  # type: ignore[arg-type]


def _newer_atari(name: str) -> str:
    return f"ALE/{older['game']}-v5" if (older := _OLDER_ATARI.fullmatch(name)) else name * name.startswith("ALE/")
