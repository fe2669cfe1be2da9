"""The engine of the toy backend. The tests copy this file to shardbench/worker/engines/toy.py."""

import torch.distributed as dist

from shardbench.worker.engines.base import Engine


class ToyEngine(Engine):
    def backward(self, loss, is_last):
        super().backward(loss, is_last)
        for weight in self.model.parameters():
            dist.all_reduce(weight.grad.div_(self.world.size))

    def describe_sharding(self):
        return {"stage": 0, "offload": "none"}


def setup(job, world, workload):
    model = workload.fill(workload.model)
    return ToyEngine(job, world, workload, model, workload.make_optimizer(model.parameters()))
