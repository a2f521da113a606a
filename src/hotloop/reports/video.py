"""Filming a policy."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from hotloop.envs import Outcome, TensorEnv, make_env
from hotloop.envs.classic import TASKS
from hotloop.envs.make import is_game
from hotloop.envs.variants import Variant
from hotloop.errors import CheckpointError, EnvError, SettingError
from hotloop.policies.evaluation import evaluate
from hotloop.policies.policy import Policy
from hotloop.system.extras import import_extra
from hotloop.trees import Tree

GAME_RATE = 15  # frames a second, for games that skip frames


def record_video(policy: Policy, variant: Variant, path: Path, episodes: int = 1, seed: int = 0) -> int:
    """Write one frame for each step, and give their number.

    Doom and Atari are shown as the policy sees them. A task on the device is played in Gymnasium's own version.
    """
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"Cannot tell how to write {path}. End its name with .mp4 or .gif.")
    imageio = import_extra("imageio.v2", "viz", "Writing a video")
    env, draw, rate = _camera(variant, policy)
    if path.suffix.lower() == ".gif":
        encoding: dict[str, Any] = {"duration": 1000 / rate, "loop": 0}
    else:
        import_extra("imageio_ffmpeg", "viz", "Writing a video")
        encoding = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    with closing(env):
        policy.task.require_same_spaces(env.observation_space, env.action_space)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()  # the encoder would fail later, and less clearly
            with imageio.get_writer(path.absolute(), **encoding) as writer:
                _film(env, lambda obs: writer.append_data(draw(obs)))
                return int(evaluate(policy, env, episodes, seed=seed, env_kwargs={}, wrappers=()).lengths.sum())
        except OSError as error:
            raise CheckpointError(f"Cannot write {path}: {error.strerror or error}. Choose another file.") from None


def _camera(variant: Variant, policy: Policy) -> tuple[TensorEnv, Callable[[Tree], np.ndarray], float]:
    if isinstance(source := variant.source, str) and is_game(source):
        return make_env(variant, device=policy.device), _as_seen, GAME_RATE
    if isinstance(source, str) and source in TASKS:
        variant = replace(variant, env=source.removeprefix("hotloop/"))
    if variant.is_batched:
        raise EnvError(f"Cannot film {variant.name}, which draws nothing. Give --env a Gymnasium version of it.")
    remedy = "It needs render_mode='rgb_array', and the viz extra."
    with ExitStack() as on_failure:
        try:
            # A factory without that argument may have set the mode itself.
            single = variant.single(**{"render_mode": "rgb_array"} if _takes_render_mode(source) else {})
            on_failure.callback(single.close)
            single.reset(seed=0)
            if not isinstance(single.render(), np.ndarray):
                raise TypeError("render() gives no picture")
        except (EnvError, gym.error.Error, ImportError, TypeError, NotImplementedError) as error:
            raise EnvError(
                f"Cannot film {variant.name!r}. {remedy} The cause: {str(error) or 'it has no render().'}"
            ) from error
        env = make_env(single, device=policy.device)
        on_failure.pop_all()
    return env, lambda _: single.render(), single.metadata.get("render_fps", 30)


def _takes_render_mode(source: Any) -> bool:
    if isinstance(source, str):
        return True
    return any(
        x.name == "render_mode" or x.kind is x.VAR_KEYWORD for x in inspect.signature(source).parameters.values()
    )


def _as_seen(obs: Tensor) -> np.ndarray:
    return obs[0].movedim(0, -1).expand(-1, -1, 3).cpu().numpy().repeat(4, 0).repeat(4, 1)


def _film(env: TensorEnv, shoot: Callable[[Tree], None]) -> None:
    """Have `env` call `shoot` with each observation that is acted on. A wrapper would hide where its games end."""
    reset, step, latest = env.reset, env.step, dict[str, Tree]()

    def filmed_reset(seed: int) -> tuple[Tree, Tensor | None]:
        latest["obs"], legal = reset(seed)
        return latest["obs"], legal

    def filmed_step(action: Tree) -> Outcome:
        shoot(latest["obs"])
        outcome = step(action)
        latest["obs"] = outcome.obs
        return outcome

    vars(env).update(reset=filmed_reset, step=filmed_step)
