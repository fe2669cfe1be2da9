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


def is_large_enough(real_bytes: int, asked_bytes: int) -> bool:
    """People call a card 80 GiB although it reports 1% less, so that much is allowed."""
    return asked_bytes <= 1.015 * real_bytes


def can_stand_in(real_bytes: int, job: Job) -> bool:
    """Whether a real GPU of that size can be capped to the job's."""
    assert job.gpu_memory is not None
    return is_large_enough(real_bytes, job.gpu_memory)
