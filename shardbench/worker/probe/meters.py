"""Memory meters. Each `read` covers the time since the one before."""

import resource
import time
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from shardbench.errors import Unsupported
from shardbench.hardware import nvml
from shardbench.hardware.capacity import allocator_capacity, can_stand_in
from shardbench.schema.job import Job
from shardbench.units import format_bytes
from shardbench.worker.probe.ledger import FIRST_DEVICE, Ledger

Values = dict[str, Any]


class Meter:
    # Whether the meter works only while the tracker runs.
    needs_tracker: bool

    def read(self) -> Values:
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What else it knows, once the last step has run."""
        return {}


class HostMeter:
    """This process's peak resident memory, with pages that it shares counted in proportion."""

    _SHARE_REFRESH_SECONDS = 0.5

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._high_water = self._resident = self._others_share = 0
        self._refreshed = -self._SHARE_REFRESH_SECONDS

    def read(self) -> Values:
        if time.monotonic() - self._refreshed >= self._SHARE_REFRESH_SECONDS:  # it walks the page tables
            memory = self._process.memory_full_info()
            self._others_share, self._refreshed = memory.rss - memory.pss, time.monotonic()
        high_water = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        resident = self._process.memory_info().rss
        # The kernel keeps one high-water mark for a process's whole life; below it, only the ends are known.
        peak = high_water if high_water > self._high_water else max(resident, self._resident)
        self._high_water, self._resident = high_water, resident
        return {"host_peak_bytes": max(peak, resident) - self._others_share}


class TensorMeter(Meter):
    """Live tensor bytes on CPU ranks. Resident memory would miss buffers that are allocated and never touched."""

    needs_tracker = True

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._host = ledger, HostMeter()

    def read(self) -> Values:
        peak = self._ledger.take_peaks()[FIRST_DEVICE] if self._ledger.is_open else None
        return {"peak_allocated_bytes": peak} | self._host.read()


def gpu_uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def device_values(job: Job, allocated: list[int], reserved: list[int]) -> Values:
    """From each device's peaks. Only a device map has more than one."""
    by_device = {"peaks_by_device": allocated} if job.max_memory else {}
    return {"peak_allocated_bytes": max(allocated), "peak_reserved_bytes": max(reserved)} | by_device


class CudaMeter(Meter):
    needs_tracker = False

    def __init__(self, job: Job, devices: Sequence[int]) -> None:
        self._job, self._devices, self._host, self._retries = job, devices, HostMeter(), 0
        self._uuids = list(map(gpu_uuid, devices))
        self._reset = torch.cuda.reset_peak_memory_stats
        # DeepSpeed and Trainer reset the peak for their own logs, which would hide part of a phase.
        torch.cuda.reset_peak_memory_stats = torch.cuda.memory.reset_peak_memory_stats = lambda device=None: None
        for device in devices if job.gpu_memory else ():
            room, total = allocator_capacity(job), torch.cuda.mem_get_info(device)[1]
            if not can_stand_in(total, job):
                raise Unsupported(
                    f"A GPU of {format_bytes(total)} cannot stand in for one of {format_bytes(job.gpu_memory)}; "
                    "try --mode predicted."
                )
            torch.cuda.set_per_process_memory_fraction(min(1.0, room / total), device)

    def read(self) -> Values:
        stats = [torch.cuda.memory_stats(device) for device in self._devices]
        for device in self._devices:
            self._reset(device)
        allocated, reserved, retries = (
            [each.get(key, 0) for each in stats]
            for key in ("allocated_bytes.all.peak", "reserved_bytes.all.peak", "num_alloc_retries")
        )
        new_retries, self._retries = sum(retries) - self._retries, sum(retries)
        used = max(filter(None, map(nvml.used_bytes, self._uuids)), default=None)
        return (
            device_values(self._job, allocated, reserved)
            | {"allocator_retries": new_retries, "device_used_bytes": used}
            | self._host.read()
        )
