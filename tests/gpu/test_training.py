"""What only a GPU can show. Run with `python -m pytest -m gpu`."""

import time

import pytest

from shardbench.analysis import metrics
from shardbench.launcher import preflight
from shardbench.launcher.launch import Running
from shardbench.launcher.progress import Display
from shardbench.planning import expansion
from shardbench.planning.catalog import find
from tests.conftest import ALL, SHARDED, SMALL, assert_all_ok, assert_losses_agree, by_case

pytestmark = pytest.mark.gpu


def test_every_backend_trains_in_forked_ranks_and_the_probe_agrees_with_torch(gpu):
    result = gpu(backends=ALL, ranks=1, precision="fp32", hook={"name": "note_cuda_peak"})
    assert_losses_agree(result)
    assert "unsharded" in result.conclusion()
    for case, row in zip(result.record.cases, result.rows(), strict=True):
        [rank] = case.launches[0].ranks
        assert rank.steps[-1].phases["step"].peak_allocated_bytes == rank.torch_peak
        assert row["optimizer_bytes"] == pytest.approx(8 * row["parameters"], rel=0.01)
        assert row["peak_allocated_bytes"] <= row["peak_reserved_bytes"]


def test_offload_with_accumulation_matches_ddp(gpu):
    options = {"model": SMALL, "ranks": 1, "precision": "fp32", "grad_accum": 3, "grad_clip": 0.5}
    [plain] = gpu(backends=["ddp"], **options).rows()
    result = gpu(backends=SHARDED, offload="all", **options)
    assert_losses_agree(result)
    assert result.rows()[0]["final_loss"] == pytest.approx(plain["final_loss"], abs=1e-4)


def test_fp16(gpu):
    assert_losses_agree(gpu(model=SMALL, backends=ALL, ranks=1, precision="fp16"), within=5e-3)


def test_a_real_out_of_memory_is_an_answer(gpu):
    result = gpu("gpt2", backends=["fsdp2"], ranks=1, gpu_memory="8GiB", vary={"batch_size": [64, 1]})
    assert [row["status"] for row in result.rows()] == ["oom_device", "ok"]
    assert result.ok


def test_emulated_memory_is_close_to_predicted(gpu, predict):
    measured, predicted = gpu("gpt2", mode="emulated", ranks=4), predict("gpt2", ranks=4)
    assert_all_ok(measured)
    for name, row in by_case(measured).items():
        assert by_case(predicted)[name]["peak_allocated_bytes"] == pytest.approx(row["peak_allocated_bytes"], rel=0.05)


def test_the_drivers_agree(gpu):
    drivers = {"driver": ["native", "accelerate", "trainer"]}
    assert_losses_agree(
        gpu(model=SMALL, backends=["fsdp", "fsdp2"], ranks=1, precision="fp32", grad_accum=2, vary=drivers)
    )


def test_lora_checkpoints_and_a_device_map(gpu):
    options = {"model": SMALL, "ranks": 1, "precision": "fp32", "learning_rate": 1e-2}
    assert_losses_agree(gpu(backends=["ds", "fsdp2"], lora={"r": 4}, checkpoint="gathered", **options))
    assert_losses_agree(gpu(backends=["device-map", "ddp"], max_memory={0: "1GiB"}, **options))


def test_qlora(gpu):
    pytest.importorskip("bitsandbytes")
    result = gpu(model=SMALL, backends=["ds", "fsdp"], ranks=1, lora={"r": 4}, quantize="nf4", learning_rate=1e-2)
    assert_losses_agree(result, within=5e-3)


def test_two_ranks_agree(gpu, tmp_path):
    options = {"model": SMALL, "backends": ALL, "precision": "fp32", "warmup": 2, "steps": 2}
    if len(preflight.devices(gpu.server)) > 1:
        assert_losses_agree(gpu(ranks=2, **options))
        return
    # NCCL refuses two ranks on one GPU. gloo can show that the maths is right, and nothing else.
    drafts = expansion.expand(find("tiny").settings, options | {"ranks": 1}, {})
    jobs = preflight.jobs(gpu.server, drafts, "gpu", None, tmp_path, Display(quiet=True))
    gpu.plant({"name": "share_one_gpu"})
    losses = {}
    for job in jobs:
        running = Running(gpu.server, job.model_copy(update={"ranks": 2, "trace": False}), tmp_path / job.backend, 60)
        while not (launch := running.poll()):
            time.sleep(0.05)
        assert launch.status == "ok", launch.failure
        losses[job.backend] = metrics.losses(launch)
    for backend in SHARDED:
        assert losses[backend] == pytest.approx(losses["ddp"], abs=1e-4)
