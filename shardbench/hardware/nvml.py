"""Facts about NVIDIA GPUs through NVML, which needs neither torch nor a CUDA context."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")

_LINKS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "same board",
    pynvml.NVML_TOPOLOGY_SINGLE: "one PCIe switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "several PCIe switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PCIe host bridge",
    pynvml.NVML_TOPOLOGY_NODE: "same NUMA node",
    pynvml.NVML_TOPOLOGY_SYSTEM: "across NUMA nodes",
}


def _ask(question: Callable[..., T], *uuids: str) -> T | None:
    """Devices go by UUID, because NVML ignores CUDA_VISIBLE_DEVICES and orders them differently from CUDA."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question(*map(pynvml.nvmlDeviceGetHandleByUUID, uuids))
        finally:
            pynvml.nvmlShutdown()
    return None


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion)


def used_bytes(uuid: str) -> int | None:
    """Everything on the device: the CUDA context, NCCL's buffers and other processes too."""
    return _ask(lambda handle: int(pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used), uuid)


def process_count(uuid: str) -> int:
    return len(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, uuid) or ())


def _link(first: Any, second: Any) -> str:
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
            return "NVLink"
    return _LINKS.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(first, second), "unknown")


def topology(uuids: Sequence[str]) -> dict[str, str]:
    pairs = itertools.combinations(range(len(uuids)), 2)
    return {f"{a}-{b}": _ask(_link, uuids[a], uuids[b]) or "unknown" for a, b in pairs}
