"""DeepSpeed ZeRO."""

import contextlib
import copy
import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs
from torch import Tensor, nn

from shardbench.errors import Unsupported
from shardbench.interop.deepspeed_export import to_config
from shardbench.schema.job import Job
from shardbench.worker.engines import checkpoint
from shardbench.worker.engines.base import Engine, name_of, unit_facts
from shardbench.worker.probe.tracker import tensors_in
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World

WRAPPER = deepspeed.DeepSpeedEngine


def _estimate(job: Job) -> dict[str, int]:
    """DeepSpeed's own formula, which covers model state only, and counts every parameter as trained."""
    size, offloads = job.facts.parameters, job.offload != "none"
    if job.stage == 3:
        largest = job.facts.largest_layer_parameters
        sizes = estimate_zero3_model_states_mem_needs(
            size, largest, job.ranks, 1, offloads, job.offload in ("all", "nvme")
        )
        return {"deepspeed_estimate_bytes": sizes[1]}
    return (
        {"deepspeed_estimate_bytes": estimate_zero2_model_states_mem_needs(size, job.ranks, 1, offloads)[1]}
        if job.stage == 2
        else {}
    )


def own_weights(engine: Any) -> list[tuple[nn.Parameter, Tensor]]:
    return [(weight, getattr(weight, "ds_tensor", weight)) for weight in engine.module.parameters()]


def sharding_facts(engine: Any) -> dict[str, Any]:
    stage, zero = int(engine.zero_optimization_stage()), engine.optimizer
    offloads = {
        "nvme": ("swap_optimizer", "params_in_nvme_and_cpu"),
        "all": ("offload_param",),
        "optimizer": ("offload_optimizer", "cpu_offload"),
    }
    facts = {
        "stage": stage,
        "offload": next(
            (name for name, flags in offloads.items() if any(getattr(zero, flag, False) for flag in flags)), "none"
        ),
        "gradient_dtype": name_of(engine.get_data_types()[1]),
        "grad_clip": engine.gradient_clipping() or None,
        "scheduler": type(engine.lr_scheduler).__name__ if engine.lr_scheduler else None,
        "reduce_bucket_size": int(engine.zero_reduce_bucket_size()) if stage else None,
    }
    if stage == 3:
        facts["max_reuse_distance"] = int(engine.zero_max_reuse_distance())
        facts["max_live_parameters"] = int(engine.zero_max_live_parameters())
        facts |= unit_facts([weight.ds_numel for weight in engine.module.parameters()])
    return facts


def holdings(engine: Any) -> dict[str, Iterable[Tensor]]:
    zero = engine.optimizer
    return {
        "parameters": [tensor for _, tensor in own_weights(engine)],
        "gradients": tensors_in(
            [list(getattr(zero, name, {}).values()) for name in ("grad_partitions_flat_buffers", "averaged_gradients")]
        ),
        "communication": tensors_in([bucket.buffer for bucket in getattr(zero, "ipg_buckets", {}).values()]),
    }


class DeepSpeedEngine(Engine):
    """DeepSpeed scales the loss, divides it by the accumulation and clips by itself."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.model.backward(loss)
        if not is_last:
            self.model.step()

    def update(self) -> None:
        self.model.step()

    def skipped(self) -> bool:
        return not self.model.was_step_applied()

    def norm_before_clipping(self) -> float | None:
        norm = self.model.get_global_grad_norm()
        return float(norm) if self.job.grad_clip and norm is not None else None

    def holdings(self) -> dict[str, Iterable[Tensor]]:
        return holdings(self.model)

    def sharding(self) -> dict[str, Any]:
        return sharding_facts(self.model)

    def own_weights(self) -> list[tuple[nn.Parameter, Tensor]]:
        return own_weights(self.model)

    def save(self, kind: str, folder: Path) -> None:
        if kind == "sharded":
            self.model.save_checkpoint(str(folder))
        else:
            self.model.save_16bit_model(str(folder), checkpoint.GATHERED_FILE)

    def load(self, kind: str, folder: Path) -> None:
        if kind == "sharded":
            self.model.load_checkpoint(str(folder))
            return
        # DeepSpeed has no call for this; transformers does the same, layer by layer.
        whole = checkpoint.read_gathered(folder)
        for name, weight in self.model.module.named_parameters():
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(whole[name])


def _skip_loading_the_compiler() -> None:
    """Every engine imports Muon, whose torch.compile decorators would spend a second loading a compiler."""
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"), contextlib.suppress(ImportError):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def why_no_zero_init(job: Job) -> str | None:
    if job.stage < 3:
        return f"stage {job.stage} does not shard parameters"
    if job.quantize != "none":
        return "transformers skips it for a quantized model, so each rank loads all of the 4-bit weights"
    return "init is eager" if job.init == "eager" else None


def build(job: Job, workload: Workload, config: dict[str, Any]) -> dict[str, Any]:
    """Give the model its weights, through zero.Init block by block where that applies. Returns facts for the result."""
    if job.precision == "fp16" and not get_accelerator().is_fp16_supported():
        raise Unsupported("DeepSpeed refuses fp16 on this device; try precision=bf16, or --mode predicted.")
    if job.offload == "nvme" and not AsyncIOBuilder().is_compatible():
        raise Unsupported("NVMe offload needs a C++ compiler and libaio's headers; on Debian, install libaio-dev.")
    if "muon" not in str(config.get("optimizer")).lower():
        _skip_loading_the_compiler()
    deepspeed.init_distributed(auto_mpi_discovery=False)
    obstacle, swapper = why_no_zero_init(job), None
    if obstacle:
        workload.fill(workload.model, workload.compute_dtype)
    for module in () if obstacle else [*workload.blocks, workload.model]:
        workload.fill(module, workload.compute_dtype)
        swapper = deepspeed.zero.Init(
            module=module, config_dict_or_path=copy.deepcopy(config), param_swapper=swapper
        ).param_swapper
    engaged = all(hasattr(weight, "ds_id") for weight in workload.model.parameters())
    return {"zero_init": engaged, "why_no_zero_init": obstacle, "deepspeed_config": copy.deepcopy(config)} | _estimate(
        job
    )


def forget_the_zero_step(engine: Any) -> None:
    """At stage 0 in 16 bits DeepSpeed steps once on zero gradients, which would shrink Adam's later updates."""
    if engine.zero_optimization_stage() == 0:
        engine.basic_optimizer.state.clear()


def setup(job: Job, world: World, workload: Workload) -> Engine:
    config = to_config(job)
    facts = build(job, workload, config)
    weights = [weight for weight in workload.model.parameters() if weight.requires_grad]
    # An optimizer that is passed in would override the one in the config.
    optimizer = None if "optimizer" in config else workload.make_optimizer(weights)
    engine, optimizer, _, _ = deepspeed.initialize(
        model=workload.model, model_parameters=weights, optimizer=optimizer, config=config
    )
    forget_the_zero_step(engine)
    return DeepSpeedEngine(job, world, workload, engine, optimizer, facts)
