"""What accelerate and Trainer share: their environment, the model they are handed, and reading them back."""

import importlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from shardbench.backends.registry import BACKENDS
from shardbench.errors import Unsupported
from shardbench.interop import accelerate_export, deepspeed_export
from shardbench.schema.job import Job
from shardbench.worker.engines.base import Engine
from shardbench.worker.patches import cpu
from shardbench.worker.workload.workload import HOST, Workload
from shardbench.worker.world import World

_FSDPS = ("fsdp", "fsdp2")


def configure(job: Job, world: World) -> list[str]:
    """Set the variables that `accelerate launch` would set for the exported config. Returns notes for the result."""
    # Checkpointing stays the model's own, as under every other driver.
    config = accelerate_export.to_config(job.model_copy(update={"activation_checkpointing": False}))
    variables = {
        key.upper(): str(value)
        for block in ("fsdp_config", "parallelism_config")
        for key, value in config.get(block, {}).items()
    }
    if classes := variables.pop("FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP", None):
        variables["FSDP_TRANSFORMER_CLS_TO_WRAP"] = classes
    variables["ACCELERATE_MIXED_PRECISION"] = mixed_precision(job)
    variables["ACCELERATE_USE_FSDP"] = str(job.backend in _FSDPS).lower()
    variables["ACCELERATE_USE_DEEPSPEED"] = str(job.backend == "ds").lower()
    variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = str("parallelism_config" in config).lower()
    os.environ.update(variables)
    if world.device.type != "cpu":
        return []
    if job.precision == "fp16":
        raise Unsupported("accelerate has no fp16 on a CPU; try precision=bf16, or --mode predicted.")
    if job.backend == "fsdp" and job.init == "rank0":
        raise Unsupported("accelerate loads FSDP1 from rank 0 only on GPUs; try init=deferred.")
    cpu.install_for_accelerate()
    return ["accelerate would not distribute on a CPU, so it was told to treat these ranks as GPUs."]


def mixed_precision(job: Job) -> str:
    # DeepSpeed has pure bf16 as a form of its bf16 mode.
    is_mixed = job.compute_dtype != job.master_dtype or (job.backend == "ds" and job.precision != "fp32")
    return job.precision.removeprefix("pure-") if is_mixed else "no"


def syncs_each_batch(job: Job) -> bool:
    """Matched tuning reduces every micro-batch, except where FSDP1's offload would lose gradients."""
    return job.tuning == "matched" and not (job.backend == "fsdp" and job.offload != "none")


class DriverEngine(Engine):
    """An engine whose model was wrapped by accelerate, which may have wrapped it otherwise than asked."""

    accelerator: Any

    def __init__(self, job: Job, world: World, workload: Workload) -> None:
        super().__init__(job, world, workload, workload.model, None)
        self.notes, self.scaler = configure(job, world), None
        self._backend = importlib.import_module(BACKENDS[job.backend].engine_module)
        self.defers_reduction = job.backend in _FSDPS and not syncs_each_batch(job)

    def build_model(self) -> None:
        """Give the model its weights, as far as accelerate needs them."""
        job, workload = self.job, self.workload
        if job.backend in _FSDPS and job.wrap == "block":
            os.environ.setdefault(
                "FSDP_TRANSFORMER_CLS_TO_WRAP", ",".join({type(block).__name__ for block in workload.blocks})
            )
        if job.backend == "fsdp2" and isinstance(job.wrap, int):
            stacks = (module for module in workload.model.modules() if isinstance(module, nn.ModuleList))
            if any(sum(weight.numel() for weight in stack.parameters()) > job.wrap for stack in stacks):
                raise Unsupported("accelerate's size policy picks a ModuleList, which FSDP2 refuses; try wrap=block.")
        if job.backend == "ds":
            self.facts = self._backend.build(job, workload, deepspeed_export.to_config(job))
        elif job.backend == "ddp" or job.init == "eager":
            workload.fill(workload.model)
        elif job.init == "rank0":
            workload.fill_on_first_rank()
        else:
            workload.fill(workload.model, device=HOST)
            self.notes.append(
                "accelerate has no deferred init for FSDP, so each rank built the whole model on its host."
            )

    def adopt(self, model: nn.Module, enter: Callable[[str], None]) -> None:
        self.model = model
        if self.job.backend == "ddp" and self._is_as_asked():
            self._backend.set_reduction(model, self.job, self.workload)
        if self.job.backend == "ds" and self._is_as_asked():
            self._backend.forget_the_zero_step(model)
            step = model.step

            # accelerate runs DeepSpeed's update inside its backward.
            def marked_step(*args: Any, **kwargs: Any) -> None:
                enter("optimizer")
                step(*args, **kwargs)

            model.step = marked_step

    def _is_as_asked(self) -> bool:
        return isinstance(self.model, self._backend.WRAPPER)

    def skipped(self) -> bool:
        return (
            not self.model.was_step_applied()
            if self.job.backend == "ds"
            else self.accelerator.optimizer_step_was_skipped
        )

    def norm_before_clipping(self) -> float | None:
        return None

    def holdings(self) -> dict[str, Iterable[Tensor]]:
        return self._backend.holdings(self.model) if self.job.backend == "ds" else super().holdings()

    def own_weights(self) -> list[tuple[nn.Parameter, Tensor]]:
        has_own = self._is_as_asked() and hasattr(self._backend, "own_weights")
        return self._backend.own_weights(self.model) if has_own else super().own_weights()

    def sharding(self) -> dict[str, Any]:
        if not self._is_as_asked():
            return {"backend": f"none ({type(self.model).__name__})", "stage": 0}
        autocast = self.job.backend in ("fsdp", "ddp") and self.accelerator.native_amp
        facts = self._backend.sharding_facts(self.model)
        if self.job.backend == "fsdp2" and self.job.wrap == "root" and facts["units"] <= 2:
            facts.pop("stage", None)  # only the root and accelerate's head unit are left, and neither ever reshards
        return facts | {"backend": self.job.backend, "autocast": autocast}
