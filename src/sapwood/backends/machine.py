"""How many cores and how much memory this process may really use."""

import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def default_threads(root: Path = ROOT) -> int:
    """The least of the physical cores within our affinity and the cgroup's quota."""
    if sys.platform == "linux":
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})]
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            # Rounded down: a throttled thread stalls all the others at the next phase.
            limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def available_bytes(root: Path = ROOT) -> int:
    """Memory that can be had without swapping or passing the cgroup's or the process's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [_table(root / "proc/meminfo").get("MemAvailable:", physical >> 10) << 10]
    if (most := resource.getrlimit(resource.RLIMIT_DATA)[0]) != resource.RLIM_INFINITY:
        data_pages = [*_read(root / "proc/self/statm").split()[5:], "0"][0]
        limits.append(max(0, most - int(data_pages) * os.sysconf("SC_PAGE_SIZE")))
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _table(group / "memory.stat")
            # Cached files count as used, but the kernel drops them when memory is wanted.
            cached = sum(
                stat.get(f"total_{key}", stat.get(key, 0))
                for key in ("active_file", "inactive_file")
            )
            limits.append(max(0, int(limit) - int(used) + cached))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in v1 or v2. In a container only the top one may exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
