"""Every backend trains on CUDA, over NCCL. These tests need real GPUs or null GPUs."""

import pytest

from shardbench.analysis import metrics
from shardbench.backends.registry import BACKENDS
from tests.conftest import ALL, SHARDED, SMALL, assert_all_ok, assert_losses_agree, by_case, statuses
from tests.gpu.devices import needs_gpus

pytestmark = pytest.mark.gpu


@needs_gpus(2)
def test_tiny_ends_ok_on_every_backend_and_the_probe_agrees_with_torch(gpu):
    result = gpu(backends=ALL, ranks=2, steps=1, hook={"name": "note_cuda_peak"})
    assert_all_ok(result)
    assert_losses_agree(result, within=1e-2)
    for case, row in zip(result.record.cases, result.rows(), strict=True):
        assert row["mode"] == "gpu"
        for rank in case.launches[0].ranks:
            assert rank.steps[-1].phases["step"].peak_allocated_bytes == rank.torch_peak
        shards = 1 if case.backend == "ddp" else 2
        assert row["optimizer_bytes"] == pytest.approx(8 * row["parameters"] / shards, rel=0.01)
        assert row["peak_allocated_bytes"] <= row["peak_reserved_bytes"]
        found = metrics.read_back(case)
        assert found["reduce_dtype"] == "bfloat16"
        assert found["attention_kernel"] in ("flash", "cuDNN")


def assert_communicators_are_as_described(result):
    """An idle group counts too, because under DeepSpeed's own launcher NCCL makes its communicator at once."""
    for case in result.record.cases:
        for rank in case.launches[0].ranks:
            assert rank.process_groups == case.settings["communicators"], case.name


@needs_gpus(3)
def test_three_uneven_ranks_agree_with_accumulation_clipping_and_checkpointing(gpu):
    options = {"precision": "fp32", "grad_accum": 2, "grad_clip": 0.5, "activation_checkpointing": True}
    result = gpu(model=SMALL, backends=ALL, ranks=3, hook={"name": "note_communicators"}, **options)
    assert_all_ok(result)
    assert_losses_agree(result)
    assert_communicators_are_as_described(result)


@needs_gpus(4)
def test_four_ranks_agree_with_hybrid_sharding_and_hpz(gpu):
    options = {"model": SMALL, "ranks": 4, "steps": 1, "precision": "fp32", "hook": {"name": "note_communicators"}}
    hybrid = gpu(backends=["fsdp", "fsdp2", "ddp"], shard_group=2, **options)
    flat = gpu(backends=["ds", "fairscale"], deepspeed={"zero_optimization": {"zero_hpz_partition_size": 2}}, **options)
    for result in (hybrid, flat):
        assert_all_ok(result)
        assert_losses_agree(result)
        assert_communicators_are_as_described(result)
    assert flat.rows()[0]["final_loss"] == pytest.approx(hybrid.rows()[0]["final_loss"], abs=1e-4)


@needs_gpus(2)
def test_lower_stages_agree(gpu):
    options = {"model": SMALL, "ranks": 2, "grad_accum": 2, "hook": {"name": "note_communicators"}}
    result = gpu(backends=["ds", "fairscale"], vary={"stage": [1, 2]}, **options)
    assert_all_ok(result)
    assert_losses_agree(result, within=5e-3)
    assert_communicators_are_as_described(result)


@needs_gpus(2)
def test_offload_with_accumulation_matches_ddp(gpu):
    """Only here do the host and the device differ, so only here would an overwritten gradient show."""
    options = {"model": SMALL, "ranks": 2, "precision": "fp32", "grad_accum": 3, "grad_clip": 0.5}
    [plain] = gpu(backends=["ddp"], **options).rows()
    result = gpu(backends=SHARDED, offload="all", **options)
    assert_all_ok(result)
    assert_losses_agree(result)
    assert result.rows()[0]["final_loss"] == pytest.approx(plain["final_loss"], abs=1e-4)


@needs_gpus(2)
def test_fp16_with_accumulation(gpu):
    result = gpu(model=SMALL, backends=ALL, ranks=2, precision="fp16", grad_accum=2)
    assert_all_ok(result)
    assert_losses_agree(result, within=5e-3)


def test_one_rank_is_unsharded_and_tf32_is_read_back(gpu):
    options = {"model": SMALL, "ranks": 1, "precision": "fp32", "max_memory": {0: "1GiB"}}
    result = gpu(backends=list(BACKENDS), hook={"name": "turn_tf32_on"}, **options)
    assert_all_ok(result)
    assert_losses_agree(result, within=2e-3)
    assert "unsharded" in result.conclusion()
    assert all(metrics.read_back(case)["tf32"] for case in result.record.cases)
    assert "TF32 was on" in repr(result)


def test_emulated_memory_is_close_to_predicted(gpu, predict):
    measured = gpu(mode="emulated", ranks=4, steps=1)
    assert_all_ok(measured)
    predicted = by_case(predict(ranks=4))
    for case in measured.record.cases:
        row = by_case(measured)[case.name]
        # The peaks themselves include cuBLAS's workspaces, which depend on the GPU and outweigh a model this small.
        for column in ("parameters_bytes", "optimizer_bytes"):
            assert row[column] == pytest.approx(predicted[case.name][column], rel=0.02), case.name
        assert row["first_loss"] is None


@needs_gpus(2)
def test_a_real_out_of_memory_on_one_rank_is_an_answer(gpu):
    hook = {"name": "fill_the_gpu", "backend": "fsdp2", "rank": 1}
    result = gpu(model=SMALL, backends=["fsdp2", "ddp"], ranks=2, hook=hook)
    assert statuses(result) == {"fsdp2": "oom_device", "ddp": "ok"}
    assert result.record.cases[0].launches[0].failure.rank == 1
    assert result.ok


def test_an_op_that_cannot_be_compiled_is_refused_before_the_model_is_built(gpu):
    hook = {"name": "hide_the_cuda_toolkit"}
    [case] = gpu(model=SMALL, backends=["ds"], ranks=1, optimizer_kernel="deepspeed", hook=hook).record.cases
    if case.status == "ok":
        pytest.skip("this DeepSpeed was installed with FusedAdam already compiled")
    assert case.status == "unsupported"
    assert "cannot compile its fused_adam op" in case.reason
    assert "optimizer_kernel=fused" in case.reason
    assert case.launches[0].failure.phase == "build"
