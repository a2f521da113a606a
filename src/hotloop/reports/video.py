"""Filming a policy."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from hotloop.envs import Outcome, TensorEnv, make_env
from hotloop.envs.make import is_game
from hotloop.errors import CheckpointError, EnvError, SettingError
from hotloop.policies.evaluation import evaluate
from hotloop.policies.policy import Policy
from hotloop.system.extras import import_extra
from hotloop.trees import Tree

GAME_RATE = 15  # frames a second, for games that skip frames


def record_video(policy: Policy, env_id: str, path: Path, episodes: int = 1, seed: int = 0) -> int:
    """Write one frame for each step, and give their number.

    Doom and Atari are shown as the policy sees them. A task on the device is played in Gymnasium's own version.
    """
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"Cannot tell how to write {path}. End its name with .mp4 or .gif.")
    imageio = import_extra("imageio.v2", "viz", "Writing a video")
    env, draw, rate = _camera(policy.task.recipe(env_id), policy)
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
                return int(evaluate(policy, env, episodes, seed=seed).lengths.sum())
        except OSError as error:
            raise CheckpointError(f"Cannot write {path}: {error.strerror or error}. Choose another file.") from None


def _camera(env_id: str, policy: Policy) -> tuple[TensorEnv, Callable[[Tree], np.ndarray], float]:
    if is_game(env_id):
        return make_env(env_id, device=policy.device), _as_seen, GAME_RATE
    try:
        single: Any = gym.make(env_id.removeprefix("hotloop/"), render_mode="rgb_array")
        single.reset(seed=0)
        if not isinstance(single.render(), np.ndarray):
            raise TypeError("render() gives no picture")
    except (gym.error.Error, ImportError, TypeError, NotImplementedError) as error:
        raise EnvError(
            f"Cannot film {env_id!r}: {error}. It needs render_mode='rgb_array', and the viz extra."
        ) from error
    return make_env(single, device=policy.device), lambda _: single.render(), single.metadata.get("render_fps", 30)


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
