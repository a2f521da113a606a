"""ViZDoom, with one process for each engine."""

import difflib
import importlib
import itertools
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from hotloop.envs.host import HostEnv
from hotloop.envs.ids import FormerId, registered
from hotloop.errors import EnvError, SettingError
from hotloop.settings import DefaultCount, is_given, require_count
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.trees import Tree

REPLY_SECONDS = 30  # an engine that is silent for this long counts as dead
MAX_ENGINES, MAX_COMBINATIONS = 4096, 2**16
EXIT_SECONDS = 2  # how long engines get to close themselves before they are killed


def is_doom(name: str) -> bool:
    """An id whose environment is a class of the user's own is left to that class."""
    is_vizdooms = name not in gym.registry or "vizdoom.gymnasium_wrapper" in str(gym.registry[name].entry_point)
    return (name.lower().startswith("vizdoom") and is_vizdooms) or name.lower().endswith(".cfg")


class Doom(HostEnv):
    """A batch of ViZDoom games, each in a process of its own, seen as uint8 frames of shape `[3, 72, 128]`.

    The actions are those of ViZDoom's Gymnasium wrapper, and an id's settings for that wrapper apply, such as
    `max_buttons_pressed`. With one button at a time, action 0 is idle, 1 is the scenario's last button, 2 the one
    before it, and so on. The engine shows nothing once an episode has ended, so the final observation is the last real
    frame. This needs the `doom` extra.

    Args:
        scenario: A Gymnasium id such as `"VizdoomBasic-v1"`, or the path of a `.cfg` file.
        num_envs: How many games to play.
        frame_skip: How many of the game's tics each action lasts. If it is left out, an id's own value is used where it
            has one.
        button_groups: Two or more sizes that divide the buttons into consecutive groups, as in Sample Factory. An
            action is then a tuple with one choice for each group, where 0 is idle and k is the group's k-th button.
            None, or a single group, keeps ViZDoom's actions.
        device: Where the results are put; the engines always run on the CPU. `"auto"` takes a GPU if there is one, and
            otherwise the CPU.
    """

    overlaps = True

    def __init__(
        self,
        scenario: str | os.PathLike[str],
        num_envs: int = 1,
        *,
        frame_skip: int = DefaultCount(4),
        button_groups: Sequence[int] | None = None,
        device: DeviceLike = "auto",
    ) -> None:
        require_count(1, MAX_ENGINES, num_envs=num_envs)
        require_count(1, frame_skip=frame_skip)
        if sys.platform == "win32":
            raise EnvError("Doom's engines need Unix sockets and process groups, which Windows lacks. Use WSL 2.")
        try:
            import vizdoom

            from hotloop.envs import doom_worker
        except ImportError:
            raise EnvError('Doom needs the doom extra. In the hotloop folder, run: pip install ".[doom]"') from None
        name = os.fspath(scenario)
        path, overrides, wrapper = _find_scenario(name, Path(vizdoom.scenarios_path))
        frame_skip = frame_skip if is_given(frame_skip) else wrapper.frame_skip or frame_skip
        try:
            folders = [str(path.parent), str(Path.cwd())]
            game = {"config": path.read_text("utf-8-sig"), "folders": folders, "overrides": overrides}
            buttons = doom_worker.configure(**game).get_available_buttons()  # type: ignore[arg-type]
        except (OSError, ValueError) as error:
            raise EnvError(
                f"Cannot use the Doom scenario {name!r}: {error}. Correct it, and save it as UTF-8."
            ) from None
        if not buttons:
            raise EnvError(f"The Doom scenario {name!r} has no available_buttons. List some in it.")
        self._is_delta = np.array([vizdoom.is_delta_button(button) for button in buttons])
        self._groups = list(button_groups) if button_groups and len(button_groups) > 1 else []
        if button_groups and (sum(button_groups) > len(buttons) or min(button_groups) < 1):
            raise SettingError(f"button_groups must share out at most the {len(buttons)} buttons of {name!r}.")
        groups = Tuple([Discrete(size + 1) for size in self._groups])
        self._combinations = _combinations(int((~self._is_delta).sum()), wrapper.max_buttons_pressed)
        actions = groups if self._groups else _action_space(self._is_delta, len(self._combinations), wrapper)
        super().__init__(num_envs, Box(0, 255, doom_worker.FRAME, np.uint8), actions, resolve_device(device))

        self._engines: list[_Engine] = []
        folder = Path(tempfile.mkdtemp(prefix="hotloop-doom-"))
        self._shut_down = weakref.finalize(self, _shut_down, self._engines, folder)
        self._frames = np.asarray(np.memmap(folder / "frames", np.uint8, "w+", shape=self.host.obs.shape))
        rules = {"frame_skip": frame_skip, "time_limit": wrapper.time_limit}
        rules["timeout_truncates"] = wrapper.treat_episode_timeout_as_truncation
        for i in range(num_envs):
            self._engines.append(_Engine(doom_worker.__file__, folder / str(i)))
            self._engines[i].send({"game": game, "frames": str(folder / "frames"), "index": i, "rules": rules})

    def _reset(self, seed: int) -> None:
        self._ask([int(seed) + i for i in range(self.num_envs)])
        self._replies()
        self.host.obs[:] = self._frames

    def _send(self, action: Tree) -> None:
        held = np.zeros((self.num_envs, len(self._is_delta)))
        if self._groups:
            pressed = [choice[:, None] == 1 + np.arange(n) for choice, n in zip(action, self._groups, strict=True)]
            held[:, : sum(self._groups)] = np.hstack(pressed)
        else:
            parts = action if isinstance(action, dict) else {"continuous" if self._is_delta.all() else "binary": action}
            held[:, self._is_delta] = parts.get("continuous", 0)
            if (binary := parts.get("binary")) is not None:
                held[:, ~self._is_delta] = self._combinations[binary] if binary.ndim == 1 else binary
        self._ask(held.tolist())

    def _collect(self) -> None:
        host = self.host
        host.reward[:], host.terminated[:], host.truncated[:] = zip(*self._replies(), strict=True)
        ended = host.terminated | host.truncated
        last_frames = host.obs[ended]
        host.obs[:] = host.next_obs[:] = self._frames
        host.next_obs[ended] = last_frames

    def _ask(self, requests: list[Any]) -> None:
        if not self._shut_down.alive:
            raise EnvError("These Doom engines are closed. Build a new environment, or load the last checkpoint.")
        for engine, request in zip(self._engines, requests, strict=True):
            engine.send(request)

    def _replies(self) -> list[Any]:
        replies = []
        for i, engine in enumerate(self._engines):
            replies.append(reply := engine.receive())
            if isinstance(reply, str):
                self.close()
                raise EnvError(f"Doom engine {i} has stopped ({reply}). Save the run, and load it to go on.")
        return replies

    def close(self) -> None:
        self._shut_down()


