"""What differs between torch releases on CUDA, and cannot be asked of torch without a GPU.

Each boundary was found by running that release's CUDA build on the null GPU. `python -m pytest -m slow tests/accuracy`
shows whether a new release has moved anything.
"""

import torch

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Before this, grouped queries with a mask or in fp32 fell back to the math kernel, which keeps every score.
EFFICIENT_ATTENTION_GROUPS_QUERIES = _RELEASE >= (2, 14)
# Before this, only Hopper had the larger cuBLAS workspace.
BLACKWELL_HAS_LARGE_WORKSPACE = _RELEASE >= (2, 12)
# Before this, cuBLASLt had a workspace of its own beside cuBLAS's.
CUBLAS_LT_SHARES_WORKSPACE = _RELEASE >= (2, 12)
# From this release, a workspace is freed after each call instead of being kept for the life of the process.
FREES_CUBLAS_WORKSPACES = _RELEASE >= (2, 15)
