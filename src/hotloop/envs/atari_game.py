"""Atari games played by a published protocol.

Run as a script, this is a worker that plays some of a batch's games. So it imports nothing of hotloop, or of torch.
"""

import json
import signal
import sys
import zlib
from typing import Any, NamedTuple

import ale_py
import cv2
import numpy as np

SIZE, FRAME_SKIP, MOST_FRAMES, MOST_NOOPS = 84, 4, 108_000, 30
NOOP, FIRE = 0, 1
STALLED_AFTER = 100  # steps without a reward or a frame that is new

# One game's place in the memory that a batch shares with its workers.
ROW = np.dtype(
    [
        ("action", np.int64),
        ("obs", np.uint8, (SIZE, SIZE)),
        ("next_obs", np.uint8, (SIZE, SIZE)),
        ("reward", np.float64),  # unclipped
        ("terminated", bool),
        ("truncated", bool),
        ("game_over", bool),
        ("lives", np.int64),
        ("score", np.float64),  # of the game that is over, like the next
        ("length", np.int64),
    ],
    align=True,
)


class Ending(NamedTuple):
    terminated: bool
    truncated: bool


class Game:
    """The emulator, with the whole game's score. A subclass says how a step and a start go."""

    sticky_actions, evaluation_epsilon = 0.0, 0.0
    channels: tuple[int, ...] = ()

    def __init__(self, rom: str) -> None:
        # Gymnasium's class seeds the emulator, so that a seed means here what it means in the protocol's source.
        self.env = ale_py.AtariEnv(
            rom,
            obs_type="ram",
            frameskip=1,
            repeat_action_probability=self.sticky_actions,
            max_num_frames_per_episode=MOST_FRAMES,
        )
        self.ale, self.actions = self.env.ale, self.env.ale.getMinimalActionSet()
        self.screens = np.zeros((2, *self.ale.getScreenDims(), *self.channels), np.uint8)
        self.is_evaluated, self.lives = False, 0
        self._score, self._length = 0.0, 0
        self._finished: tuple[float, int] | None = None
        self._seen, self._stalled_steps = set[int](), 0

    def start(self, seed: int | None) -> np.ndarray:
        """Begin a game, and give its first frame."""
        raise NotImplementedError

    def advance(self, action: int) -> tuple[float, Ending]:
        """Play one action, which fills `screens`."""
        raise NotImplementedError

    def next_life(self) -> np.ndarray:
        """The first frame after a lost life has ended an episode."""
        raise NotImplementedError

    def frame(self) -> np.ndarray:
        raise NotImplementedError

    def reset(self, row: Any, seed: int, is_evaluated: bool) -> None:
        self.is_evaluated, self._random = is_evaluated, np.random.default_rng([seed, 1])
        self._seen, self._stalled_steps = set(), 0
        row["obs"] = self.start(seed)

    def step(self, row: Any) -> None:
        self._finished = None
        self._length += 1
        reward, ending = self.advance(self._unstalled(int(row["action"])) if self.is_evaluated else int(row["action"]))
        row["next_obs"] = frame = self.frame()
        row["reward"], row["lives"], (row["terminated"], row["truncated"]) = reward, self.ale.lives(), ending
        if self.is_evaluated:
            self._count_stalled_steps(frame, has_progressed=bool(reward) or any(ending))
        if any(ending):
            frame = self.start(None) if self.ale.game_over() else self.next_life()
        row["obs"], row["game_over"] = frame, self._finished is not None
        row["score"], row["length"] = self._finished or (0, 0)

    def new_game(self, seed: int | None) -> None:
        self._finished = self._finished or (self._score, self._length)
        self._score, self._length = 0.0, 0
        self.env.reset(seed=seed)

    def emulate(self, action: int) -> float:
        """One frame."""
        reward = self.ale.act(self.actions[action])
        self._score += reward
        return reward

    def ending(self, lost_a_life: bool) -> Ending:
        return Ending(self.ale.game_over(with_truncation=False) or lost_a_life, self.ale.game_truncated())

    def _unstalled(self, action: int) -> int:
        """A greedy policy can wait for ever, as for a ball that it has to launch itself."""
        is_stalled = self._stalled_steps >= STALLED_AFTER
        if is_stalled or self._random.random() < self.evaluation_epsilon:
            return int(self._random.integers(len(self.actions)))
        return action

    def _count_stalled_steps(self, frame: np.ndarray, has_progressed: bool) -> None:
        if has_progressed:
            self._seen.clear()
        fingerprint = zlib.crc32(frame.data)
        self._stalled_steps = self._stalled_steps + 1 if fingerprint in self._seen else 0
        self._seen.add(fingerprint)


