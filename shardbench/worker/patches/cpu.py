"""Stand-ins for the CUDA calls that backends make even on CPU ranks. None changes what is computed or kept."""

import contextlib
import os
import sys
from typing import Any

import torch
import torch.distributed as dist


class _Stream:
    def wait_stream(self, other: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


_STREAM = _Stream()


def _itself(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return tensor


def install() -> None:
    # Offload pins host memory and waits for its copies.
    torch.Tensor.pin_memory = _itself
    torch.cpu.Stream.synchronize = _Stream.synchronize
    if "deepspeed" in sys.modules:
        # It would compile a shared-memory op for half a minute, and leave a file in /dev/shm.
        sys.modules["deepspeed.comm.torch"].__dict__["build_shm_op"] = lambda: None


def install_for_fairscale(sharded_class: Any) -> None:
    """fairscale's FSDP has no CPU mode."""
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.current_stream = lambda device=None: _STREAM
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.record_stream = torch.Tensor.cuda = _itself
    set_up_streams, reduce_scatter = sharded_class._setup_streams, dist._reduce_scatter_base

    def set_up_stand_in_streams(module: Any) -> None:
        set_up_streams(module)
        if module._is_root:
            module._streams.update(fp32_to_fp16=_STREAM, all_gather=_STREAM, post_backward=_STREAM)

    sharded_class._setup_streams = set_up_stand_in_streams
    # Its bucket is 2-D. NCCL checks only the element count, but gloo checks the shape.
    dist._reduce_scatter_base = lambda output, full, **options: reduce_scatter(output, full.view(-1), **options)


def install_for_accelerate() -> None:
    """Without a GPU, accelerate silently drops FSDP and DDP, and Trainer refuses bf16."""
    from accelerate import DistributedType, PartialState
    from transformers import training_args

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    # Its DDP would otherwise be given a device index.
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    training_args.is_torch_bf16_gpu_available = lambda: True
    torch.cuda.set_device = lambda device: None
