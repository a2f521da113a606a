"""What an environment's id stands for."""

import importlib
import re
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from hotloop.errors import EnvError
from hotloop.system.own_code import about_missing_member, import_own, is_code_name

_OGBENCH = re.compile(r"(visual-)?((point|ant|humanoid)maze|antsoccer|cube|scene|puzzle|powderworld|online)-")
_OLDER_ATARI = re.compile(r"(?P<game>[A-Z]\w+?)(NoFrameskip)?-v[04]")
ATARI_NAMESPACES = {"cleanrl": "atari-cleanrl", "dopamine": "atari-dopamine", "atari-100k": "atari-100k"}
MISSING_ATARI = 'Atari needs the atari extra. In the hotloop folder, run: pip install ".[atari]"'


class FormerId(str):
    """The id in a file of format 1, which keeps the meaning that it had then."""


def imported(env: Any) -> Any:
    """The class or factory that `module:name` stands for. Any other environment, and any id, is given back."""
    if not is_code_name(env):
        return env
    module, _, name = env.partition(":")
    found = getattr(import_own(module, EnvError), name, None)
    return found if callable(found) and not _is_an_id_too(name, module) else env


def _is_an_id_too(name: str, module: str) -> bool:
    """Gymnasium takes `module:Reach` for the latest version of Reach. That counts if it is the module's own Reach."""
    makers = (spec.entry_point for spec in gym.registry.values() if (spec.namespace, spec.name) == (None, name))
    homes = (maker if isinstance(maker, str) else getattr(maker, "__module__", "") for maker in makers)
    return any(re.split("[.:]", home)[0] == module.partition(".")[0] for home in homes)


def cannot_make(name: str, error: Exception) -> EnvError:
    """For an id that Gymnasium has refused."""
    module, _, plain = name.rpartition(":")
    if module and isinstance(error, gym.error.UnregisteredEnv):
        missing = about_missing_member(
            import_own(module, EnvError), plain, "registered id, class or function", gym.registry
        )
        return EnvError(f"Cannot make the environment {name!r}. {missing}")
    return EnvError(
        f"Cannot make the environment {name!r}: {error} (gymnasium.pprint_registry() lists the known ids. For one of "
        "your own, 'module:Id' imports the module that registers it, and 'module:name' is a class or a factory. "
        "An Atari game has an id such as 'ALE/Pong-v5'.)"
    )


def registered(name: str) -> str:
    """Import what registers the id, if that is needed. Gives it without its `module:`."""
    module, _, name = name.rpartition(":")
    if module:
        import_own(module, EnvError)
    for pattern, package in ((_OGBENCH, "ogbench"), (_OLDER_ATARI, "ale_py")):
        if name not in gym.registry and pattern.match(name):
            with suppress(ImportError):  # the id is then reported as unknown
                importlib.import_module(package)
    if name.startswith("MinAtar/") and not any(known.startswith("MinAtar/") for known in gym.registry):
        with suppress(ImportError):
            importlib.import_module("minatar.gym").register_envs()
    return name


def is_atari(name: str) -> bool:
    """Of an id that is `registered`."""
    if name.startswith(("ALE/", *(f"{namespace}/" for namespace in ATARI_NAMESPACES.values()))):
        return True
    if f"ALE/{name}-v5" in gym.registry:  # a bare name, unless someone else has registered it too
        return all("ale_py" in str(spec.entry_point) for spec in gym.registry.values() if spec.name == name)
    entry_point = str(gym.registry[name].entry_point) if name in gym.registry else ""
    is_older = entry_point.startswith("ale_py") and bool(_OLDER_ATARI.fullmatch(name))
    return is_older or ("NoFrameskip-v" in name and not entry_point)


def arguments_in_id(env: Any) -> set[str]:
    """The arguments whose values an id stands for. Anything but an id has none."""
    if not isinstance(env, str) or env.lower().endswith(".cfg") or not isinstance(imported(env), str):
        return set()
    name = registered(env)
    return {"protocol"} if is_atari(name) else set(gym.registry[name].kwargs if name in gym.registry else ())


def parsed_atari(name: str) -> tuple[str, str] | None:
    """An id's game and protocol. Each of ALE's own ids has the protocol whose source uses it."""
    namespace, _, game = name.rpartition("/")
    for protocol, own_namespace in ATARI_NAMESPACES.items():
        if namespace == own_namespace:
            return game.removesuffix("-v5"), protocol
    if older := _OLDER_ATARI.fullmatch(name):
        return older["game"], "cleanrl" if name.endswith("-v4") else "dopamine"
    return (game.removesuffix("-v5"), "dopamine") if namespace == "ALE" else None


def make_former_atari(name: str, count: int) -> VectorEnv:
    """What an id meant in format 1: ALE's own preprocessing, with game scores as rewards, and single frames."""
    try:
        importlib.import_module("ale_py")
    except ImportError:
        raise EnvError(MISSING_ATARI) from None
    own = {"stack_num": 1, "reward_clipping": False, "autoreset_mode": AutoresetMode.SAME_STEP}
    return gym.make_vec(name, count, **own)  # type: ignore[arg-type]
