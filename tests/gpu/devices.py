import os

import pynvml
import pytest


def _visible_gpus():
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    count = pynvml.nvmlDeviceGetCount()
    pynvml.nvmlShutdown()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return min(count, len([name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]))
    return count


def needs_gpus(count):
    return pytest.mark.skipif(_visible_gpus() < count, reason=f"needs {count} GPUs")