class CleanRL(Game):
    """No-op starts, FIRE at the start of each life, and an episode for each life. Frames are pooled in colour."""

    channels = (3,)

    def start(self, seed: int | None) -> np.ndarray:
        self._start_with_noops(seed)
        return self._launch() if self._needs_fire() else self.frame()

    def advance(self, action: int) -> tuple[float, Ending]:
        reward = self._repeat(action)
        before, self.lives = self.lives, self.ale.lives()
        return reward, self.ending(lost_a_life=0 < self.lives < before)

    def next_life(self) -> np.ndarray:
        self._leave_ending()
        return self._launch() if self._needs_fire() else self.frame()

    def frame(self) -> np.ndarray:
        pooled = np.maximum(*self.screens) if self._first_screen is None else self._first_screen
        return cv2.cvtColor(cv2.resize(pooled, (SIZE, SIZE), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2GRAY)

    def _needs_fire(self) -> bool:
        return ale_py.Action.FIRE in self.actions

    def _start_with_noops(self, seed: int | None) -> None:
        self.new_game(seed)
        for _ in range(self.env.np_random.integers(1, MOST_NOOPS + 1)):
            self.emulate(NOOP)
            if self.ale.game_over():
                self.new_game(seed)
        self._first_screen: np.ndarray | None = self.ale.getScreenRGB()
        self.lives = self.ale.lives()

    def _leave_ending(self) -> None:
        """One idle step leads into the next life, unless the game is over before or after it."""
        if not self.ale.game_over():
            self._repeat(NOOP)
            self.lives = self.ale.lives()
        if self.ale.game_over():
            self._start_with_noops(None)

    def _launch(self) -> np.ndarray:
        """Some games wait for FIRE, and some for the action that comes next in their list."""
        for action in (FIRE, FIRE + 1):
            _, ending = self.advance(action)
            frame = self.frame()
            if any(ending):
                self._leave_ending()
        return frame

    def _repeat(self, action: int) -> float:
        reward, self._first_screen = 0.0, None
        for remaining in reversed(range(FRAME_SKIP)):
            reward += self.emulate(action)
            if remaining < 2:
                self.ale.getScreenRGB(self.screens[1 - remaining])
            if self.ale.game_over():
                break
        return reward


class Dopamine(Game):
    """Sticky actions, and whole games (Machado et al., 2018). Frames are pooled in the emulator's own greys."""

    sticky_actions, evaluation_epsilon = 0.25, 0.001
    ends_with_each_life = False

    def start(self, seed: int | None) -> np.ndarray:
        self.new_game(seed)
        self.lives = self.ale.lives()
        self.ale.getScreenGrayscale(self.screens[0])
        self.screens[1] = 0
        return self.frame()

    def advance(self, action: int) -> tuple[float, Ending]:
        reward = 0.0
        for remaining in reversed(range(FRAME_SKIP)):
            reward += self.emulate(action)
            before, self.lives = self.lives, self.ale.lives()
            lost_a_life = self.ends_with_each_life and self.lives < before
            if remaining < 2:
                self.ale.getScreenGrayscale(self.screens[1 - remaining])
            if lost_a_life or self.ale.game_over():
                break
        return reward, self.ending(lost_a_life)

    def next_life(self) -> np.ndarray:
        return self.frame()

    def frame(self) -> np.ndarray:
        # In place: a step that an ending cuts short then shows the frame before it again.
        pooled = np.maximum(self.screens[0], self.screens[1], out=self.screens[0])
        return cv2.resize(pooled, (SIZE, SIZE), interpolation=cv2.INTER_AREA)


class Atari100k(Dopamine):
    """No sticky actions, and an episode for each life. Only evaluation starts with no-ops (Kaiser et al., 2020)."""

    sticky_actions, ends_with_each_life = 0.0, True

    def start(self, seed: int | None) -> np.ndarray:
        frame = super().start(seed)
        for _ in range(self._random.integers(MOST_NOOPS) if self.is_evaluated else 0):
            self.emulate(NOOP)
        return frame


GAMES: dict[str, type[Game]] = {"cleanrl": CleanRL, "dopamine": Dopamine, "atari-100k": Atari100k}


class Games:
    """Some games of a batch, each with its own one of the `rows`."""

    def __init__(self, rom: str, protocol: str, rows: np.ndarray) -> None:
        self.games, self.rows = [GAMES[protocol](rom) for _ in rows], rows

    def play(self, request: dict[str, Any]) -> None:
        """A request with a `seed` resets them. Any other plays the rows' actions."""
        for number, (game, row) in enumerate(zip(self.games, self.rows, strict=True)):
            if "seed" in request:
                game.reset(row, request["seed"] + number, request["is_evaluated"])
            else:
                game.step(row)


def serve(rom: str, protocol: str, file: str, first: str, last: str) -> None:
    """Answer each line of the input with an empty one, once it is done. The end of the input ends the worker."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):  # a signal to the whole job is for the trainer to handle
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    cv2.setNumThreads(1)
    games = Games(rom, protocol, np.asarray(np.memmap(file, ROW, "r+"))[int(first) : int(last)])
    for line in sys.stdin:
        games.play(json.loads(line))
        print(flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
