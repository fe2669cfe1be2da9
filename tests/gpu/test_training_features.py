"""The drivers, adapters and checkpoints on CUDA, over NCCL."""

import importlib.util

import pytest

from tests.conftest import ALL, SMALL, assert_all_ok, assert_losses_agree
from tests.gpu.devices import needs_gpus

pytestmark = [pytest.mark.gpu, needs_gpus(2)]
SHORT = {"model": SMALL, "ranks": 2, "steps": 1}


def test_the_drivers_agree(gpu):
    vary = {"driver": ["accelerate", "trainer"]}
    result = gpu(backends=["ds", "fsdp", "fsdp2", "ddp"], grad_accum=2, init="rank0", vary=vary, **SHORT)
    assert_all_ok(result)
    assert_losses_agree(result, within=4e-2)


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the qlora extra")
def test_qlora_agrees_in_a_plain_loop_and_under_trainer(gpu):
    options = {"lora": {"r": 4, "target_modules": ["q_proj"]}, "quantize": "nf4", "learning_rate": 1e-2, **SHORT}
    plain = gpu(backends=["ds", "fsdp", "fsdp2"], **options)
    trainer = gpu(backends=["fsdp"], driver="trainer", init="rank0", **options)
    assert_all_ok(plain)
    assert_all_ok(trainer)
    assert_losses_agree(plain, within=5e-3)
    assert trainer.rows()[0]["final_loss"] == pytest.approx(plain.rows()[0]["final_loss"], abs=5e-3)


def test_every_backend_saves_and_loads_both_kinds_of_checkpoint(gpu):
    result = gpu(backends=ALL, vary={"checkpoint": ["sharded", "gathered"]}, **SHORT)
    assert_all_ok(result)
    for case, row in zip(result.record.cases, result.rows(), strict=True):
        assert all(rank.checkpoint.verified for rank in case.launches[0].ranks)
        assert row["checkpoint_bytes"] >= 2 * row["parameters"]
