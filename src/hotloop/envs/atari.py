"""Atari by a named protocol, with the games spread over worker processes."""

import difflib
import json
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from hotloop.envs.host import HostEnv
from hotloop.envs.ids import ATARI_NAMESPACES, MISSING_ATARI, parsed_atari
from hotloop.errors import EnvError, SettingError
from hotloop.settings import DefaultCount, is_given, require_choice, require_count, require_valid
from hotloop.system.devices import DeviceLike, resolve_device
from hotloop.trees import Tree

Protocol: TypeAlias = Literal["cleanrl", "dopamine", "atari-100k"]
MAX_GAMES = 4096


class Atari(HostEnv):
    """A batch of copies of one Atari game, seen as uint8 grey frames of shape `[1, 84, 84]`. Agents stack the frames.

    The learner gets rewards that are clipped to between -1 and 1, and where the protocol says so, an episode for each
    life. The log and evaluation give the true scores of whole games. The games are spread over as many processes as
    torch has threads. This needs the `atari` extra.

    Args:
        game: A name or an id, such as `"Pong"`, `"ms_pacman"` or `"ALE/Pong-v5"`.
        num_envs: How many copies to play. If it is left out there is one, but a trainer uses its own number.
        protocol: The published preprocessing to follow: `"cleanrl"`, `"dopamine"` or `"atari-100k"`. None takes the one
            that the id names, as in `"atari-100k/Pong"`. Failing that, it is `"cleanrl"` for an id that ends in `-v4`,
            and otherwise `"dopamine"`.
        device: Where the results are put; the emulator always runs on the CPU. `"auto"` takes a GPU if there is one,
            and otherwise the CPU.
    """

    def __init__(
        self,
        game: str,
        num_envs: int = DefaultCount(1),
        *,
        protocol: Protocol | None = None,
        device: DeviceLike = "auto",
    ) -> None:
        require_valid("game", game, str)
        require_count(1, MAX_GAMES, num_envs=num_envs)
        name, own_protocol = parsed_atari(game) or (game, "dopamine")
        self.protocol = protocol or own_protocol
        require_choice(get_args(Protocol), protocol=self.protocol)
        if self.protocol != own_protocol and game.startswith(f"{ATARI_NAMESPACES[own_protocol]}/"):
            raise SettingError(f"{game} names its protocol, so it cannot have protocol={protocol!r}. Leave one out.")
        try:
            import ale_py

            from hotloop.envs import atari_game
        except ImportError:
            raise EnvError(MISSING_ATARI) from None
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.game, rom = _find_game(name)
        self.env_id = f"{ATARI_NAMESPACES[self.protocol]}/{self.game}"
        self.has_own_count = is_given(num_envs)
        processes = min(num_envs, torch.get_num_threads())
        self.overlaps = processes > 1
        self._workers: list[subprocess.Popen[str]] = []
        self._unanswered: list[subprocess.Popen[str]] = []
        self._rows = np.zeros(1 if self.overlaps else num_envs, atari_game.ROW)
        self._games = atari_game.Games(rom, self.protocol, self._rows)  # beside workers, only for its actions
        frames = Box(0, 255, (1, atari_game.SIZE, atari_game.SIZE), np.uint8)
        super().__init__(int(num_envs), frames, Discrete(len(self._games.games[0].actions)), resolve_device(device))
        self._bounds = np.linspace(0, num_envs, processes + 1, dtype=int).tolist()  # of each process's games
        self._script, self._rom, self._folders = atari_game.__file__, rom, list[Path]()
        self._shut_down = weakref.finalize(self, _shut_down, self._workers, self._folders)

    def _start_workers(self) -> None:
        self._folders.append(Path(tempfile.mkdtemp(prefix="hotloop-atari-")))
        file = self._folders[0] / "rows"
        self._rows = np.asarray(np.memmap(file, self._rows.dtype, "w+", shape=self.num_envs))
        for first, last in pairwise(self._bounds):
            # -P keeps the files beside the script from hiding other modules.
            command = [sys.executable, "-P", self._script, self._rom, self.protocol, str(file), str(first), str(last)]
            self._workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def _reset(self, seed: int) -> None:
        if self.overlaps and not self._workers and self._shut_down.alive:
            self._start_workers()
        self._wait()  # for a step that was broken off
        self._ask([{"seed": int(seed) + first, "is_evaluated": self.is_evaluated} for first in self._bounds[:-1]])
        self._wait()
        self.host.obs[:, 0] = self._rows["obs"]

    def _send(self, action: Tree) -> None:
        if action.shape != (self.num_envs,) or not all(map(self.action_space.contains, (action.min(), action.max()))):
            raise EnvError(f"{self.game} takes {self.num_envs} action(s) of {self.action_space}, not {action!r:.80}.")
        self._rows["action"] = action
        self._ask([{}] * (len(self._bounds) - 1))

    def _collect(self) -> None:
        self._wait()
        host, rows = self.host, self._rows
        host.obs[:, 0], host.next_obs[:, 0] = rows["obs"], rows["next_obs"]
        host.reward[:] = rows["reward"] if self.is_evaluated else rows["reward"].clip(-1, 1)
        host.terminated[:], host.truncated[:] = rows["terminated"], rows["truncated"]
        self.endings.goes_on = ~rows["game_over"]
        self.endings.reports[:] = rows["score"], rows["length"]

    def infos_of_step(self) -> list[tuple[Any, np.ndarray]]:
        return [({"lives": self._rows["lives"], "unclipped_reward": self._rows["reward"]}, self.host.valid)]

    def close(self) -> None:
        self._shut_down()

    def _ask(self, requests: list[dict[str, Any]]) -> None:
        if not self._shut_down.alive:
            raise EnvError("These Atari games are closed. Build a new environment, or load the last checkpoint.")
        if not self.overlaps:
            self._games.play(requests[0])
            return
        self._unanswered = list(self._workers)
        for worker, request in zip(self._workers, requests, strict=True):
            with suppress(BrokenPipeError):  # its silence is reported next
                print(json.dumps(request), file=worker.stdin, flush=True)

    def _wait(self) -> None:
        while self._unanswered:
            worker = self._unanswered[-1]
            if worker.stdout is None or not worker.stdout.readline():
                self._unanswered = []
                self.close()
                raise EnvError(
                    f"A process that plays {self.game} has died, with the status {worker.returncode}. "
                    "Build the environments anew, and load the last checkpoint with them."
                )
            self._unanswered.pop()


def _find_game(name: str) -> tuple[str, str]:
    """Its name as in an id, and its ROM's."""
    from ale_py.registration import rom_id_to_name
    from ale_py.roms import get_all_rom_ids

    two_player_only = {"combat", "joust", "maze_craze", "warlords"}  # the emulator ends the process on these
    roms = {rom_id_to_name(rom): rom for rom in get_all_rom_ids() if rom not in two_player_only}
    for game, rom in roms.items():
        if game.lower() == name.lower().replace("_", "").replace(" ", ""):
            return game, rom
    nearest = difflib.get_close_matches(name, roms, 1, 0)
    raise EnvError(f"There is no Atari game {name!r}. Did you mean {nearest[0]!r}?")


def _shut_down(workers: list[subprocess.Popen[str]], folders: list[Path]) -> None:
    for worker in workers:
        worker.kill()
        with suppress(OSError):
            worker.communicate()
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
