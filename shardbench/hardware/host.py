"""Describe the machine and the code that a run used, without any secret."""

import contextlib
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from shardbench import __version__
from shardbench.hardware import nvml
from shardbench.redact import redact
from shardbench.schema.gpu import VisibleGpu
from shardbench.schema.job import Job
from shardbench.schema.record import Device, Environment, Source

PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "fairscale", "peft", "bitsandbytes")
_RECORDED = re.compile(
    r"(TORCH_)?NCCL_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|(OMP|MKL)_NUM_THREADS"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)|CUBLAS(LT)?_WORKSPACE_\w+|NVIDIA_TF32_OVERRIDE"
    r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|TORCH_CUDNN_\w+|TORCH_BLAS_PREFER_\w+"
)


def usable_cores() -> int:
    """The cores that this process may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def _cgroup_limit_files(cgroups: Path, memberships: str) -> Iterator[Path]:
    """A limit on any enclosing group holds too. Slurm sets it on the job, and a container at the root."""
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            if not controllers:
                yield Path(f"{cgroups}{folder}/memory.max")
            elif "memory" in controllers.split(","):
                yield Path(f"{cgroups}/memory{folder}/memory.limit_in_bytes")


def usable_memory(cgroups: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> int:
    """This machine's memory, within the limit of a container or a scheduler's job."""
    limits = [psutil.virtual_memory().total]
    for file in _cgroup_limit_files(cgroups, memberships.read_text() if memberships.exists() else ""):
        # The file is absent or says "max" where there is no limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def package_versions() -> dict[str, str]:
    versions = {"shardbench": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def used_devices(devices: Sequence[VisibleGpu], jobs: Sequence[Job]) -> list[VisibleGpu]:
    if not jobs[0].mode_info.uses_gpu:
        return []
    return list(devices[: max(job.processes * job.gpus_per_process for job in jobs)])


def describe(devices: Sequence[VisibleGpu]) -> Environment:
    return Environment(
        cpu=_cpu_name(),
        cores=usable_cores(),
        host_memory_bytes=usable_memory(),
        devices=[Device(name=device.name, memory_bytes=device.memory) for device in devices],
        driver=nvml.driver_version() if devices else None,
        topology=nvml.topology([device.uuid for device in devices]),
        packages=package_versions(),
        variables=redact({name: value for name, value in sorted(os.environ.items()) if _RECORDED.fullmatch(name)}),
    )


def source() -> Source:
    """The commit of the repository that the command was run in."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True, timeout=10).stdout

    try:
        return Source(commit=git("rev-parse", "HEAD").strip(), dirty=bool(git("status", "--porcelain", "-uno")))
    except (OSError, subprocess.SubprocessError):
        return Source()
