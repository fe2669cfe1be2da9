"""Spare a prediction a search of DTensor's that grows with the square of the number of weights.

For each tensor of a fused optimizer's call, torch looks through all of the call's tensors for a strided shard. With a
thousand weights that takes seconds, and unless tensor parallelism has made such a shard, it changes nothing.

Private torch APIs: DTensor's sharding propagation.
"""

from typing import Any

from torch.distributed.tensor import _sharding_prop
from torch.distributed.tensor.placement_types import _StridedShard

from shardbench.worker.patches.patch import patch


def install() -> None:
    # torch 2.11 has no such search.
    if not (propagate := getattr(_sharding_prop, "_propagate_use_strided_shard_flag", None)):
        return
    latest_plain_call = None

    def propagate_if_strided(strategy: Any, call: Any) -> None:
        nonlocal latest_plain_call
        if call is latest_plain_call:
            return
        if any(isinstance(placement, _StridedShard) for spec in call.args_spec for placement in spec.placements):
            propagate(strategy, call)
        else:
            latest_plain_call = call

    patch(_sharding_prop, "_propagate_use_strided_shard_flag", propagate_if_strided, "it repeats one search")
