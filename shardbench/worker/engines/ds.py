"""DeepSpeed ZeRO."""

import contextlib
import copy
import importlib
import os
from collections.abc import Callable, Iterable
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
from shardbench.schema.record import Effective
from shardbench.worker.engines import checkpoint
from shardbench.worker.engines.base import Engine, describe_units
from shardbench.worker.engines.handover import Handover
from shardbench.worker.patches.patch import patch
from shardbench.worker.probe.readback import dtype_name
from shardbench.worker.probe.tracker import tensors_in
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World


def _estimate(job: Job) -> Effective:
    """DeepSpeed's own formula, which covers model state only, and counts every parameter as trained."""
    facts = job.facts
    offloads = job.offload != "none"
    if job.stage == 3:
        sizes = estimate_zero3_model_states_mem_needs(
            facts.parameters, facts.largest_layer_parameters, job.ranks, 1, offloads, job.offloads_parameters
        )
    elif job.stage == 2:
        sizes = estimate_zero2_model_states_mem_needs(facts.parameters, job.ranks, 1, offloads)
    else:
        return {}
    return {"deepspeed_estimate_bytes": sizes[1]}


def _offload(zero_optimizer: Any) -> str:
    def has(*flags: str) -> bool:
        # The optimizer of each stage has its own names for these flags, and lacks the others.
        return any(getattr(zero_optimizer, flag, False) for flag in flags)

    if has("swap_optimizer", "params_in_nvme_and_cpu"):
        return "nvme"
    if has("offload_param"):
        return "all"
    return "optimizer" if has("offload_optimizer", "cpu_offload") else "none"


class DeepSpeedEngine(Engine):
    """DeepSpeed scales the loss, divides it by the number of micro-batches and clips the gradients by itself."""

    def __init__(self, job: Job, world: World, workload: Workload, model: Any, build_settings: Effective) -> None:
        super().__init__(job, world, workload, model, model.optimizer)
        self._build_settings = build_settings
        if model.zero_optimization_stage() == 0:
            # In 16 bits it has stepped once on zero gradients, which would shrink Adam's later updates.
            model.basic_optimizer.state.clear()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.model.backward(loss)
        if not is_last:
            self.model.step()

    def update(self) -> None:
        self.model.step()

    def skipped(self) -> bool:
        return not self.model.was_step_applied()

    def save(self, kind: str, folder: Path) -> None:
        if kind == "sharded":
            self.model.save_checkpoint(str(folder))
        else:
            self.model.save_16bit_model(str(folder), checkpoint.GATHERED_FILE)

    def load(self, kind: str, folder: Path) -> None:
        if kind == "sharded":
            self.model.load_checkpoint(str(folder))
            return
        # DeepSpeed has no call that loads gathered weights. transformers also copies them in layer by layer.
        whole = checkpoint.read_gathered(folder)
        for name, weight in self.model.module.named_parameters():
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(whole[name])

    def norm_before_clipping(self) -> float | None:
        norm = self.model.get_global_grad_norm()
        return float(norm) if self.job.grad_clip and norm is not None else None

    def own_weights(self) -> list[tuple[nn.Parameter, Tensor]]:
        return [(weight, getattr(weight, "ds_tensor", weight)) for weight in self.model.module.parameters()]

    def tensors_by_role(self) -> dict[str, Iterable[Tensor]]:
        # Each stage keeps its gradients under another name, and stage 0 has no such buffers.
        names = ("grad_partitions_flat_buffers", "averaged_gradients")
        gradients = [list(getattr(self.optimizer, name, {}).values()) for name in names]
        buckets = [bucket.buffer for bucket in getattr(self.optimizer, "ipg_buckets", {}).values()]
        return super().tensors_by_role() | {"gradients": tensors_in(gradients), "communication": tensors_in(buckets)}

    def describe_sharding(self) -> Effective:
        engine = self.model
        stage = int(engine.zero_optimization_stage())
        sharding: Effective = {
            **self._build_settings,
            "stage": stage,
            "offload": _offload(engine.optimizer),
            "gradient_dtype": dtype_name(engine.get_data_types()[1]),
            "grad_clip": engine.gradient_clipping() or None,
            "scheduler": type(engine.lr_scheduler).__name__ if engine.lr_scheduler else None,
            "reduce_bucket_size": int(engine.zero_reduce_bucket_size()) if stage else None,
        }
        if stage == 3:
            sharding["max_reuse_distance"] = int(engine.zero_max_reuse_distance())
            sharding["max_live_parameters"] = int(engine.zero_max_live_parameters())
            sharding |= describe_units([weight.ds_numel for weight in engine.module.parameters()])
        return sharding


