"""The memory limits that Linux puts on a job or a container."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP, MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, str]  # in memory.stat; the kernel drops it before it kills anything


_V1 = _Version("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Version("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def rooms_under_limits() -> Iterator[int]:
    """For this process's group, and each above it, that has a limit: the limit, less what all its processes use."""
    for line in read_text(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        for group in group_and_those_above(MOUNTS / version.mount, name):
            if (limit := read_text(group / version.limit)).isdigit():
                figures = dict(entry.split() for entry in read_text(group / "memory.stat").splitlines())
                cached = sum(int(figures.get(kind, 0)) for kind in version.page_cache)
                in_use = max(0, int(read_text(group / version.usage) or 0) - cached)
                yield max(0, int(limit) - in_use)


def group_and_those_above(mount: Path, name: str) -> list[Path]:
    parts = [part for part in name.split("/") if part not in ("", "..")]
    # A container may be told its group's full name, but be shown only its own branch of the tree.
    while parts and not os.path.isdir(mount.joinpath(*parts)):  # noqa: PTH112 (it never raises)
        parts = parts[1:]
    return [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
