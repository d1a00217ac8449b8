"""How many threads the kernels should use."""

import math
import os
from pathlib import Path

import torch


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Torch's count (physical cores, or OMP_NUM_THREADS), within the affinity mask and the container's CPU limit.

    Threads beyond the limit would be throttled in the middle of a step, with all the others waiting for them.
    """
    cores = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # cgroup v2, v1
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such version, or "max"
            continue
        if quota > 0:
            cores = min(cores, max(1, math.floor(quota / period)))
    return cores
