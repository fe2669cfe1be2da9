"""Trace `torch.inference_mode` as `torch.no_grad`, which allocates the same tensors.

It is autograd that breaks ops such as `linear` and attention into their kernels. Inference mode leaves autograd out, so
the tracker would get those ops whole, and miss the tensors that they make on the way.

Private torch APIs: the guard behind `torch.inference_mode`.
"""

import contextlib
from collections.abc import Iterator

import torch

from shardbench.worker.patches.patch import patch


@contextlib.contextmanager
def _without_grad(is_on: bool) -> Iterator[None]:
    caches_casts = torch.is_autocast_cache_enabled()
    # In inference mode, autocast does not keep its 16-bit copies of the weights.
    torch.set_autocast_cache_enabled(caches_casts and not is_on)
    try:
        with torch.set_grad_enabled(not is_on):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


def install() -> None:
    patch(torch._C, "_InferenceMode", _without_grad, "it would hide the kernels of composite ops from a prediction")
