"""How much of a GPU torch's allocator can use."""

from shardbench.units import MIB

# Allowances, not measurements: both vary with the driver, the GPU and the network.
CONTEXT_BYTES = 768 * MIB
NCCL_BYTES = 768 * MIB
# A case is tight if it would overflow an allocator smaller by this share.
TIGHT_MARGIN = 0.1


def outside_allocator(ranks: int) -> int:
    return CONTEXT_BYTES + (NCCL_BYTES if ranks > 1 else 0)


def can_stand_in(real_bytes: int, gpu_memory: int, ranks: int) -> bool:
    """Whether a real GPU can be capped to another's size. One sold as 80 GiB reports about 1% less."""
    return allocator_capacity(gpu_memory, ranks) <= 1.01 * real_bytes


def allocator_capacity(gpu_memory: int, ranks: int) -> int:
    return max(0, gpu_memory - outside_allocator(ranks))
