"""The process that owns one Doom engine. It runs as a script, so that it starts without importing torch.

Each request is a line of JSON: a seed to reset from, or the buttons to hold. Each reply is one too, and
the frame goes into shared memory. When the connection closes, for any reason, so does the engine.
"""

import json
import random
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom

FRAME = (3, 72, 128)
RENDERED = (3, 120, 160)


def configure(config: str, folders: list[str], overrides: dict[str, Any]) -> Any:
    """A game that has not started. Relative paths in the `config` text are looked for in `folders`."""
    game = vizdoom.DoomGame()
    if not game.set_config(config):
        raise ValueError("ViZDoom did not understand some of its lines, and has named them above")
    if overrides:
        game.set_config(overrides)
    for kind in ("scenario", "game"):
        if name := getattr(game, f"get_doom_{kind}_path")():
            places = [Path(place, name) for place in (*folders, vizdoom.scenarios_path, vizdoom.root_path)]
            found = next((place for place in places if place.is_file()), None)
            if found is None:
                raise ValueError(f"its doom_{kind}_path, {name!r}, is not in {' or '.join(folders)}")
            getattr(game, f"set_doom_{kind}_path")(str(found))
    game.set_window_visible(False)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.CRCGCB)
    for unused in ("audio_buffer", "automap_buffer", "depth_buffer", "labels_buffer", "notifications_buffer", "sound"):
        getattr(game, f"set_{unused}_enabled")(False)
    return game


def nearest_pixels() -> np.ndarray:
    """For each value of a frame, its flat position in the rendered screen."""
    axes = [np.arange(size) * rendered // size for size, rendered in zip(FRAME, RENDERED, strict=True)]
    return np.ravel_multi_index(np.ix_(*axes), RENDERED)


def serve(
    game: Any, channel: Any, frame: np.ndarray, frame_skip: int, time_limit: int | None, timeout_truncates: bool
) -> None:
    pixels, seeds, steps = nearest_pixels(), random.Random(), 0
    for line in channel:
        request = json.loads(line)
        if isinstance(request, int):
            seeds.seed(request)
            reward, terminated, truncated = 0.0, True, False
        else:
            reward, ended = game.make_action(request, frame_skip), game.is_episode_finished()
            timed_out = ended and timeout_truncates and game.is_episode_timeout_reached() and not game.is_player_dead()
            steps += 1
            terminated, truncated = ended and not timed_out, timed_out or steps == time_limit
        if terminated or truncated:
            steps = 0
            game.set_seed(seeds.getrandbits(31))
            game.new_episode()
        game.get_state().screen_buffer.take(pixels, out=frame, mode="clip")
        reply(channel, [reward, terminated, truncated])


def reply(channel: Any, message: object) -> None:
    channel.write(json.dumps(message).encode() + b"\n")
    channel.flush()


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # or the engine would hold it open after this process has died
    channel = connection.makefile("rwb")
    setup = json.loads(channel.readline())
    frame = np.asarray(np.memmap(setup["frames"], np.uint8, "r+")).reshape(-1, *FRAME)[setup["index"]]
    game = configure(**setup["game"])
    try:
        game.init()
        serve(game, channel, frame, **setup["rules"])
    except Exception as error:
        with suppress(OSError):
            reply(channel, f"{type(error).__name__}: {error}")
    finally:
        game.close()


if __name__ == "__main__":
    main()
