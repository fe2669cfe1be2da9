"""Questions that the launcher asks before any rank starts. Each is answered in a child of the fork server."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardbench.errors import UserError
from shardbench.schema.gpu import VisibleGpu
from shardbench.schema.scenario import Options
from shardbench.worker.probe.meters import gpu_uuid
from shardbench.worker.workload.blueprint import Blueprint
from shardbench.worker.workload.facts import facts_of
from shardbench.worker.world import claim_gpu, join_group


def devices() -> list[dict[str, Any]]:
    # NVML can list a GPU that this build of torch cannot use, so here the driver itself is asked.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    found = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.cuda.get_device_properties(index)
        gpu = VisibleGpu(
            name=device.name,
            memory=device.total_memory,
            capability=(device.major, device.minor),
            multiprocessors=device.multi_processor_count,
            uuid=gpu_uuid(index),
        )
        found.append(gpu.model_dump())
    return found


def describe_models(options: list[dict[str, Any]]) -> dict[str, Any]:
    """The facts of each model, and the modules that building them imported, for the server to preload."""
    before = set(sys.modules)
    facts = [facts_of(Options.model_validate(settings)).model_dump() for settings in options]
    imported = [name for name in sys.modules if name not in before and name.startswith("transformers.models.")]
    return {"facts": facts, "modules": imported}


def fetch_weights(options: dict[str, Any]) -> None:
    """Download once, so that the ranks need no network."""
    Blueprint(Options.model_validate(options), online=True).pretrained()


def why_deepspeed_adam_cannot_compile(on_gpu: bool) -> str | None:
    # DeepSpeed reads this when it is imported, and the import starts CUDA, so both happen only here in the child.
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    from shardbench.worker.engines import ds_ops

    return ds_ops.why_adam_cannot_compile()


def time_all_reduce(on_gpu: bool, rendezvous: str) -> tuple[int, float]:
    device = claim_gpu() if on_gpu else torch.device("cpu")
    join_group("nccl" if on_gpu else "gloo", rendezvous)
    data = torch.zeros((64 if on_gpu else 4) << 20, device=device)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        dist.all_reduce(data)
        # Reading a value waits for the device.
        data[0].item()
        times.append(time.perf_counter() - started)
    dist.barrier()
    return data.nbytes, statistics.median(times[1:])


def main(query: str, folder: str, **arguments: Any) -> None:
    try:
        reply = {"value": globals()[query](**arguments)}
    except UserError as error:
        reply = {"error": str(error)}
    Path(folder, f"answer-{os.environ['RANK']}.json").write_text(json.dumps(reply))
