import torch.distributed as dist

from shardbench.worker.engines.base import Engine


class ToyEngine(Engine):
    needs_autocast = True

    def update(self):
        for weight in self.model.parameters():
            gradient = weight.grad.to(self.workload.compute_dtype) / self.world.size
            dist.all_reduce(gradient)
            weight.grad.copy_(gradient)
        super().update()

    def describe_sharding(self):
        return {"stage": 0, "offload": "none"}


def setup(job, world, workload):
    model = workload.fill(workload.model)
    return ToyEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
