"""torch DistributedDataParallel: the unsharded baseline."""

from shardbench.backends.base import Backend
from shardbench.schema.job import Job


class Ddp(Backend):
    name = "ddp"
    summary = "no offload"
    # Every rank is a replica already, so `shard_group` changes nothing.
    has_hybrid_sharding = True
    distributed_type = "MULTI_GPU"

    def why_no_sync_is_impossible(self, job: Job) -> str | None:
        if job.driver != "native" and job.ranks == 1:
            return "on one rank, accelerate leaves the model without DDP"
        return None


BACKEND = Ddp()
