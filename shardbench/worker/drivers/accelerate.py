"""The loop that accelerate's documentation teaches."""

from collections.abc import Callable

from accelerate import Accelerator, DeepSpeedPlugin, DistributedDataParallelKwargs
from accelerate.utils import DummyOptim, DummyScheduler, GradientAccumulationPlugin
from torch import Tensor

from shardbench.interop.deepspeed_export import to_config
from shardbench.schema.job import Job
from shardbench.worker.drivers import common
from shardbench.worker.engines import ddp
from shardbench.worker.engines.base import Pacer
from shardbench.worker.workload.workload import Workload
from shardbench.worker.world import World


class AccelerateEngine(common.DriverEngine):
    def train(self, pacer: Pacer) -> None:
        self.adopt(self.model, pacer.enter)
        super().train(pacer)

    def step(self, enter: Callable[[str], None]) -> list[Tensor]:
        losses = []
        for batch in self.workload.batches:
            with self.accelerator.accumulate(self.model):
                enter("forward")
                loss = self.workload.loss(self.model, batch)
                enter("backward")
                self.accelerator.backward(loss)
                if self.accelerator.sync_gradients:
                    enter("optimizer")
                    if self.job.grad_clip:
                        self.accelerator.clip_grad_norm_(self.model.parameters(), self.job.grad_clip)
                self.optimizer.step()
                self.optimizer.zero_grad()
            losses.append(loss.detach())
            del loss
        return losses


def setup(job: Job, world: World, workload: Workload) -> AccelerateEngine:
    engine = AccelerateEngine(job, world, workload)
    config = to_config(job) if job.backend == "ds" else {}
    accelerator = engine.accelerator = Accelerator(
        gradient_accumulation_plugin=GradientAccumulationPlugin(
            job.grad_accum, sync_each_batch=common.syncs_each_batch(job)
        ),
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config) if config else None,
        kwargs_handlers=[DistributedDataParallelKwargs(**ddp.options(job))],
    )
    engine.build_model()
    if job.backend == "fsdp":
        # FSDP1 replaces the parameters, so the optimizer comes second.
        engine.model = accelerator.prepare(workload.model)
        engine.optimizer = accelerator.prepare(workload.make_optimizer(engine.model.parameters()))
        return engine
    # Nothing else may refer to these parameters, or they would stay on the GPU beside FSDP2's shards.
    weights = (weight for weight in workload.model.parameters() if weight.requires_grad)
    optimizer = DummyOptim(list(weights)) if "optimizer" in config else workload.make_optimizer(weights)
    scheduler = [DummyScheduler(optimizer)] if "scheduler" in config else []
    engine.model, engine.optimizer, *_ = accelerator.prepare(workload.model, optimizer, *scheduler)
    return engine
