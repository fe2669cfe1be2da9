"""Describe the machine and the code that a run used, without any secret."""

import contextlib
import math
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from shardbench import __version__
from shardbench.hardware import nvml
from shardbench.redact import redact
from shardbench.schema.job import Job
from shardbench.schema.record import Device, Environment, Source

PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "fairscale", "peft", "bitsandbytes")
_RECORDED = re.compile(
    r"(TORCH_)?NCCL_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|(OMP|MKL)_NUM_THREADS"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)|CUBLAS(LT)?_WORKSPACE_\w+|NVIDIA_TF32_OVERRIDE"
)


def usable_cores() -> int:
    """The cores that this process may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def _cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def package_versions() -> dict[str, str]:
    versions = {"shardbench": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def used_devices(devices: Sequence[dict[str, Any]], jobs: Sequence[Job]) -> list[dict[str, Any]]:
    return (
        list(devices[: max(job.processes * job.gpus_per_process for job in jobs)])
        if jobs[0].mode in ("gpu", "emulated")
        else []
    )


def describe(devices: Sequence[dict[str, Any]]) -> Environment:
    return Environment(
        cpu=_cpu_name(),
        cores=usable_cores(),
        host_memory_bytes=psutil.virtual_memory().total,
        devices=[Device(name=device["name"], memory_bytes=device["memory_bytes"]) for device in devices],
        driver=nvml.driver_version() if devices else None,
        topology=nvml.topology([device["uuid"] for device in devices]),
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
