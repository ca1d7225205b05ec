"""The cores, devices and memory that this process may use, within any limits that are set."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from pp_bandits.core.runtime import active_device

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of our control group and of those above it, in version 2 or version 1."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those that are set: an absent limit is written "max" or -1."""
    words = " ".join(_text(folder / name) for name in names).split()
    return [int(word) for word in words if word.isdecimal()]


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = (_numbers(folder, *files) for folder in _groups("cpu"))
    return min([count or 1, *(math.ceil(each[0] / each[1]) for each in quotas if len(each) == 2)])


def _left_by_ulimit() -> list[int]:
    """The bytes that `ulimit -v` and `ulimit -d` leave, where they are set and enforced."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    memory = process.memory_info()
    used = {psutil.RLIMIT_AS: memory.vms, psutil.RLIMIT_DATA: memory.data}
    limits = {kind: process.rlimit(kind)[0] for kind in used}
    return [limits[kind] - used[kind] for kind in used if limits[kind] != psutil.RLIM_INFINITY]


def free_bytes(device: Any = None) -> int:
    """On the host, or on a device. One that does not say is taken to share the host's memory."""
    stats = device is not None and device.platform != "cpu" and device.memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
    free = [int(psutil.virtual_memory().available), *_left_by_ulimit()]
    files = "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
    for folder in _groups("memory"):
        if len(found := _numbers(folder, *files)) == 2:
            # Files that were read lately count as used, but make way.
            usage = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
            free.append(found[0] - found[1] + int(usage.get("inactive_file", 0)))
    return max(1, min(free))


def local_workers() -> list[Any]:
    """A device for each thread: one a GPU, or one a core, since XLA keeps a loop on one core."""
    chosen = active_device()
    pinned = jax.default_device.value is chosen
    if chosen.platform != "cpu":
        return [chosen] if pinned else jax.local_devices(backend=chosen.platform)
    devices = [chosen] if pinned else jax.local_devices(backend="cpu")
    return [devices[index % len(devices)] for index in range(max(cores(), len(devices)))]
