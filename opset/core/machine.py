"""The share of the machine that this process was given, by its affinity mask and its cgroups."""

import collections
import functools
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
CPUS = Path("/sys/devices/system/cpu")


def usable_cpus() -> int:
    """Returns the number of logical CPUs that the process can keep busy."""
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas(PROCESS)])


def default_threads() -> int:
    """Counts one thread for each physical core, as ORT does, within the affinity mask and quota."""
    return min(len(_cores(os.sched_getaffinity(0))), usable_cpus())


def shared_threads(masks: Sequence[Collection[int]]) -> int:
    """Returns this process's share of the cores, given the affinity masks of all that share them.

    A core counts by the number of processes that may use it, so a launcher's binding is kept.
    """
    users = collections.Counter(core for mask in masks for core in _cores(mask))
    own = sum(Fraction(1, users[core]) for core in _cores(os.sched_getaffinity(0)))
    return max(min([int(own), *(quota // len(masks) for quota in _cpu_quotas(PROCESS))]), 1)


@functools.cache
def cgroup_memory_limits(process: Path) -> list[int]:
    """Returns each limit in bytes. kernels/problem/memory.cc does so where Python is absent."""
    limits = []
    for folder in _cgroups(process, "memory"):
        # Version 1 also reports the limits of ancestors that a container cannot see.
        inherited = re.findall(r"hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
        own = (_read(folder / name) for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(text) for text in (*own, *inherited) if text.isdecimal()]
    return limits


@functools.cache
def _cpu_quotas(process: Path) -> list[int]:
    """Returns each quota in CPUs, rounded up so that all of it is used. "max" and -1 mean none."""
    quotas = []
    for folder in _cgroups(process, "cpu"):
        version1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if found := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", _read(folder / "cpu.max") or version1):
            quotas.append(math.ceil(int(found[1]) / int(found[2])))
    return quotas


def _cores(mask: Collection[int]) -> set[str]:
    return {_siblings(CPUS, cpu) for cpu in mask}


@functools.cache
def _siblings(cpus: Path, cpu: int) -> str:
    """Returns a text that is the same for all the logical CPUs of one core."""
    return _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and of its ancestors, since each limit binds."""
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)", _read(process / "cgroup"), re.M):
        if controllers and controller not in controllers.split(","):
            continue
        own = PurePosixPath(path)
        for root, mount_point in _mounts(process, controller if controllers else None):
            if own.is_relative_to(root) and ".." not in (inner := own.relative_to(root)).parts:
                yield from (mount_point / each for each in (inner, *inner.parents))


def _mounts(process: Path, controller: str | None) -> Iterator[tuple[str, Path]]:
    """Yields the cgroup that each mount shows, and where. Version 2 names no controller."""
    row = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, point, kind, options in re.findall(row, _read(process / "mountinfo"), re.M):
        if kind == "cgroup2" if controller is None else controller in options.split(","):
            yield _unescape(root), Path(_unescape(point))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read(path: Path) -> str:
    """Returns a file's text, or nothing if it is absent or hidden, since it then sets no limit."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
