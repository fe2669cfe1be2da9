"""Predicted peak allocated memory against torch's own CUDA allocator. docs/prediction.md has the figures."""

import shutil
from importlib.util import find_spec

import pytest

from tests.accuracy import compare
from tests.accuracy.cases import CASES

MEAN_ERROR = 0.001
WORST_ERROR = 0.005
# One rank of each is emulated, so that a single GPU is enough.
FEW_CASES = [
    "llama ds",
    "llama ds stage 2 on a short GPU",
    "llama fairscale stage 2",
    "gpt2 fsdp trainer",
    "mistral fsdp window",
    "llama fsdp2 offload",
    "qwen3 fsdp2, 3 ranks",
    "bert ddp",
]


def check(server, cases, measured):
    predicted = compare.predict(server, cases, measured)
    mean, worst = compare.report_errors(predicted, measured, "training")
    # To measure a device map, shardbench first makes a checkpoint on the GPU, which is no part of a user's set-up.
    others = {name: peaks for name, peaks in predicted.items() if "max_memory" not in cases[name].settings}
    _, worst_in_setup = compare.report_errors(others, measured, "set-up")
    # Reserved memory depends on how far the GPU lags behind its host, so it is shown and not held to a limit.
    compare.report_errors(predicted, measured, "reserved")
    assert mean <= MEAN_ERROR
    assert max(worst, worst_in_setup) <= WORST_ERROR


@pytest.mark.gpu
def test_a_few_predictions_match_the_visible_gpu(predict):
    gpu = compare.describe_gpu()
    if float(gpu["capability"]) < 8 or gpu["memory"] < 12 << 30:
        pytest.skip("these cases need bf16 and 12 GiB")
    cases = {name: CASES[name] for name in FEW_CASES}
    predict.plant(None)
    check(predict.server, cases, compare.measure(cases))


@pytest.mark.slow
def test_the_whole_grid_matches_null_gpus(predict):
    if not shutil.which("cc") or not find_spec("nvidia"):
        pytest.skip("the null GPU needs a C compiler and a CUDA build of torch")
    predict.plant(None)
    check(predict.server, CASES, compare.measure_on_null_gpus(CASES))
