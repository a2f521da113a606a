"""Paths as users write them."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from hotloop.errors import CheckpointError, SettingError

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-z][a-z0-9]+:/")  # `Path` has often dropped the second slash already


def user_path(path: PathLike) -> Path:
    """Every path that the library or the command line is given passes through here. `~` is the home folder."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise SettingError(f"{path!r:.80} is not a path. Give a string or a pathlib.Path.")
    if _URL.match(text):
        raise SettingError(f"{text} is a URL, and hotloop uses only files. Give a folder on a mounted disk.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's own raises for a name such as ~draft)


def real_path(path: PathLike) -> Path:
    """Where a user's path leads, through any links, whatever the working folder becomes later."""
    try:
        return Path(os.path.realpath(user_path(path)))
    except FileNotFoundError:
        raise CheckpointError(f"Cannot find {path}: the working folder was deleted. Give a full path.") from None