def _skip_loading_the_compiler() -> None:
    """Every engine imports Muon, whose torch.compile decorators would spend a second loading a compiler."""
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"), contextlib.suppress(ImportError):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def _why_no_zero_init(job: Job) -> str | None:
    if job.stage < 3:
        return f"stage {job.stage} does not shard parameters"
    if job.quantize != "none":
        return "transformers skips it for a quantized model, so each rank loads all of the 4-bit weights"
    if job.init == "eager":
        return "init is eager"
    return None


def _fill_under_zero_init(workload: Workload, config: dict[str, Any]) -> None:
    """Make and shard one block at a time, so that no rank ever holds the whole model."""
    swapper = None
    for module in [*workload.blocks, workload.model]:
        workload.fill(module, workload.compute_dtype)
        init = deepspeed.zero.Init(module=module, config_dict_or_path=copy.deepcopy(config), param_swapper=swapper)
        # With NVMe offload, all parameters must share one swapper.
        swapper = init.param_swapper


def _build(job: Job, workload: Workload) -> Effective:
    """Give the model its weights, and return how that was done."""
    config = to_config(job)
    if job.precision == "fp16" and not get_accelerator().is_fp16_supported():
        raise Unsupported("DeepSpeed refuses fp16 on this device; try precision=bf16, or --mode predicted.")
    if job.offload == "nvme" and not AsyncIOBuilder().is_compatible():
        raise Unsupported("NVMe offload needs a C++ compiler and libaio's headers; on Debian, install libaio-dev.")
    if "muon" not in str(config.get("optimizer")).lower():
        _skip_loading_the_compiler()
    deepspeed.init_distributed(auto_mpi_discovery=False)
    why_no_zero_init = _why_no_zero_init(job)
    if why_no_zero_init:
        workload.fill(workload.model, workload.compute_dtype)
    else:
        _fill_under_zero_init(workload, config)
    return {
        "zero_init": all(hasattr(weight, "ds_id") for weight in workload.model.parameters()),
        "why_no_zero_init": why_no_zero_init,
        "deepspeed_config": config,
        **_estimate(job),
    }


def setup(job: Job, world: World, workload: Workload) -> Engine:
    build_settings = _build(job, workload)
    config = to_config(job)
    weights = [weight for weight in workload.model.parameters() if weight.requires_grad]
    # An optimizer that is passed in would override the one in the config.
    optimizer = None if "optimizer" in config else workload.make_optimizer(weights)
    model, *_ = deepspeed.initialize(model=workload.model, model_parameters=weights, optimizer=optimizer, config=config)
    return DeepSpeedEngine(job, world, workload, model, build_settings)


class DeepSpeedHandover(Handover):
    wrapper_class = deepspeed.DeepSpeedEngine

    def deepspeed_config(self) -> dict[str, Any]:
        return to_config(self.job)

    def build_model(self) -> None:
        self._build_settings = _build(self.job, self.workload)

    def take_back(self, model: nn.Module, enter: Callable[[str], None]) -> Engine:
        step = model.step

        def announce_and_step(*args: Any, **kwargs: Any) -> None:
            enter("optimizer")
            step(*args, **kwargs)

        patch(model, "step", announce_and_step, "accelerate runs DeepSpeed's update inside its own backward")
        return DeepSpeedEngine(self.job, self.world, self.workload, model, self._build_settings)

    def skipped(self, engine: Engine, accelerator: Any) -> bool:
        return engine.skipped()


HANDOVER = DeepSpeedHandover
