"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator

from hotloop.system import cgroups


def usable_cores() -> int:
    """Those that it may be scheduled on, or fewer if its job or container has a quota of processor time."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, for this process's control group, and each above it, that has one."""
    for line in cgroups.read_text(cgroups.MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and keeps the quota and its period in two files.
        mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        for group in cgroups.group_and_those_above(cgroups.MOUNTS / mount, name):
            quota, _, period = " ".join(cgroups.read_text(group / file) for file in files).partition(" ")
            if quota.isdigit() and period.isdigit():  # without a quota, it is "max" or -1
                yield int(quota) / int(period)
