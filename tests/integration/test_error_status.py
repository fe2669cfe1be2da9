"""How a rank's exception is filed. The texts are worded as each library words them."""

import pytest
import torch

from shardbench.worker.error_status import classify

FULL_DEVICE = [
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY",
    "NCCL error: unhandled cuda error\nncclUnhandledCudaError: Last error:\nFailed to CUDA calloc 10485760 bytes",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
    "Triton Error [CUDA]: out of memory",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
]
FAULTS = [
    "CUDA error: an illegal memory access was encountered",
    "Failed to CUDA calloc async 608 bytes, after Cuda failure 700 'an illegal memory access was encountered'",
    "out of resource: shared memory, Required: 131072, Hardware limit: 101376",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
]


@pytest.mark.parametrize("text", FULL_DEVICE)
def test_every_librarys_words_for_a_full_gpu_are_known(text):
    assert classify(RuntimeError(text)) == ("oom_device", "Out of GPU memory")


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_is_not_a_lack_of_memory(text):
    assert classify(RuntimeError(text))[0] == "crashed"


def test_the_allocators_request_is_named():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
    assert classify(error) == ("oom_device", "Out of GPU memory asking for 2.00 GiB")