class _Engine:
    """One worker, in a session of its own so that Ctrl-C leaves the closing to us."""

    def __init__(self, script: str, folder: Path) -> None:
        folder.mkdir()  # the engine writes its settings into its working folder
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                cwd=folder,
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection.settimeout(REPLY_SECONDS)
        self.lines = self.connection.makefile("rb")
        self.unanswered = -1  # the first message, the set-up, gets no reply

    def send(self, message: object) -> None:
        self.unanswered += 1
        with suppress(OSError):  # `receive` reports a dead worker
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        """The reply to the latest request, or a string that says what went wrong."""
        reply: Any = "nothing was asked of it"
        while self.unanswered:  # more than one after an interrupted step
            try:
                line = self.lines.readline()
            except OSError as error:
                return str(error)
            self.unanswered -= 1
            if isinstance(reply := json.loads(line) if line else "its process has ended", str):
                break
        return reply


def _shut_down(engines: list[_Engine], folder: Path) -> None:
    for engine in engines:
        with suppress(OSError):
            engine.connection.shutdown(socket.SHUT_RDWR)  # unlike close, this also works past a fork
        engine.lines.close()
        engine.connection.close()
    deadline = time.monotonic() + EXIT_SECONDS
    for engine in engines:
        with suppress(subprocess.TimeoutExpired):
            engine.process.wait(max(0, deadline - time.monotonic()))
        if engine.process.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(engine.process.pid, signal.SIGKILL)
            engine.process.wait()
    shutil.rmtree(folder, ignore_errors=True)


class _WrapperSettings(NamedTuple):
    """What an id says to ViZDoom's own wrapper, and not to the game."""

    frame_skip: int | None = None
    max_buttons_pressed: int = 0  # 0 allows any
    use_multi_binary_action_space: bool = True
    treat_episode_timeout_as_truncation: bool = True
    render_mode: str | None = None
    time_limit: int | None = None


def _find_scenario(name: str, bundled: Path) -> tuple[Path, dict[str, Any], _WrapperSettings]:
    """The `.cfg` file, and the settings that an id lays over it."""
    if name.lower().endswith(".cfg"):
        for path in (Path(name).expanduser(), bundled / name):
            if path.is_file():
                return path.resolve(), {}, _WrapperSettings(max_buttons_pressed=1)
        raise EnvError(f"There is no Doom scenario file {name!r}. Check the path.")
    importlib.import_module("vizdoom.gymnasium_wrapper")
    known = {
        key: spec for key, spec in gym.registry.items() if {"scenario_config_file", "config_file"} & {*spec.kwargs}
    }
    if (spec := known.get(registered(name))) is None:
        nearest = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
        raise EnvError(f"There is no Doom scenario {name!r}. The nearest ids are {nearest}; a .cfg path works too.")
    overrides = dict(spec.kwargs)
    own = {key: overrides.pop(key) for key in _WrapperSettings._fields if key in overrides}
    wrapper = _WrapperSettings(**own)._replace(time_limit=spec.max_episode_steps)
    if isinstance(name, FormerId):
        wrapper = _WrapperSettings(max_buttons_pressed=int(own.get("max_buttons_pressed", 1) == 1))
    if "config_file" in overrides:
        return Path(overrides.pop("config_file")).resolve(), overrides, wrapper
    return bundled / overrides.pop("scenario_config_file"), overrides, wrapper


def _combinations(buttons: int, most_pressed: int) -> np.ndarray:
    """A row for each choice of buttons, in the order of the binary numbers that they spell. None if any is allowed."""
    counts = range(min(buttons, most_pressed) + 1) if most_pressed > 0 else ()
    if sum(math.comb(buttons, count) for count in counts) > MAX_COMBINATIONS:
        raise EnvError(f"max_buttons_pressed={most_pressed} gives over {MAX_COMBINATIONS:,} actions. Set it to 0.")
    choices = (choice for count in counts for choice in itertools.combinations(range(buttons), count))
    return np.array(sorted([button in choice for button in range(buttons)] for choice in choices))


def _action_space(is_delta: np.ndarray, combinations: int, wrapper: _WrapperSettings) -> gym.Space:
    deltas, binaries = int(is_delta.sum()), int((~is_delta).sum())
    parts: dict[str, gym.Space] = {}
    if binaries and combinations:
        parts["binary"] = Discrete(combinations)
    elif binaries:
        are_flags = wrapper.use_multi_binary_action_space
        parts["binary"] = MultiBinary(binaries) if are_flags else MultiDiscrete([2] * binaries)
    if deltas:
        parts["continuous"] = Box(-np.inf, np.inf, (deltas,))
    return Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
