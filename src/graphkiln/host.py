"""What this machine gives the process: its processors, its memory and its folders."""

import ctypes
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_MEMBERSHIP, _CGROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"
_TOPOLOGY = "/sys/devices/system/cpu"

# OpenMP binds threads only if one of these asks it to.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_cores() -> int:
    """The physical cores that can work at once. Hyperthreads share their vector units."""
    cpus = allowed_cpus()
    if _read(f"{_TOPOLOGY}/smt/active") == "0":
        return _within_quota(len(cpus))
    return _within_quota(len({_siblings(_TOPOLOGY, cpu) for cpu in cpus}))


def usable_cpus() -> int:
    """How many threads or processes can run at once, hyperthreads included."""
    return _within_quota(len(allowed_cpus()))


def usable_memory() -> int:
    """The machine's memory in bytes, or the control group's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([physical, *(limit for (limit,) in limits)])


def allowed_cpus() -> set[int]:
    """The calling thread's affinity mask, or what it was before OpenMP restricted it."""
    binding = openmp_binding()
    return binding[1] if binding else os.sched_getaffinity(0)


def openmp_binding() -> tuple[set[int], set[int]] | None:
    """If OpenMP has bound the calling thread: its one place, and the CPUs of all the places.

    OpenMP binds the thread that loads it, as `import torch` does, to the first place. It makes
    the places from the mask that it found, so they keep to a `taskset`. Any mask but that of the
    first place is the user's own choice.
    """
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return None
    mask = os.sched_getaffinity(0)
    paths = re.findall(r"(?m)/.*/lib[gi]?omp5?\b[^/\n]*$", _read("/proc/self/maps") or "")
    # Each wheel may bring a copy, and those that came later found the mask restricted already.
    bound = [places for places in map(_openmp_places, set(paths)) if places[:1] == [mask]]
    if os.sched_getaffinity(0) != mask:
        os.sched_setaffinity(0, mask)  # LLVM's OpenMP binds the first thread that asks.
    cpus = mask.union(*(place for places in bound for place in places))
    return (mask, cpus) if cpus != mask else None


def unbind_thread() -> None:
    """Lets a new thread or process leave the one place that it inherited from OpenMP."""
    if binding := openmp_binding():
        os.sched_setaffinity(0, binding[1])


def _openmp_places(path: str) -> list[set[int]]:
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        count = library.omp_get_num_places()
    except (OSError, AttributeError):  # deleted since it was loaded, or older than OpenMP 4.5
        return []
    places = []
    for place in range(count):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


@functools.cache
def _siblings(topology: str, cpu: int) -> str:
    """The same text for all hyperthreads of a core. Some sandboxes list no topology."""
    return _read(f"{topology}/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _within_quota(count: int) -> int:
    quotas = _cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([count, *(math.ceil(quota / period) for quota, period in quotas)])


def _cgroup_limits(
    controller: str, v2_files: Sequence[str], v1_files: Sequence[str]
) -> Iterator[list[int]]:
    """The numbers in those files, for each limited group of this process or above it."""
    for line in (_read(_MEMBERSHIP) or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = _CGROUPS, v2_files
        elif controller in controllers.split(","):
            mount, files = f"{_CGROUPS}/{controller}", v1_files
        else:
            continue
        # A container sees its own group at the mount point, whatever path it is told.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_read(f"{mount}/{folder}/{file}") or "max" for file in files).split()
            if all(word.isdigit() for word in words):  # no limit is "max" or -1
                yield list(map(int, words))


def _read(path: str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path takes thrice the time)
            return os.fsdecode(file.read()).strip()
    except OSError:
        return None


def user_folder(find: Callable[[str], Path]) -> Path | None:
    """What one of platformdirs' functions gives, or None for a user with no home folder."""
    try:
        folder = find("graphkiln")
    except RuntimeError:
        return None
    # Its older releases leave the tilde in.
    return folder if folder.is_absolute() else None
