"""A torch.cuda that answers as an H100 would, so that libraries take their CUDA paths."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint

from shardbench.units import GIB, MIB
from shardbench.worker.prediction.device import DeviceLedger

_TOTAL_BYTES = 80 * GIB


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class Event:
    """Nothing runs, so everything has finished."""

    __init__ = record = wait = synchronize = _always(None)
    query, elapsed_time = _always(True), _always(1.0)


def _stream_class(ledger: DeviceLedger, streams: list[Any]) -> type:
    numbers = itertools.count()

    class Stream:
        """It matters only because the allocator keeps a pool per stream."""

        device, device_index, device_type = torch.device("cuda", 0), 0, 1
        wait_stream = wait_event = synchronize = _always(None)
        query, is_capturing = _always(True), _always(False)

        def __init__(self, *_: Any, **__: Any) -> None:
            self.stream_id = self.cuda_stream = next(numbers)
            self._outer: list[int] = []
            streams.append(self)

        def record_event(self, event: Event | None = None) -> Event:
            return event or Event()

        def __enter__(self) -> None:
            self._outer.append(ledger.stream)
            ledger.stream = self.stream_id

        def __exit__(self, *_: object) -> None:
            ledger.stream = self._outer.pop()

    return Stream


def install(ledger: DeviceLedger) -> None:
    streams: list[Any] = []
    stream_class, total = _stream_class(ledger, streams), ledger.limit or _TOTAL_BYTES
    properties = SimpleNamespace(
        name="predicted",
        major=9,
        minor=0,
        total_memory=total,
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        L2_cache_size=50 * MIB,
    )
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": len(ledger.allocators),
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "default_stream": stream_class(),
        "device": contextlib.nullcontext(),
        "memory_stats": {},
        "mem_get_info": (total, total),
    }
    constants |= dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0
    )
    constants |= dict.fromkeys(
        (
            "init",
            "_lazy_init",
            "set_device",
            "synchronize",
            "reset_peak_memory_stats",
            "manual_seed",
            "manual_seed_all",
            "set_rng_state",
        )
    )
    for name, value in constants.items():
        setattr(torch.cuda, name, _always(value))
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.empty_cache = stream_class, Event, ledger.empty_cache
    torch.cuda.current_stream = lambda device=None: streams[ledger.stream]
    torch.cuda.stream = lambda stream: stream or contextlib.nullcontext()
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.Tensor.record_stream = _always(None)
    # CUDA builds of torch reach the driver through this module too.
    torch.accelerator.current_accelerator, torch.accelerator.current_device_index = (
        _always(torch.device("cuda")),
        _always(0),
    )
    torch.accelerator.set_device_index, torch._C._get_accelerator = _always(None), _always(torch.device("cuda"))
    for name in ("is_available", "device_count", "synchronize", "current_stream", "empty_cache"):
        setattr(torch.accelerator, name, getattr(torch.cuda, name))
    # Checkpointing compares devices in hooks that run outside Placement, where the true one shows.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda t: {
        "shape": t.shape,
        "dtype": t.dtype,
    }
    if "deepspeed" in sys.modules:
        _stub_deepspeed(total)


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return _always(0)


def _stub_deepspeed(total: int) -> None:
    accelerator = sys.modules["deepspeed.accelerator"].get_accelerator()
    accelerator.available_memory = _always(total)
    # Each engine would spend a second importing a compiler that nothing here uses.
    vars(sys.modules["deepspeed.runtime.engine"])["is_deepcompile_supported"] = _always(False)
    # Their state is allocated in Python, so they need not be compiled.
    for builder in ("FusedAdamBuilder", "CPUAdamBuilder", "FusedLambBuilder", "FusedLionBuilder", "CPULionBuilder"):
        accelerator.get_op_builder(builder).load = _always(_NoKernels())
