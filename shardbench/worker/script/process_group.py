"""The rank has joined its process group already, so no address that the script names is ever used."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.fsdp import FullyShardedDataParallel

from shardbench.errors import Unsupported
from shardbench.hardware import allocator_settings
from shardbench.schema.job import Job
from shardbench.worker.patches.imports import when_imported
from shardbench.worker.patches.patch import patch
from shardbench.worker.script import steering

_WHY = "the ranks meet through a file of shardbench's, and never at an address that the script names"
# NCCL and gloo would listen on these interfaces, or connect to this address.
_NETWORK_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_COMM_ID")
# Beside the ranks, torchrun sets these, and scripts tell by them how they were started.
_TORCHRUN_VARIABLES = {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"}


def _patch_distributed(name: str, replacement: Any, why: str) -> None:
    for module in (dist, dist.distributed_c10d):
        patch(module, name, replacement, why)


def _require_ranks(asked: int, job: Job) -> None:
    if asked not in (job.ranks, job.node_size):
        raise Unsupported(f"The script asks for {asked} ranks, and the run has {job.ranks}. Give --ranks {asked}.")


def _keep_the_group(job: Job, rendezvous: str) -> None:
    new_group = dist.new_group
    real_backend = dist.get_backend

    def init_process_group(
        backend: Any = None, init_method: Any = None, timeout: Any = None, world_size: int = -1, *_: Any, **__: Any
    ) -> None:
        if world_size > 0:
            _require_ranks(world_size, job)

    def new_group_like_the_world(
        ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.pop("device_id", None)
        kwargs.pop("pg_options", None)
        return new_group(ranks, timeout, None, None, *args[1:], **kwargs)

    def get_backend(group: Any = None) -> Any:
        return dist.Backend.NCCL if steering.is_users(sys._getframe(1)) else real_backend(group)

    if job.mode_info.has_gpu_memory:
        patch(dist, "get_backend", get_backend, "scripts choose their device by its name")
    _patch_distributed("init_process_group", init_process_group, _WHY)
    _patch_distributed("destroy_process_group", lambda group=None: None, _WHY)
    patch(dist, "TCPStore", lambda *_, **__: dist.FileStore(f"{rendezvous}-script", -1), _WHY)
    if not (job.mode_info.uses_gpu and job.mode_info.runs_every_rank):
        _patch_distributed("new_group", new_group_like_the_world, "this mode has no NCCL")


def _run_spawned_function_here(job: Job) -> None:
    def spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        _require_ranks(nprocs, job)
        fn(int(os.environ["LOCAL_RANK"]), *args)

    for name in ("spawn", "start_processes"):
        patch(torch.multiprocessing, name, spawn, "shardbench has started the ranks already")


def _stand_for_every_rank(notes: set[str]) -> None:
    def all_gather_object(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
        object_list[:] = [obj] * len(object_list)

    def gather_object(obj: Any, object_gather_list: list[Any] | None = None, *_: Any, **__: Any) -> None:
        all_gather_object(object_gather_list or [], obj)

    scatter = dist.scatter_object_list

    def scatter_object_list(
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any] | None = None,
        src: int | None = None,
        group: Any = None,
        group_src: int | None = None,
    ) -> None:
        # On torch 2.11, the fake process group would not even give the sender its own object.
        if scatter_object_input_list:
            scatter_object_output_list[0] = scatter_object_input_list[dist.get_rank(group)]
        else:
            scatter(scatter_object_output_list, None, src, group, group_src)

    why = "no other rank is there to send its objects"
    _patch_distributed("scatter_object_list", scatter_object_list, why)
    _patch_distributed("all_gather_object", all_gather_object, why)
    _patch_distributed("gather_object", gather_object, why)
    _patch_distributed("broadcast_object_list", lambda *_, **__: None, why)

    def gather_no_state(*_: Any, **__: Any) -> dict[str, Any]:
        notes.add("The peak leaves out gathering FSDP's optimizer state for a checkpoint, which needs every rank.")
        return {"state": {}, "param_groups": []}

    for name in ("optim_state_dict", "full_optim_state_dict", "sharded_optim_state_dict"):
        patch(FullyShardedDataParallel, name, staticmethod(gather_no_state), why)


def _refuse_pipelines() -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported("In a pipeline, each rank holds other layers, so one cannot stand for all. Use --mode gpu.")

    why = "the stages of a pipeline differ"
    when_imported("deepspeed.runtime.pipe.module", lambda it: patch(it.PipelineModule, "__init__", refuse, why))
    when_imported("torch.distributed.pipelining", lambda it: patch(it.PipelineStage, "__init__", refuse, why))
    for name in ("send", "recv"):
        patch(dist, name, refuse, why)


def _watch_variables(job: Job, notes: set[str], set_allocator: Callable[[str], None]) -> None:
    """A script sets some variables before it starts CUDA and NCCL, which here have started before it."""
    putenv = os.putenv

    def set_variable(key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if name in allocator_settings.VARIABLES and job.mode_info.has_gpu_memory:
            set_allocator(os.fsdecode(value))
        if name == "CUDA_VISIBLE_DEVICES" and job.mode_info.uses_gpu:
            notes.add("The script sets CUDA_VISIBLE_DEVICES after its GPU was chosen. Set it for shardbench instead.")
        elif name not in _NETWORK_VARIABLES:
            putenv(key, value)

    patch(os, "putenv", set_variable, _WHY)


def install(job: Job, rendezvous: str, notes: set[str], set_allocator: Callable[[str], None]) -> None:
    _keep_the_group(job, rendezvous)
    _run_spawned_function_here(job)
    _watch_variables(job, notes, set_allocator)
    if not job.mode_info.runs_every_rank:
        _stand_for_every_rank(notes)
        _refuse_pipelines()
        os.environ["LOCAL_WORLD_SIZE"] = str(job.node_size)
        patch(torch.cuda, "device_count", lambda: job.node_size, "scripts and hybrid sharding size a node by it")
    for name, value in _TORCHRUN_VARIABLES.items():
        os.environ.setdefault(name, value)
