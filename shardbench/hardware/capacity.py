"""How much of a GPU torch's allocator can use."""

from shardbench.schema.job import Job
from shardbench.units import MIB

# These are allowances and not measurements: both vary with the driver, the GPU and the network.
CONTEXT_BYTES = 768 * MIB
NCCL_COMMUNICATOR_BYTES = 768 * MIB
# A case is tight if it would overflow an allocator that is smaller by this share.
TIGHT_MARGIN = 0.1


def outside_allocator(job: Job) -> int:
    if job.ranks == 1:
        return CONTEXT_BYTES
    return CONTEXT_BYTES + job.communicators * NCCL_COMMUNICATOR_BYTES


def allocator_capacity(job: Job) -> int:
    assert job.gpu_memory is not None
    return max(0, job.gpu_memory - outside_allocator(job))


def can_stand_in(real_bytes: int, job: Job) -> bool:
    """Whether a real GPU of that size can be capped to the job's. A card sold as 80 GB reports 1% under 80 GiB."""
    return allocator_capacity(job) <= 1.01 * real_bytes
