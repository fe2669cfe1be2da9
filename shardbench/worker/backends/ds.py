"""DeepSpeed ZeRO."""

import contextlib
import copy
import importlib
import os
from collections.abc import Iterable
from typing import Any
from unittest import mock

import deepspeed
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from shardbench.errors import Unsupported
from shardbench.spec import Job
from shardbench.translate.deepspeed import to_config
from shardbench.worker.backends.base import Engine, name_of, unit_facts
from shardbench.worker.tracker import tensors_in
from shardbench.worker.workload import Workload
from shardbench.worker.world import World


def sharding_facts(engine: Any) -> dict[str, Any]:
    stage, zero = int(engine.zero_optimization_stage()), engine.optimizer
    offloads_optimizer = getattr(zero, "offload_optimizer", False) or getattr(zero, "cpu_offload", False)
    facts = {
        "stage": stage,
        "offload": "all" if getattr(zero, "offload_param", False) else "optimizer" if offloads_optimizer else "none",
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
        "parameters": [getattr(weight, "ds_tensor", weight) for weight in engine.module.parameters()],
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
        return sharding_facts(self.model) | {"deepspeed_config": to_config(self.job)}


def require_precision(job: Job) -> None:
    if job.precision == "fp16" and not get_accelerator().is_fp16_supported():
        raise Unsupported("DeepSpeed refuses fp16 on this device; try precision=bf16, or --mode predicted.")


def _skip_loading_the_compiler() -> None:
    """Every engine imports Muon, whose torch.compile decorators would spend a second loading a compiler."""
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"), contextlib.suppress(ImportError):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def why_no_zero_init(job: Job) -> str | None:
    if job.stage < 3:
        return f"stage {job.stage} does not shard parameters"
    return "init is eager" if job.init == "eager" else None


def partition(job: Job, workload: Workload, config: dict[str, Any]) -> None:
    """Build the model, through zero.Init block by block where the stage allows."""
    if why_no_zero_init(job):
        workload.fill(workload.model, workload.compute_dtype)
        return
    for module in [*workload.blocks, workload.model]:
        deepspeed.zero.Init(module=workload.fill(module, workload.compute_dtype), config_dict_or_path=copy.deepcopy(config))


def setup(job: Job, world: World, workload: Workload) -> Engine:
    require_precision(job)
    config = to_config(job)
    if "optimizer" not in config:
        _skip_loading_the_compiler()
    deepspeed.init_distributed(auto_mpi_discovery=False)
    partition(job, workload, config)
    weights = [weight for weight in workload.model.parameters() if weight.requires_grad]
    # An optimizer that is passed in would override the one in the config.
    optimizer = None if "optimizer" in config else workload.make_optimizer(weights)
    engine, optimizer, _, _ = deepspeed.initialize(
        model=workload.model, model_parameters=weights, optimizer=optimizer, config=config
    )
    # At stage 0 in 16 bits DeepSpeed takes a step on zero gradients to allocate Adam's state, which shrinks the
    # updates that follow.
    if job.stage == 0:
        engine.basic_optimizer.state.clear()
    return DeepSpeedEngine(job, world, workload, engine, optimizer)
