"""The same workload through the real Accelerator and Trainer."""

from shardbench.analysis import metrics
from tests.conftest import SMALL, assert_all_ok, assert_losses_agree, statuses

DRIVEN = ["ds", "fsdp", "fsdp2", "ddp"]


def test_three_drivers_give_the_same_losses(cpu):
    options = {"precision": "fp32", "grad_accum": 2, "grad_clip": 0.5, "dropout": 0.1, "init": "rank0"}
    result = cpu(
        model=SMALL, backends=[*DRIVEN, "fairscale"], vary={"driver": ["native", "accelerate", "trainer"]}, **options
    )
    assert_losses_agree(result)
    assert [name for name, status in statuses(result).items() if status != "ok"] == [
        "fairscale driver=accelerate",
        "fairscale driver=trainer",
    ]
    assert "told to treat these ranks as GPUs" in " ".join(repr(result).split())


def test_fsdp1_takes_lora_and_loads_from_rank_0_under_both_drivers(cpu):
    options = {"precision": "fp32", "lora": {"r": 4}, "learning_rate": 1e-2, "init": "rank0"}
    result = cpu(model=SMALL, backends=["fsdp"], vary={"driver": ["native", "accelerate", "trainer"]}, **options)
    assert_all_ok(result)
    assert_losses_agree(result)
    # The root, two blocks, and two matrices for each of a block's seven linear layers.
    assert {metrics.read_back(case)["units"] for case in result.record.cases} == {1 + 2 + 2 * 2 * 7}


def test_on_one_rank_accelerate_trains_without_ddp(cpu):
    result = cpu(model=SMALL, backends=["ddp"], ranks=1, precision="fp32", vary={"driver": ["native", "accelerate"]})
    assert_all_ok(result)
    assert_losses_agree(result)
    assert "trains the plain model, without DDP" in " ".join(repr(result).split())


def test_the_read_back_catches_accelerate_dropping_fsdp(cpu):
    result = cpu(
        model=SMALL, backends=["fsdp2"], precision="fp32", driver="accelerate", hook={"name": "plain_accelerate_on_cpu"}
    )
    assert statuses(result) == {"fsdp2": "invalid"}
    assert "backend=none" in result.rows()[0]["reason"]


def test_the_drivers_take_their_cuda_paths(predict):
    result = predict(
        model=SMALL, backends=DRIVEN, grad_accum=2, init="rank0", vary={"driver": ["accelerate", "trainer"]}
    )
    assert_all_ok(result)
    assert [metrics.read_back(case)["backend"] for case in result.record.cases] == DRIVEN * 2
